"""Counts containers by their targets, so that a library of any size takes little memory."""

from __future__ import annotations

from typing import Iterable

from .. import targets
from ..errors import UnreadableBinaryError
from ..facts import Library
from ..versions import Version

MAX_TARGETS = 128
_MAX_DISTINCT_LISTS = 1024


class Tally:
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
