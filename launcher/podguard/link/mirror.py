"""Keeps a local folder equal to a listing of the pod's files, resuming wherever it was cut off."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.agent.listing import Entry
from podguard_entrypoint.agent.uploads import BadArchiveError, inside

from .channel import AgentError, Channel, Progress, UnreachableError

_PIECES_A_REQUEST = 500
_LONGEST_LISTING = 900
_KEEP_UP_TO = 16 << 20


class Synced(NamedTuple):
    files: int
    size: int
    fetched: int
    whole: bool
    """False if a file changed on the pod while it was being copied."""
    unmatched: list[str]


class Mirror:
    def __init__(
        self, channel: Channel, root: Path, journal: Path, earlier: Path | None = None
    ) -> None:
        """`journal` records which version of each file has arrived.

        A file that came from another pod moves to `earlier` before one of its name replaces it.
        """
        self._earlier = earlier
        self._channel = channel
        self._root = root
        self._partial = root / ".podguard-partial"
        self._journal = journal
        self._have: dict[str, str] = {}
        for line in journal.read_text().splitlines() if journal.exists() else ():
            with contextlib.suppress(ValueError):  # a kill may have torn a line
                self._have.update([json.loads(line)])

    def sync(self, what: str, progress: Progress, *, prune: bool) -> Synced | None:
        """Return None if the agent has nothing whole to list at the moment."""
        token = secrets.token_hex(8)
        entries, unmatched = self._listing(what, token, progress)
        if entries is None:
            return None
        try:
            wanted = [(n, entry) for n, entry in enumerate(entries) if not self._has(entry)]
            if prune and not unmatched:
                self._remove(self._have.keys() - {entry.name for entry in entries})
            whole = self._fetch(token, wanted, progress) if wanted else True
        except BadArchiveError as error:
            raise AgentError(str(error)) from None
        return Synced(len(entries), sum(e.size for e in entries), len(wanted), whole, unmatched)

    def _listing(
        self, what: str, token: str, progress: Progress
    ) -> tuple[list[Entry] | None, list[str]]:
        entries: list[Entry] = []
        deadline = time.monotonic() + _LONGEST_LISTING
        while True:
            page, _ = self._channel.call("listing", what=what, token=token, start=len(entries))
            if page.get("expired"):
                raise UnreachableError("the agent was restarted")
            if page.get("pending"):
                if time.monotonic() > deadline:
                    raise AgentError("the pod's disk does not answer")
                progress(0, 0)
                continue
            entries += (Entry(*row) for row in page["entries"])
            if page["total"] is None or len(entries) >= page["total"]:
                return None if page["total"] is None else entries, page["missing"]

    def _has(self, entry: Entry) -> bool:
        is_current = self._have.get(entry.name) == entry.version
        return is_current and os.path.lexists(self._path(entry.name))

    def _remove(self, names: set[str]) -> None:
        """What we copied and the job has since deleted, such as old checkpoints, is no result."""
        for name in names:
            with contextlib.suppress(OSError):
                self._path(name).unlink()
                for folder in Path(_spelled_here(name)).parents[:-1]:
                    (self._root / folder).rmdir()  # fails, and ends the loop, unless it is empty
            del self._have[name]

    def _fetch(self, token: str, wanted: list[tuple[int, Entry]], progress: Progress) -> bool:
        self._partial.mkdir(parents=True, exist_ok=True)
        by_index = dict(wanted)
        changed: set[int] = set()
        done, total = 0, sum(entry.size for _, entry in wanted)
        for pieces in self._batches([(n, e) for n, e in wanted if e.link is None], changed):
            progress(done, total)
            answer, data = self._channel.call("read", token=token, pieces=pieces)
            if answer.get("expired"):
                raise UnreachableError("the agent was restarted")
            view = memoryview(data)
            for (index, offset, length), fresh in zip(pieces, answer["fresh"], strict=True):
                if fresh:
                    self._append(by_index[index], offset, view[:length])
                    view, done = view[length:], done + length
                else:
                    changed.add(index)
        for entry in by_index.values():
            if entry.link is not None:
                self._link(entry, _spelled_here(entry.link))
        shutil.rmtree(self._partial)
        return not changed

    def _batches(
        self, wanted: list[tuple[int, Entry]], changed: set[int]
    ) -> Iterator[list[tuple[int, int, int]]]:
        batch: list[tuple[int, int, int]] = []
        room = self._channel.piece_size
        for index, entry in wanted:
            part = self._part(entry)
            offset = part.stat().st_size if part.exists() else 0
            while index not in changed:
                length = min(entry.size - offset, room)
                batch.append((index, offset, length))
                offset, room = offset + length, room - length
                if not room or len(batch) >= _PIECES_A_REQUEST:
                    yield batch
                    batch, room = [], self._channel.piece_size
                if offset >= entry.size:
                    break
        if batch:
            yield batch

    def _append(self, entry: Entry, offset: int, data: memoryview) -> None:
        """A file takes its name only once it is whole and on the disk."""
        with self._part(entry).open("ab") as file:
            file.write(data)
            if offset + len(data) < entry.size:
                return
            file.flush()
            os.fsync(file.fileno())
            os.fchmod(file.fileno(), 0o755 if entry.mode & 0o100 else 0o644)
        self._settle(entry)

    def _link(self, entry: Entry, target: str) -> None:
        leads_to = os.path.realpath(self._path(entry.name).parent / target)
        if not Path(leads_to).is_relative_to(self._root.resolve()):
            raise BadArchiveError(f"the link {entry.name!r} leads outside its folder")
        self._part(entry).unlink(missing_ok=True)
        self._part(entry).symlink_to(target)
        self._settle(entry)

    def _settle(self, entry: Entry) -> None:
        path = self._path(entry.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._earlier and entry.name not in self._have:
            _keep(path, self._part(entry), self._earlier / _spelled_here(entry.name))
        self._part(entry).replace(path)
        self._have[entry.name] = entry.version
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps([entry.name, entry.version]))

    def _part(self, entry: Entry) -> Path:
        identity = json.dumps([self._journal.name, entry.name, entry.version])
        return self._partial / hashlib.sha256(identity.encode()).hexdigest()

    def _path(self, name: str) -> Path:
        return Path(inside(str(self._root), _spelled_here(name)))


def _keep(old: Path, new: Path, place: Path) -> None:
    """Keep the likes of a log that a moved job began anew, but not a model for each attempt."""
    if old.is_symlink() or new.is_symlink() or not old.is_file() or place.exists():
        return
    if (size := old.stat().st_size) <= _KEEP_UP_TO:
        with new.open("rb") as file:
            if file.read(size) != old.read_bytes():
                place.parent.mkdir(parents=True, exist_ok=True)
                old.replace(place)


def _spelled_here(name: str) -> str:
    """A name that this machine's locale cannot spell keeps the bytes that it has in the pod."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name
