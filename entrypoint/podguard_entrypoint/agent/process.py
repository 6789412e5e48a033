"""A command that runs in a process group of its own, with its output in a log."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import termios
import threading
import time
from typing import IO, Callable, Mapping, Sequence

from ..container.process import exit_code_of
from ..gate.probes import processes
from ..protocol.wire import STDERR, STDOUT
from .marks import Mark
from .output import OrderedPipes, Output

_STRAGGLERS_GRACE = 5.0
# The shell gives a missing or unrunnable command the usual message and code.
_THROUGH_SHELL = ("/bin/sh", "-c", 'exec "$@"', "podguard")


class Process:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        output: Output,
        *,
        streams: tuple[int, int] = (STDOUT, STDERR),
        interactive: bool = False,
        terminal: Sequence[int] | None = None,
        in_order: bool = False,
        mark: Mark | None = None,
    ) -> None:
        def prepare_the_child() -> None:
            if mark:
                mark.take()
            if terminal:
                _adopt_terminal()

        env = {**env, **mark.variables} if mark else env
        # Text is UTF-8 on the wire, and stays so in an image whose locale is not.
        words = [_encoded(word) for word in (*_THROUGH_SHELL, *command)]
        variables = {_encoded(name): _encoded(value) for name, value in env.items()}
        parent_end, child_end = _open_terminal(terminal) if terminal else (None, None)
        ordered = None
        with contextlib.suppress(OSError, AttributeError):
            ordered = OrderedPipes() if in_order else None
        self._process = subprocess.Popen(
            words,
            stdin=child_end or (subprocess.PIPE if interactive else subprocess.DEVNULL),
            stdout=ordered.stdout if ordered else child_end or subprocess.PIPE,
            stderr=ordered.stderr if ordered else child_end or subprocess.PIPE,
            env=variables,
            cwd=cwd,
            start_new_session=True,
            preexec_fn=prepare_the_child if mark or terminal else None,  # noqa: PLW1509
            bufsize=0,
        )
        if child_end:
            os.close(child_end)
        self.stdin = parent_end or self._process.stdin
        pipes = (parent_end or self._process.stdout, self._process.stderr)
        self._output, self._ordered = output, ordered
        plain = [(pipe, stream) for pipe, stream in zip(pipes, streams) if pipe]
        self._copier = ordered.follow(output) if ordered else output.follow(plain)

    def wait(self) -> int:
        """Return the exit code as a shell would, as soon as the command itself has ended."""
        status = self._process.wait()
        if self._ordered:
            self._ordered.note_end()
        return exit_code_of(status)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def was_killed(self) -> bool:
        return self._process.returncode < 0 or self._process.returncode == 128 + signal.SIGKILL

    def drain(self, helpers: Callable[[], list[int]] = list) -> list[str]:
        """Take in the rest of the output, and end whatever the command left running.

        `helpers` finds its processes, in any session. Returns the commands of those it ended.
        """
        deadline = time.monotonic() + _STRAGGLERS_GRACE
        self._copier.join(_STRAGGLERS_GRACE)
        while (left := helpers()) and time.monotonic() < deadline:
            time.sleep(0.1)
        commands = [processes.command_of(pid) for pid in left]
        self.signal(signal.SIGKILL)
        processes.send_signal(left, signal.SIGKILL)
        self._copier.join(_STRAGGLERS_GRACE)
        self._output.flush()
        return commands

    def is_in_session(self, pid: int) -> bool:
        with contextlib.suppress(OSError):
            return os.getsid(pid) == self._process.pid
        return False

    def resize(self, size: Sequence[int]) -> None:
        """Give its terminal, if it has one, so many columns and lines."""
        with contextlib.suppress(OSError, ValueError):
            if self.stdin:
                _set_size(self.stdin.fileno(), size)

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)

    def end(self, number: int, grace: float) -> None:
        """Signal the group, and kill it if the command is still there after `grace` seconds."""
        self.signal(number)
        timer = threading.Timer(grace, self._kill_if_alive)
        timer.daemon = True
        timer.start()

    def _kill_if_alive(self) -> None:
        if self._process.returncode is None:
            self.signal(signal.SIGKILL)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _open_terminal(size: Sequence[int]) -> tuple[IO[bytes], int]:
    parent_end, child_end = os.openpty()
    _set_size(parent_end, size)
    return os.fdopen(parent_end, "r+b", buffering=0), child_end


def _set_size(terminal: int, size: Sequence[int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))


def _adopt_terminal() -> None:
    os.close(os.open(os.ttyname(0), os.O_RDWR))  # a session leader's first terminal controls it
