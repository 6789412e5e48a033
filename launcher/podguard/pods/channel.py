"""The launcher's end of the agent's protocol."""

from __future__ import annotations

import time
import zlib
from functools import lru_cache
from pathlib import Path

from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.protocol import calls, wire
from podguard_entrypoint.protocol.calls import Answer, Call
from podguard_entrypoint.protocol.messages import Failure, Status

from .. import providers
from ..exit_codes import EXIT_NO_POD
from ..model.lease import Lease
from ..model.offer import Endpoint
from ..providers.connection import AgentReply, Connection
from ..system import trace, transport
from . import start_command

_TIMEOUT = 25
_PATIENCE = 30
_AGENT_START = 5
_SECONDS_A_PIECE = 4
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 18, 2 << 20


class UnreachableError(Exception):
    """The agent did not answer, or not intact. The call may be repeated."""


class AgentError(Exception):
    """The agent could not do what was asked."""

    def __init__(self, error: str, errno: str | None = None) -> None:
        super().__init__(error)
        self.failure = Failure(error, errno)


class Channel:
    """Calls the agent over its provider's connection, and sends it to a loader that asks."""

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

    def call(self, call: Call[Answer], moved: int = 0) -> Answer:
        """Raises UnreachableError or AgentError. `moved` is the size of data before compression."""
        began = time.monotonic()
        try:
            packed = self._exchange(call.verb, wire.pack(call))
        except UnreachableError:  # the link may have slowed, or a proxy may limit the size
            self.piece_size = max(_SMALLEST_PIECE, self.piece_size // 2)
            raise
        if (moved := moved + len(packed)) >= self.piece_size:
            fitting = int(moved * _SECONDS_A_PIECE / (time.monotonic() - began))
            largest = min(self.piece_size * 2, _LARGEST_PIECE)
            self.piece_size = max(_SMALLEST_PIECE, min(fitting, largest))
        try:
            return call.read_answer(packed)
        except ValueError as error:
            raise AgentError(f"its answer to {call.verb} cannot be read: {error}") from None

    def status(
        self, earlier: Status | None = None, wait: float = 0, offset: int | None = None
    ) -> Status:
        """Return the agent's status, waiting so long for it to differ from an earlier one.

        With an offset it has the job's output from there on, and new output ends the wait.
        """
        earlier = earlier or Status()
        return self.call(calls.GetStatus(earlier.revision, wait, offset)).completed_from(earlier)

    def _exchange(self, verb: str, message: bytes) -> bytes:
        reply = self._post(verb, message)
        if reply.status == wire.AGENT_WANTED:
            # Unpacked, it is more than the 1 MiB that nginx lets through by default.
            sent = self._post("agent", zlib.compress(start_command.agent_at(self._agent), 1))
            self._agent_sent = time.monotonic() if sent.status == wire.AGENT_ACCEPTED else None
            raise UnreachableError("the agent is starting")
        # Whatever lacks the checksum comes from a proxy, or was cut short on the way.
        if reply.headers.get(wire.CHECKSUM_HEADER) != wire.checksum(reply.data):
            raise UnreachableError(f"the pod's address answers {reply.status}")
        if reply.status == 200:
            return reply.data
        failure = wire.unpack(Failure, reply.data)
        raise UnreachableError(failure.error) if reply.status == 400 else AgentError(*failure)

    def _post(self, verb: str, message: bytes) -> AgentReply:
        lease = self._lease
        if lease.address is None:
            raise UnreachableError("the pod has no address yet")
        headers = {
            "Authorization": start_command.authorization(lease.secret),
            "Content-Type": "application/octet-stream",
            wire.CHECKSUM_HEADER: wire.checksum(message),
        }
        connection = _connection(lease.endpoint, lease.address, lease.fingerprint)
        try:
            return connection.post(f"/v{wire.VERSION}/{verb}", headers, message, _TIMEOUT)
        except transport.NoAnswerError as error:
            raise UnreachableError(str(error)) from None


@lru_cache
def _connection(endpoint: Endpoint, address: str, fingerprint: str | None) -> Connection:
    return providers.named(endpoint.name).reach(endpoint, address, fingerprint)


class PodGoneError(PodguardError):
    exit_code = EXIT_NO_POD


class RetryingChannel(Channel):
    """Repeats a call for a while, and then raises PodGoneError."""

    def call(self, call: Call[Answer], moved: int = 0) -> Answer:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return super().call(call, moved)
            except UnreachableError as error:
                if time.monotonic() > deadline:
                    raise PodGoneError(f"the pod does not answer: {error}") from None
                trace.note_error(error, "retried")
                time.sleep(0.5)
