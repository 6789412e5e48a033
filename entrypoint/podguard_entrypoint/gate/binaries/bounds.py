"""Reading and counting within limits, so that not even a damaged file takes much memory or work."""

from __future__ import annotations

import struct
from typing import IO, Any, Iterable, NamedTuple

from ...errors import UnreadableBinaryError
from ...versions import Version
from .. import targets
from ..facts import Library

MAX_READ = 8 << 20
MAX_READS = 1_000_000  # cuBLASLt, the largest case seen, takes about 30,000
MAX_TARGETS = 128
_MAX_DISTINCT_LISTS = 1024


class Span(NamedTuple):
    start: int
    end: int


class Source:
    """A file that may be damaged."""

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


class Tally:
    """Counts containers by their targets."""

    def __init__(self) -> None:
        self._counts: dict[frozenset[str], int] = {}
        self._ptx_isa: Version = ()
        self._zstd = False

    def add(self, names: Iterable[str], ptx_isa: Version = (), *, zstd: bool = False) -> None:
        """Record one container."""
        key = frozenset(names)
        if key:
            self._counts[key] = self._counts.get(key, 0) + 1
        if len(self._counts) > _MAX_DISTINCT_LISTS:
            raise UnreadableBinaryError("it has implausibly many lists of targets")
        self._ptx_isa = max(self._ptx_isa, ptx_isa)
        self._zstd |= zstd

    def library(self, path: str) -> Library | None:
        counted = sorted(self._counts.items(), key=lambda item: -item[1])
        containers = tuple((targets.ordered(names), count) for names, count in counted)
        return Library(path, containers, self._ptx_isa, self._zstd) if containers else None
