"""A process's output, in the order of its writes, as a log of frames to be read from any offset.

Ordinary pipes lose that order whenever both hold something. Each of these holds one write, so a
second one waits until the first is read, and epoll says which pipe was written to first. That wait
would slow a flood down, so a pipe that one is coming through is widened for as long as it lasts.

A writer that cannot wait would lose its output. So once any process makes the pipes non-blocking,
they become ordinary ones for good.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import queue
import select
import selectors
import threading
import time
from collections import deque
from typing import IO, Sequence

from ..protocol.wire import FRAME, MAX_PIECE, STDERR, STDOUT, frames

_SET_SIZE = 1031  # F_SETPIPE_SZ, which fcntl names only from Python 3.10 on
_NARROW, _WIDE = 4096, 1 << 20
_BLOCK = 1 << 16
_FLOOD_WRITES, _FLOOD_GAP = 500, 0.01
"""So many writes in a row to one stream, none later than so many seconds after the last."""
_WRITES_A_TURN = 512
_MOST_QUEUED = 256
_MOST_IN_MEMORY, _MOST_HELD_BACK = 16 << 20, 1 << 18


class OrderedPipes:
    """Raises OSError or AttributeError where the kernel has no such pipes."""

    def __init__(self) -> None:
        self._poll = select.epoll()
        pipes = [os.pipe2(os.O_DIRECT | os.O_CLOEXEC) for _ in (STDOUT, STDERR)]
        self.stdout, self.stderr = (child_end for _, child_end in pipes)
        """The ends for the command."""
        self._streams = {
            parent_end: stream for (parent_end, _), stream in zip(pipes, (STDOUT, STDERR))
        }
        self._wide: int | None = None
        self._has_ended = threading.Event()
        # Writing the log may wait for the disk, which the command must not.
        self._queue: queue.Queue[tuple[int, bytes] | None] = queue.Queue(_MOST_QUEUED)
        for pipe in self._streams:
            _resize(pipe, _NARROW)
            os.set_blocking(pipe, False)
            self._poll.register(pipe, select.EPOLLIN | select.EPOLLET)

    def follow(self, output: Output) -> threading.Thread:
        """Copy into the log until the command has ended, and both pipes have closed."""
        threading.Thread(target=self._read, daemon=True).start()
        writer = threading.Thread(target=self._write, args=(output,), daemon=True)
        writer.start()
        return writer

    def note_end(self) -> None:
        self._has_ended.set()

    def _read(self) -> None:
        last, at, in_a_row = -1, 0.0, 0
        while not (self._has_ended.is_set() or _is_non_blocking(self.stdout, self.stderr)):
            events = self._poll.poll(_FLOOD_GAP)
            for pipe, _ in events:
                is_close = pipe == last and time.monotonic() - at < _FLOOD_GAP
                last, at, in_a_row = pipe, time.monotonic(), in_a_row + 1 if is_close else 0
                self._take(pipe, _WRITES_A_TURN if pipe == self._wide else 1)
            self._widen(last if events and in_a_row >= _FLOOD_WRITES else None)
        for end in (self.stdout, self.stderr):
            _make_ordinary(end)
            os.close(end)
        while self._streams:
            for pipe, _ in self._poll.poll():
                self._take(pipe, _WRITES_A_TURN)
        self._poll.close()
        self._queue.put(None)

    def _take(self, pipe: int, most: int) -> None:
        """Read at most so many writes, and leave later ones for their turn."""
        blocks: list[bytes] = []
        with contextlib.suppress(BlockingIOError):
            while len(blocks) < most and blocks[-1:] != [b""]:
                blocks.append(os.read(pipe, _BLOCK))
        if any(blocks):
            self._queue.put((self._streams[pipe], b"".join(blocks)))
        if blocks[-1:] == [b""]:
            self._poll.unregister(pipe)
            del self._streams[pipe]
            os.close(pipe)
        elif len(blocks) == _WRITES_A_TURN:  # report it again, after the other
            self._poll.modify(pipe, select.EPOLLIN | select.EPOLLET)

    def _widen(self, pipe: int | None) -> None:
        """Make this pipe the wide one. One that holds several writes cannot be narrowed yet."""
        with contextlib.suppress(OSError):
            if self._wide is not None and self._wide != pipe:
                _resize(self._wide, _NARROW)
                self._wide = None
            if self._wide is None and pipe is not None:
                _resize(pipe, _WIDE)
                self._wide = pipe

    def _write(self, output: Output) -> None:
        while True:
            pieces = [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]
            for stream, group in itertools.groupby(filter(None, pieces), lambda piece: piece[0]):
                data = b"".join(block for _, block in group)
                for start in range(0, len(data), _BLOCK):
                    output.write(stream, data[start : start + _BLOCK])
            if pieces[-1] is None:
                return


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


def tell_provider(line: str) -> None:
    """Write to the container's log, which the provider shows even of a stopped pod."""
    with contextlib.suppress(OSError):
        print(line, flush=True)


def _is_non_blocking(*ends: int) -> bool:
    return not all(map(os.get_blocking, ends))


def _make_ordinary(end: int) -> None:
    with contextlib.suppress(OSError):
        _resize(end, _WIDE)
    fcntl.fcntl(end, fcntl.F_SETFL, fcntl.fcntl(end, fcntl.F_GETFL) & ~os.O_DIRECT)


def _resize(pipe: int, size: int) -> None:
    fcntl.fcntl(pipe, _SET_SIZE, size)
