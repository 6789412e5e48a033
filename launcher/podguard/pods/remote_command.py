"""A command that runs beside the job, with its input, output and exit code passed through."""

from __future__ import annotations

import io
import secrets
import signal
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from podguard_entrypoint.protocol import calls, messages, wire
from podguard_entrypoint.protocol.calls import Answer, Call

from .channel import AgentError, PodGoneError, RetryingChannel


class Screen(Protocol):
    has_reader: bool

    def output(self, stream: int, data: bytes) -> None: ...


class TerminalShape(NamedTuple):
    kind: str
    """The value of `TERM`."""
    columns: int
    lines: int


class RemoteCommand:
    """One command of `podguard exec` in a pod.

    Every method may raise PodGoneError, and may be called from any thread.
    """

    def __init__(self, channel: RetryingChannel, job: messages.JobOrder) -> None:
        self._channel = channel
        self._job = job
        self._id = secrets.token_hex(8)

    def start(self, *, interactive: bool, terminal: TerminalShape | None) -> None:
        job, size = self._job, None
        if terminal:
            job = job._replace(env={"TERM": terminal.kind, **job.env})
            size = [terminal.columns, terminal.lines]
        self._call(calls.ExecStart(self._id, job, interactive, size))

    def send_signal(self, number: int) -> None:
        self._call(calls.ExecSignal(self._id, number))

    def resize(self, columns: int, lines: int) -> None:
        self._call(calls.ExecResize(self._id, [columns, lines]))

    def send_input(self, blocks: Iterable[bytes]) -> None:
        """Send all blocks, and then close the command's input."""
        offset = 0
        for data in blocks:
            self._call(calls.ExecWrite(self._id, offset, data))
            offset += len(data)
        self._call(calls.ExecWrite(self._id, offset))

    def show_output(self, screen: Screen) -> int:
        """Pass the output on until the command ends, and return its exit code."""
        offset, pending = 0, b""
        while True:
            exit_code, data = self._call(calls.ExecRead(self._id, offset))
            if exit_code is not None:
                return exit_code
            offset, buffer = offset + len(data), io.BytesIO(pending + data)
            for stream, block in wire.frames(buffer):
                screen.output(stream, block)
            if not screen.has_reader:
                self.send_signal(signal.SIGPIPE)
            pending = buffer.read()

    def _call(self, call: Call[Answer]) -> Answer:
        try:
            return self._channel.call(call)
        except AgentError as error:
            raise PodGoneError(f"the pod does not answer: {error}") from None
