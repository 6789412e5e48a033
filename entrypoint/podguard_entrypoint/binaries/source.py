"""Bounded reads from a file that may be damaged."""

from __future__ import annotations

import struct
from typing import IO, Any, NamedTuple

from ..errors import UnreadableBinaryError

MAX_READ = 8 << 20
MAX_READS = 1_000_000  # cuBLASLt, the largest case seen, takes about 30,000


class Span(NamedTuple):
    start: int
    end: int


class Source:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._reads = 0
        self.size = size

    def read(self, offset: int, length: int) -> bytes:
        """Return exactly `length` bytes."""
        self._reads += 1
        if length > MAX_READ or self._reads > MAX_READS:
            raise UnreadableBinaryError("its tables are implausibly large")
        if length < 0 or offset + length > self.size:
            raise UnreadableBinaryError("it is truncated")
        self._file.seek(offset)
        data = self._file.read(length)
        if len(data) != length:
            raise UnreadableBinaryError("it is truncated")
        return data

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def skip_padding(self, offset: int, end: int) -> int:
        """Return the position of the first byte that is not zero, or `end`."""
        step = 64
        while offset < end:
            block = self.read(offset, min(step, end - offset))
            rest = block.lstrip(b"\0")
            offset += len(block) - len(rest)
            if rest:
                break
            step = min(step * 8, 1 << 20)
        return offset
