"""The launcher's end of the agent's protocol."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from podguard_entrypoint.agent import protocol
from podguard_entrypoint.agent.protocol import Status

from ..plumbing import transport
from ..records.lease import Lease
from . import injection

_TIMEOUT = 25
_AGENT_START = 5
_SECONDS_A_PIECE = 4
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 18, 2 << 20


class UnreachableError(Exception):
    """The agent did not answer, or not intact. The call may be repeated."""


class AgentError(Exception):
    """The agent could not do what was asked."""

    def __init__(self, error: str, errno: str | None = None) -> None:
        super().__init__(error)
        self.errno = errno
        """Such as ENOSPC, if a system call failed in the pod."""


class Channel:
    """Calls the agent at a lease's address, and sends it to the pod's loader if that asks."""

    def __init__(self, lease: Lease, agent: Path) -> None:
        self._lease = lease
        self._agent = agent
        self._agent_sent: float | None = None
        self.piece_size = _SMALLEST_PIECE
        """As many bytes as this link moves in a few seconds."""

    @property
    def agent_is_starting(self) -> bool:
        return self._agent_sent is not None and time.monotonic() - self._agent_sent < _AGENT_START

    def pieces_at_once(self) -> int:
        """Return how many pieces may be in flight: one on a slow link, and eight on a fast one."""
        return self.piece_size // _SMALLEST_PIECE

    def call(
        self, verb: str, data: bytes = b"", moved: int = 0, **fields: Any
    ) -> tuple[dict[str, Any], bytes]:
        """`moved` is the size that the data had before it was compressed."""
        began = time.monotonic()
        try:
            answer, payload = self._exchange(verb, protocol.pack(fields, data))
        except UnreachableError:  # the link may have slowed, or a proxy may limit the size
            self.piece_size = max(_SMALLEST_PIECE, self.piece_size // 2)
            raise
        if (moved := moved + len(payload)) >= self.piece_size:
            fitting = int(moved * _SECONDS_A_PIECE / (time.monotonic() - began))
            largest = min(self.piece_size * 2, _LARGEST_PIECE)
            self.piece_size = max(_SMALLEST_PIECE, min(fitting, largest))
        return answer, payload

    def status(self, earlier: Status | None = None, wait: float = 0) -> Status:
        """Return the agent's status, waiting so long for it to differ from an earlier one."""
        return self.status_and_output(earlier, wait, None)[0]

    def status_and_output(
        self, earlier: Status | None, wait: float, offset: int | None
    ) -> tuple[Status, bytes]:
        """Return the status, and the job's output from an offset on. New output ends the wait."""
        earlier = earlier or Status()
        fields, output = self.call("status", revision=earlier.revision, wait=wait, offset=offset)
        return protocol.updated(earlier, fields), output

    def _exchange(self, verb: str, message: bytes) -> tuple[dict[str, Any], bytes]:
        response = self._post(verb, message)
        if response.status == protocol.AGENT_WANTED:
            sent = self._post("agent", injection.agent_at(self._agent))
            self._agent_sent = time.monotonic() if sent.status == protocol.AGENT_ACCEPTED else None
            raise UnreachableError("the agent is starting")
        # Whatever lacks the checksum comes from a proxy, or was cut short on the way.
        if response.headers.get(protocol.CHECKSUM_HEADER) != protocol.checksum(response.data):
            raise UnreachableError(f"the pod's address answers {response.status}")
        answer, payload = protocol.unpack(response.data)
        if response.status == 400:
            raise UnreachableError(answer["error"])
        if response.status != 200:
            raise AgentError(answer["error"], answer.get("errno"))
        return answer, payload

    def _post(self, verb: str, message: bytes) -> transport.Response:
        lease = self._lease
        if lease.address is None:
            raise UnreachableError("the pod has no address yet")
        headers = {
            "Authorization": injection.authorization(lease.secret),
            "Content-Type": "application/octet-stream",
            protocol.CHECKSUM_HEADER: protocol.checksum(message),
        }
        url = f"{lease.address}/v{protocol.VERSION}/{verb}"
        try:
            return transport.request(
                "POST",
                url,
                timeout=_TIMEOUT,
                headers=headers,
                body=message,
                fingerprint=lease.fingerprint,
            )
        except transport.NoAnswerError as error:
            raise UnreachableError(str(error)) from None
