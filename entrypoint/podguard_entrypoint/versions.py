"""Dotted versions as tuples of integers, so that 570.26 sorts before 570.124.06."""

from __future__ import annotations

import re
from typing import Tuple

Version = Tuple[int, ...]


def parse(text: str | None) -> Version:
    """Return the leading numbers of `text`: `2.4.1+cu124` gives (2, 4, 1), nonsense gives ()."""
    match = re.match(r"\d{1,9}(\.\d{1,9})*", text or "")
    return tuple(map(int, match.group().split("."))) if match else ()


def show(version: Version) -> str:
    return ".".join(map(str, version))
