"""A pod's files as a `Tree`. Small files travel together, and large ones resume where they were."""

from __future__ import annotations

import itertools
import secrets
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from podguard_entrypoint.files.local import digest_of_piece, read_piece
from podguard_entrypoint.files.manifests import Listing
from podguard_entrypoint.files.tree import Destination, Entry, Piece, Progress, Tree, silent
from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.messages import FileContents
from podguard_entrypoint.protocol.wire import checksum

from ..system.pipelining import answers_in_order
from ..system.safeguards import safeguard
from .channel import AgentError, Channel, UnreachableError

_PIECES_A_REQUEST, _NAMES_A_REQUEST = 500, 2000
_LONGEST_LISTING, _SLOWEST_DISK = 900, 10e6
_LARGE = 1 << 18
"""A smaller file simply travels again."""
_LARGEST_DIGEST = 256 << 20
_SAMPLE = 1 << 16


@safeguard("a listing says what is whole")
def listing_of(
    channel: Channel,
    what: calls.Listed,
    progress: Progress = silent,
    *,
    path: str = "",
    any_size: bool = False,
    as_is: bool = False,
    copies: int = 0,
) -> Listing:
    """`copies` is how many bytes the pod may have to copy before it can answer."""
    token, entries = secrets.token_hex(8), list[Entry]()
    deadline = time.monotonic() + _LONGEST_LISTING + copies / _SLOWEST_DISK
    while True:
        page = channel.call(calls.ListFiles(what, token, len(entries), path, any_size, as_is))
        if page.expired:
            raise UnreachableError("the agent was restarted")
        if page.pending:
            if time.monotonic() > deadline:
                raise AgentError("the pod's disk does not answer")
            progress(0, 0)
            continue
        entries += page.entries
        if len(entries) >= (page.total or 0):  # the first release's agent sends null
            return (page.notes or Listing())._replace(entries=entries)


class PodTree(Tree):
    """Every method may raise UnreachableError or AgentError."""

    def __init__(self, channel: Channel, name: str = "/") -> None:
        """`name` is that of one of the agent's own trees, or the path of a folder in the pod."""
        self._channel = channel
        self._name = name

    def list(self) -> dict[str, Entry]:
        listing = listing_of(self._channel, "tree", path=self._name)
        return {entry.name: entry for entry in listing.entries}

    def read(self, entries: Sequence[Entry], target: Destination, progress: Progress) -> set[str]:
        def fetch(pieces: Sequence[Piece]) -> FileContents:
            return self._channel.call(calls.Read([_at_its_source(*each) for each in pieces]))

        files, changed = [entry for entry in entries if entry.is_file], set[str]()
        self._use_what_is_here([entry for entry in files if entry.size > _LARGE], target)
        arrived = {entry.name: target.arrived(entry) for entry in files if entry.size > _LARGE}
        done, total = sum(arrived.values()), sum(entry.size for entry in files)
        progress(done, total)
        batches = self._batches(files, arrived, changed)
        for pieces, contents in answers_in_order(fetch, batches, self._channel.pieces_at_once):
            view = memoryview(contents.data)
            for (entry, offset, length), is_fresh in zip(pieces, contents.fresh, strict=True):
                if not is_fresh:
                    changed.add(entry.name)
                    continue
                if entry.name not in changed:  # or an earlier piece of it is missing
                    target.receive(entry, offset, view[:length])
                view, done = view[length:], done + length
            progress(done, total)
        target.write([entry for entry in entries if not entry.is_file], silent)
        return changed

    def write(self, entries: Sequence[Entry], progress: Progress) -> set[str]:
        return self._write(entries, progress, read_piece)

    def save(self, name: str, content: bytes) -> None:
        """Write a file from memory, since the disk at home may be full."""
        entry = Entry(name, len(content), time.time_ns(), version=checksum(content))
        self._write([entry], silent, lambda _, offset, length: content[offset : offset + length])

    def remove(self, names: Collection[str]) -> None:
        for some in _in_groups(names):
            self._channel.call(calls.Remove(self._name, some))

    def _write(
        self,
        entries: Sequence[Entry],
        progress: Progress,
        read: Callable[[Entry, int, int], bytes | None],
    ) -> set[str]:
        def send(pieces: Sequence[Piece]) -> int:
            parts = [(piece, read(*piece)) for piece in pieces]
            changed.update(entry.name for (entry, *_), data in parts if data is None)
            whole = [(piece, data or b"") for piece, data in parts if piece[0].name not in changed]
            data = b"".join(data for _, data in whole)
            is_packed = len(zlib.compress(data[:_SAMPLE], 1)) < 0.8 * min(len(data), _SAMPLE)
            rows = [piece._replace(entry=_without_source(piece.entry)) for piece, _ in whole]
            body = zlib.compress(data, 1) if is_packed else data
            call = calls.Write(self._name, rows, is_packed, body)
            if not self._channel.call(call, moved=len(data)).is_taken:
                raise UnreachableError("a piece of a file is missing")
            return len(data)

        large, changed = [entry for entry in entries if entry.size > _LARGE], set[str]()
        arrived: dict[str, int] = {}
        for some in _in_groups(large):
            answer = self._channel.call(calls.Arrived(self._name, [*map(_without_source, some)]))
            arrived.update(zip((entry.name for entry in some), answer.sizes, strict=True))
        done, total = sum(arrived.values()), sum(entry.size for entry in entries)
        batches = self._batches(entries, arrived, changed)
        for _, sent in answers_in_order(send, batches, self._channel.pieces_at_once):
            progress(done := done + sent, total)
        return changed

    def _use_what_is_here(self, entries: Sequence[Entry], target: Destination) -> None:
        """Spare a file that was renamed, or has only grown, the journey of what has come before."""
        here = sorted(target.list().values() if entries else (), key=lambda entry: entry.size)
        by_identity = {entry.version.rpartition("-")[0]: entry for entry in here}
        for entry in entries:
            known = by_identity.get(entry.version.rpartition("-")[0])
            would_help = known and target.arrived(entry) < known.size <= entry.size
            if known and would_help and self._starts_with(entry, known):
                target.begin_with(entry, known)

    def _starts_with(self, entry: Entry, known: Entry) -> bool:
        ends = [*range(min(_SAMPLE, known.size), known.size, _LARGEST_DIGEST), known.size]
        for start, end in itertools.pairwise([0, *ends]):
            there = self._channel.call(
                calls.Digest(_at_its_source(entry, start, end - start))
            ).digest
            if not there or there != digest_of_piece(known, start, end - start):
                return False
        return True

    def _batches(
        self, entries: Sequence[Entry], arrived: dict[str, int], changed: set[str]
    ) -> Iterator[Sequence[Piece]]:
        batch, space = list[Piece](), self._channel.piece_size
        for entry in entries:
            offset = arrived.get(entry.name, 0)
            while entry.name not in changed:
                length = min(entry.size - offset, space)
                batch.append(Piece(entry, offset, length))
                offset, space = offset + length, space - length
                if not space or len(batch) >= _PIECES_A_REQUEST:
                    yield batch
                    batch, space = [], self._channel.piece_size
                if offset >= entry.size:
                    break
        if batch:
            yield batch


def _at_its_source(entry: Entry, offset: int, length: int) -> Piece:
    return Piece(Entry("", path=entry.path, expected=entry.expected), offset, length)


def _without_source(entry: Entry) -> Entry:
    """Leave out where the file lies on this machine."""
    return Entry(entry.name, entry.size, entry.modified, entry.mode, entry.link, entry.version)


def _in_groups(items: Collection[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while some := list(itertools.islice(rest, _NAMES_A_REQUEST)):
        yield some
