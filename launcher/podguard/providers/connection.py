"""The way to a pod's agent. Most providers give it a URL; another may tunnel the same requests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from ..model.offer import Endpoint
from ..system import transport


class AgentReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    """Looked up without regard to case."""
    data: bytes


class Connection(Protocol):
    def post(
        self, path: str, headers: Mapping[str, str], body: bytes, timeout: float
    ) -> AgentReply:
        """Send one HTTP request to the agent's port, from any thread. Raises NoAnswerError."""


class HttpConnection:
    """To a public port, whose address is a URL."""

    def __init__(self, _: Endpoint, address: str, fingerprint: str | None) -> None:
        self._url = address
        self._fingerprint = fingerprint

    def post(
        self, path: str, headers: Mapping[str, str], body: bytes, timeout: float
    ) -> AgentReply:
        response = transport.request(
            "POST",
            self._url + path,
            timeout=timeout,
            headers=headers,
            body=body,
            fingerprint=self._fingerprint,
        )
        return AgentReply(response.status, response.headers, response.data)
