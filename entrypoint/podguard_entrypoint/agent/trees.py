"""The pod's end of a `Tree`: listings in pages and files in pieces, no request taking long."""

from __future__ import annotations

import os
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Callable, Iterator, Sequence

from ..files.local import LocalTree, read_piece, walk
from ..files.manifests import Listing
from ..files.names import relative_link
from ..files.tree import Entry, Piece, is_within
from ..protocol.messages import MAX_WAIT, FileContents, Page
from .places import below
from .state import AgentState

_PAGE = 5000
_MOST_AT_ONCE = 8


class Listings:
    """Makes a listing once for each token, in the background."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._of_the_job = ThreadPoolExecutor(1)
        self._others = ThreadPoolExecutor(2)
        self._by_token: dict[str, Future[Listing]] = {}

    def page(
        self, token: str, start: int, make: Callable[[], Listing], *, is_of_the_job: bool
    ) -> Page:
        with self._lock:
            if token not in self._by_token:
                if start:
                    return Page(expired=True)
                lister = self._of_the_job if is_of_the_job else self._others
                self._by_token[token] = lister.submit(make)
                for oldest in list(self._by_token)[:-_MOST_AT_ONCE]:
                    del self._by_token[oldest]
            future = self._by_token[token]
        if not wait([future], MAX_WAIT).done:
            return Page(pending=True)
        listing = future.result()
        is_last = start + _PAGE >= len(listing.entries)
        notes = listing._replace(entries=()) if is_last else None
        return Page(listing.entries[start : start + _PAGE], len(listing.entries), notes)


class Trees:
    """Those that the launcher writes to: podguard's own by name, or any folder by its path."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._open: dict[str, LocalTree] = {}

    def __getitem__(self, name: str) -> LocalTree:
        with self._lock:
            if name not in self._open:
                self._open[name] = self.opened(name)
            return self._open[name]

    def opened(self, name: str) -> LocalTree:
        if name.startswith("/"):
            return LocalTree(name, os.path.join(self._state.folder, "arriving"))
        return self._state.tree(name)

    def renew(self, name: str) -> LocalTree:
        """Begin a sync, from what is on the disk now."""
        with self._lock:
            self._open.pop(name, None)
        return self[name]

    def write(self, name: str, pieces: Sequence[Piece], data: bytes, *, is_packed: bool) -> bool:
        """Take pieces of files. Return False if one of them came long before its turn."""
        tree, view = self[name], memoryview(zlib.decompress(data) if is_packed else data)
        for entry, offset, length in pieces:
            if not tree.receive(entry, offset, view[:length], MAX_WAIT):
                return False
            view = view[length:]
        return True


def read(pieces: Sequence[Piece]) -> FileContents:
    """Return pieces of files. One is left out if its file has changed since it was listed."""
    parts = [read_piece(*piece) for piece in pieces]
    return FileContents([part is not None for part in parts], b"".join(filter(None, parts)))


def contents_of(path: str, *, as_is: bool) -> Listing:
    """List a file or folder for `cp`. A link that leads outside gives way to what it leads to."""
    top = os.path.realpath(path)
    found = _followed(top, "" if os.path.isdir(top) else "file", {})
    return Listing([entry._replace(expected="") if as_is else entry for entry in found])


def _followed(top: str, name: str, above: dict[str, str]) -> Iterator[Entry]:
    tops = {**above, top: name}
    for entry in walk(top, name):
        real = os.path.realpath(entry.path) if entry.link is not None else ""
        if not real:
            yield entry
        elif known := next((each for each in tops if is_within(real, each)), None):
            target = os.path.join(tops[known], below(real, known))
            yield entry._replace(link=relative_link(entry.name, target))
        elif not any(is_within(real, p) for p in ("/proc", "/sys")) and not is_within(top, real):
            yield from _followed(real, entry.name, tops)
