"""Reading and counting within limits, so that not even a damaged file takes much memory or work."""

from __future__ import annotations

import struct
from collections import Counter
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
    address: int = 0
    """Where a section lies once its file is loaded."""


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
        self._counts: Counter[frozenset[str]] = Counter()
        self._linked: Counter[frozenset[str]] = Counter()
        self.objects: Counter[frozenset[str]] = Counter()
        self._ptx_isa: Version = ()
        self._zstd = False

    def add(
        self,
        names: Iterable[str],
        ptx_isa: Version = (),
        *,
        zstd: bool = False,
        is_linked: bool = False,
    ) -> None:
        """Record one container."""
        key = frozenset(names)
        if key:
            self._count(self._counts, key, ptx_isa)
            if is_linked:
                self._linked[key] += 1
        self._zstd |= zstd

    def add_object(self, names: Iterable[str], ptx_isa: Version) -> None:
        """Record one input of the device linker."""
        self._count(self.objects, frozenset(names), ptx_isa)

    def library(self, path: str) -> Library | None:
        if not self._counts:
            return None
        containers, linked, objects = (
            tuple((targets.ordered(names), count) for names, count in counts.most_common())
            for counts in (self._counts, self._linked, self.objects)
        )
        return Library(path, containers, self._ptx_isa, self._zstd, linked=linked, objects=objects)

    def _count(
        self, counts: Counter[frozenset[str]], key: frozenset[str], ptx_isa: Version
    ) -> None:
        counts[key] += 1
        if len(counts) > _MAX_DISTINCT_LISTS:
            raise UnreadableBinaryError("it has implausibly many lists of targets")
        self._ptx_isa = max(self._ptx_isa, ptx_isa)
