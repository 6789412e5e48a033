"""Runs a command beside the job, with its input, output and exit code passed through."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import shutil
import signal
import termios
import threading
import time
import tty
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from podguard_entrypoint.agent import protocol
from podguard_entrypoint.errors import PodguardError, UsageError

from ..exit_codes import EXIT_NO_POD
from ..providers import keys
from ..records.run import Phase, Run
from .channel import AgentError, Channel, UnreachableError
from .orders import job_of

_PATIENCE = 30


class Screen(Protocol):
    has_reader: bool

    def output(self, stream: int, data: bytes) -> None: ...


class PodGoneError(PodguardError):
    exit_code = EXIT_NO_POD


def execute(
    run: Run, command: Sequence[str], screen: Screen, *, interactive: bool, terminal: bool
) -> int:
    if keys.is_among(command):
        raise UsageError("the command holds your account key, which must not enter a pod")
    attempt = run.current
    if attempt is None or attempt.phase not in (Phase.WORKING, Phase.COLLECTING, Phase.KEEPING):
        raise UsageError(
            f"run {run.id} has no running pod; --keep-on-failure keeps one to debug in"
        )
    session = _Session(Channel(run, attempt))
    job = job_of(run, attempt)._replace(command=list(command))
    if terminal:
        job = job._replace(env={"TERM": os.environ.get("TERM", "xterm"), **job.env})
    size = list(shutil.get_terminal_size()) if terminal else None
    session.call("exec_start", job=job._asdict(), interactive=interactive, terminal=size)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda n, _: _in_background(session.call, "exec_signal", signal=n))
    with _raw_input() if terminal and interactive and os.isatty(0) else contextlib.nullcontext():
        if interactive:
            _in_background(session.send_input)
        return session.show_output(screen)


class _Session:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._id = secrets.token_hex(8)

    def call(self, verb: str, data: bytes = b"", **fields: Any) -> tuple[dict[str, Any], bytes]:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return self._channel.call(verb, data, session=self._id, **fields)
            except (AgentError, UnreachableError) as error:
                if isinstance(error, AgentError) or time.monotonic() > deadline:
                    raise PodGoneError(f"the pod does not answer: {error}") from None
                time.sleep(0.5)

    def send_input(self) -> None:
        offset, data = 0, b"."
        while data:
            data = os.read(0, 1 << 16)
            self.call("exec_write", data, offset=offset)
            offset += len(data)

    def show_output(self, screen: Screen) -> int:
        offset, pending = 0, b""
        while True:
            answer, data = self.call("exec_read", offset=offset)
            if answer["exit_code"] is not None:
                return int(answer["exit_code"])
            offset, buffer = offset + len(data), io.BytesIO(pending + data)
            for stream, block in protocol.frames(buffer):
                screen.output(stream, block)
            if not screen.has_reader:
                self.call("exec_signal", signal=signal.SIGPIPE)
            pending = buffer.read()


@contextlib.contextmanager
def _raw_input() -> Iterator[None]:
    settings = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _in_background(function: Any, *arguments: Any, **options: Any) -> None:
    def quietly() -> None:
        with contextlib.suppress(PodGoneError, OSError):  # the main thread reports it
            function(*arguments, **options)

    threading.Thread(target=quietly, daemon=True).start()
