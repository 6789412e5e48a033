"""A process's output, kept as a log of frames that can be read from any offset."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import IO

from .protocol import FRAME, MAX_PIECE, frames

_BLOCK = 1 << 16


class Output:
    def __init__(self, path: str, changed: threading.Condition) -> None:
        self._changed = changed
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with open(path, "rb") as file:  # a restart may have torn the last frame
            for _ in frames(file):
                pass
            self.size = file.tell()

    def write(self, stream: int, data: bytes) -> None:
        frame = FRAME.pack(stream, len(data)) + data
        with self._changed, contextlib.suppress(OSError):  # on a full disk the job must not block
            if os.pwrite(self._descriptor, frame, self.size) == len(frame):
                self.size += len(frame)
                self._changed.notify_all()

    def read(self, offset: int) -> bytes:
        return os.pread(self._descriptor, max(0, min(MAX_PIECE, self.size - offset)), offset)

    def follow(self, pipe: IO[bytes], stream: int) -> threading.Thread:
        """Copy a pipe into the log until it closes."""

        def copy() -> None:
            with pipe, contextlib.suppress(OSError):  # a terminal ends with an error
                for block in iter(lambda: os.read(pipe.fileno(), _BLOCK), b""):
                    self.write(stream, block)

        thread = threading.Thread(target=copy, daemon=True)
        thread.start()
        return thread
