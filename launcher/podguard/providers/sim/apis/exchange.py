"""Requests and replies, as the simulated APIs see them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    query: dict[str, str]
    headers: Mapping[str, str]
    body: bytes

    @property
    def key(self) -> str:
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    @property
    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            return None


@dataclass
class Reply:
    status: int
    body: Any = b""
    """Bytes, or a value to send as JSON."""
    headers: dict[str, str] = field(default_factory=dict)
    ending: str = "whole"
    """`whole`, `never` (the connection drops first), `cut` (halfway) or `open` (a stream)."""
    delay: float = 0
