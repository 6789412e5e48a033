"""What users run beside the job with `exec` or `ssh`, and whether that may have written results."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Mapping, Protocol, Sequence

from ..gate.probes import processes
from ..protocol.messages import MAX_WAIT, AgentPhase, CommandOutput
from . import baseline, clock
from .marks import Mark
from .output import Output
from .process import Process
from .state import AgentState

MARK = "PODGUARD_SESSION_MARK"
"""A variable that all processes of sessions inherit, also those that outlive them."""
SILENT_FOR = 3 * MAX_WAIT
"""A session whose user has not asked for output for so long is no longer open."""


class Session(Protocol):
    @property
    def is_running(self) -> bool: ...

    @property
    def is_open(self) -> bool:
        """Whether it runs, and somebody still waits for it."""


class Sessions:
    def __init__(self) -> None:
        self.mark = Mark(MARK)
        self.last_used = 0.0
        self._all: list[Session] = []

    def add(self, session: Session) -> None:
        self._all.append(session)
        self.note_use()

    def note_use(self) -> None:
        self.last_used = clock.now()

    @property
    def any_is_open(self) -> bool:
        return any(each.is_open for each in self._all)

    @property
    def running(self) -> int:
        """How many run. All that they have left running counts as one."""
        return sum(each.is_running for each in self._all) or min(len(self.processes()), 1)

    def processes(self) -> list[int]:
        marked = filter(self.mark.is_on, processes.running() if self._all else ())
        return [pid for pid in marked if processes.command_of(pid)]

    def tell(self, text: str) -> None:
        """Write a line to each of their terminals, as `wall` does."""
        # Reading /proc can block on a process that hangs inside the driver.
        telling = threading.Thread(target=self._tell, args=(text,), daemon=True)
        telling.start()
        telling.join(1)

    def _tell(self, text: str) -> None:
        paths = {path for path, _ in processes.open_files(self.processes())}
        for path in (path for path in paths if path.startswith("/dev/pts/") and path[-1].isdigit()):
            flags = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK
            with contextlib.suppress(OSError), open(os.open(path, flags), "wb", 0) as terminal:
                terminal.write(f"\r\n\apodguard: {text}\r\n".encode())


class ExecSession:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        log: str,
        *,
        interactive: bool,
        terminal: Sequence[int] | None,
        mark: Mark,
    ) -> None:
        self._changed = threading.Condition()
        self._output = Output(log, self._changed)
        os.unlink(log)
        self._exit_code: int | None = None
        self._typed = 0
        self._last_read = time.monotonic()
        self._typing = threading.Lock()
        self.process = Process(
            command, env, cwd, self._output, interactive=interactive, terminal=terminal, mark=mark
        )
        threading.Thread(target=self._await_end, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._exit_code is None

    @property
    def is_open(self) -> bool:
        return self.is_running and time.monotonic() - self._last_read < SILENT_FOR

    def read(self, offset: int) -> CommandOutput:
        self._last_read = time.monotonic()
        with self._changed:
            self._changed.wait_for(
                lambda: self._output.size > offset or self._exit_code is not None, MAX_WAIT
            )
            data = self._output.read(offset)
            return CommandOutput(None if data else self._exit_code, data)

    def write(self, offset: int, data: bytes) -> None:
        """Pass input on once, however often it is sent. No bytes means its end."""
        stdin = self.process.stdin
        with self._typing, contextlib.suppress(OSError, ValueError):
            if stdin is None or offset != self._typed:
                return
            self._typed += len(data)
            if not data:
                if stdin.isatty():
                    stdin.write(b"\x04")
                else:
                    stdin.close()
            while data:
                data = data[stdin.write(data) :]

    def _await_end(self) -> None:
        exit_code = self.process.wait()
        self.process.drain()
        with self._changed:
            self._exit_code = exit_code
            self._changed.notify_all()


class LateWrites:
    def __init__(self, state: AgentState, sessions: Sessions) -> None:
        self._state = state
        self._sessions = sessions
        self._count = 0

    @property
    def are_under_way(self) -> bool:
        return bool(self._sessions.running)

    def prepare(self) -> None:
        """Make sure that what is written next can be told, also if no job has run."""
        if self._state.phase == AgentPhase.ENDED and self._state.has_project:
            baseline.load(self._state)

    def expect(self) -> None:
        """Count on more results."""
        state = self._state
        with state.changed:
            self._count += 1
            if state.phase == AgentPhase.ENDED and not state.holds_results:
                state.update(holds_results=True)

    def mark(self) -> int | None:
        """Return what to give to `since`, or None while a command runs."""
        return None if self.are_under_way else self._count

    def since(self, mark: int | None) -> bool:
        return mark != self._count
