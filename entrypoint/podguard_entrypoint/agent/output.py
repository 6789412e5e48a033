"""A process's output, kept as a log of frames that can be read from any offset."""

from __future__ import annotations

import contextlib
import os
import selectors
import threading
from collections import deque
from typing import IO, Sequence

from .protocol import FRAME, MAX_PIECE, STDERR, frames

_BLOCK = 1 << 16
_MOST_IN_MEMORY, _MOST_HELD_BACK = 16 << 20, 1 << 18


class Output:
    """A log of frames in a file.

    What a full disk does not take stays in memory, since the job's traceback is among it.
    """

    def __init__(self, path: str, changed: threading.Condition) -> None:
        self._changed = changed
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with open(path, "rb") as file:  # a restart may have torn the last frame
            for _ in frames(file):
                pass
            self._on_disk = file.tell()
        self._in_memory = bytearray()
        self._held_back: deque[bytes] = deque()
        """The newest frames, once memory is full too. They join the log when there are no more."""
        self._held_back_size = self._dropped = 0

    @property
    def size(self) -> int:
        return self._on_disk + len(self._in_memory)

    def write(self, stream: int, data: bytes) -> None:
        frame = FRAME.pack(stream, len(data)) + data
        with self._changed:
            if self._held_back or len(self._in_memory) > _MOST_IN_MEMORY:
                self._hold_back(frame)
            else:
                self._append(frame)

    def read(self, offset: int) -> bytes:
        with self._changed:
            if offset >= self._on_disk:
                return bytes(self._in_memory[offset - self._on_disk :][:MAX_PIECE])
            length = min(MAX_PIECE, self._on_disk - offset)
        return os.pread(self._descriptor, length, offset)

    def clear(self) -> None:
        with self._changed:
            os.ftruncate(self._descriptor, 0)
            self._in_memory.clear()
            self._held_back.clear()
            self._on_disk = self._held_back_size = self._dropped = 0

    def follow(self, pipes: Sequence[tuple[IO[bytes], int]]) -> threading.Thread:
        """Copy pipes into the log, each as its stream, until all have closed."""
        thread = threading.Thread(target=self._copy, args=(pipes,), daemon=True)
        thread.start()
        return thread

    def flush(self) -> None:
        """Add what was held back, and try the disk again."""
        with self._changed:
            note = f"\npodguard: the pod's disk was full; {self._dropped} bytes are missing here\n"
            gap = FRAME.pack(STDERR, len(note)) + note.encode() if self._dropped else b""
            self._append(b"".join([gap, *self._held_back]))
            self._held_back.clear()
            self._held_back_size = self._dropped = 0

    def _copy(self, pipes: Sequence[tuple[IO[bytes], int]]) -> None:
        """Copy what the pipes hold into the log.

        Of two that are ready, standard error goes last, where a fatal error belongs.
        """
        with selectors.DefaultSelector() as selector:
            for pipe, stream in pipes:
                selector.register(pipe, selectors.EVENT_READ, (stream, pipe))
            while selector.get_map():
                ready = (key.data for key, _ in selector.select())
                for stream, pipe in sorted(ready, key=lambda pair: pair[0]):
                    block = b""
                    with contextlib.suppress(OSError):  # a terminal ends with an error
                        block = os.read(pipe.fileno(), _BLOCK)
                    if block:
                        self.write(stream, block)
                    else:
                        selector.unregister(pipe)
                        pipe.close()

    def _append(self, data: bytes) -> None:
        self._in_memory += data
        with contextlib.suppress(OSError):
            written = os.pwrite(self._descriptor, self._in_memory, self._on_disk)
            del self._in_memory[:written]
            self._on_disk += written
        self._changed.notify_all()

    def _hold_back(self, frame: bytes) -> None:
        self._held_back.append(frame)
        self._held_back_size += len(frame)
        while self._held_back_size > _MOST_HELD_BACK:
            oldest = self._held_back.popleft()
            self._held_back_size -= len(oldest)
            self._dropped += len(oldest) - FRAME.size
