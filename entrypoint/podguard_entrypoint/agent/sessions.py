"""Commands that `podguard exec` runs beside the job."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any, Mapping, Sequence

from .output import Output
from .process import Process
from .protocol import MAX_WAIT


class Session:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        log: str,
        *,
        interactive: bool,
        terminal: Sequence[int] | None,
    ) -> None:
        self._changed = threading.Condition()
        self._output = Output(log, self._changed)
        os.unlink(log)
        self._exit_code: int | None = None
        self._typed = 0
        self._last_read = time.monotonic()
        self._typing = threading.Lock()
        self.process = Process(
            command, env, cwd, self._output, interactive=interactive, terminal=terminal
        )
        threading.Thread(target=self._await_end, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._exit_code is None

    @property
    def is_open(self) -> bool:
        """Whether it runs, and somebody still waits for it."""
        return self.is_running and time.monotonic() - self._last_read < 3 * MAX_WAIT

    def read(self, offset: int) -> tuple[dict[str, Any], bytes]:
        self._last_read = time.monotonic()
        with self._changed:
            self._changed.wait_for(
                lambda: self._output.size > offset or self._exit_code is not None, MAX_WAIT
            )
            data = self._output.read(offset)
            return {"exit_code": None if data else self._exit_code}, data

    def write(self, offset: int, data: bytes) -> None:
        """Pass input on once, however often it is sent. No bytes means its end."""
        stdin = self.process.stdin
        with self._typing, contextlib.suppress(OSError, ValueError):
            if stdin is None or offset != self._typed:
                return
            self._typed += len(data)
            if not data:
                stdin.write(b"\x04") if stdin.isatty() else stdin.close()
            while data:
                data = data[stdin.write(data) :]

    def _await_end(self) -> None:
        exit_code = self.process.wait()
        self.process.drain()
        with self._changed:
            self._exit_code = exit_code
            self._changed.notify_all()
