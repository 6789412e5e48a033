"""Lists a job's files as they are at one moment, and holds them still while they travel."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import stat
import time
from typing import Any, Callable, Iterable

from .. import storage
from ..files.local import link_or_copy, open_unnoticed, remove_path, stamp_of
from ..files.manifests import CHECKPOINT, QUIET, Listing, root_of
from ..files.tree import Entry, is_within
from ..gate.probes.processes import being_written
from ..protocol.messages import MOST_FROM_ELSEWHERE, AgentPhase, stored_name
from ..protocol.wire import checksum
from . import restore
from .places import Places, Statuses, statuses_under
from .results import Results
from .saves import FileEnds, Save, SaveTracker, is_cut_short
from .state import AgentState

# A file that is written twice within one tick of its file system's clock keeps its stamp.
_TICK, _TICK_OF_WHOLE_SECONDS = 0.02, 2.0
_LARGEST_COPIED, _MOST_COPIED = 256 << 20, 1 << 30
_TRIES = 3
_TIME_TO_MEASURE_CACHES = 10
_BLOCK = 1 << 20


class JobFiles:
    """What is known of one job's files, whoever asks for them."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self.saves: SaveTracker = restore.tracker_of(state)
        self.given = restore.Given(state)
        self._listed: dict[str, tuple[str, int, int]] = {}
        """The name, size and time of each file that has been listed, by its path."""
        self._in_caches: dict[str, str] = {}

    @property
    def origin(self) -> str:
        return checksum(f"{self._state.run} {self._state.attempt}".encode())[:8]

    def version_of(self, entry: Entry, *, is_open: bool = False) -> str:
        """Return the version of a file. One that is open for writing is this job's own."""
        inode, digest = entry.expected.split("-")[-2], checksum(ascii(entry[:4]).encode())[:16]
        own = f"{self.origin}-{inode}-{digest}"
        return f"{own}open" if is_open else self.given.version_of(entry) or own

    def save(self) -> Save:
        return self.saves.look() if Places(self._state).checkpoint else Save({}, {})

    def listing(self, save: Save, limit: float) -> tuple[Listing, Results]:
        state, results = self._state, Results(self._state, save.files)
        self._find_what_was_moved_into_caches(results)
        listing = results.listing(limit, self.version_of)
        files = [entry for entry in listing.entries if entry.is_file]
        self._listed = {e.path: (e.name, e.size, e.modified) for e in files if e.place}
        rescued = self._rescued({entry.name for entry in listing.entries})
        self.given.look()
        checkpoint, torn = results.places.checkpoint, {*save.torn, *save.doubtful}
        wiped = ["home", "tmp", "disk"] if state.was_wiped else []
        if wiped and checkpoint and not is_within(checkpoint, state.volume):
            wiped.append(CHECKPOINT)
        listing = listing._replace(
            entries=[*listing.entries, *rescued],
            taken=int(time.time() * 1000),
            origin=self.origin if self.given.exists else "",
            is_whole=bool(checkpoint and not save.obstacle),
            obstacle=save.obstacle,
            torn=[entry.name for entry in files if entry.path in torn],
            wiped=wiped,
            started_over=self.given.started_over,
        )
        return listing, results

    def final(self, *, any_size: bool, as_is: bool = False) -> Listing:
        """List the results of a job that has ended. `as_is` takes files that keep changing."""
        state = self._state
        listing, results = self.listing(self.save(), math.inf if any_size else MOST_FROM_ELSEWHERE)
        if as_is:
            listing = listing._replace(entries=[e._replace(expected="") for e in listing.entries])
        left = {**(state.lost_to_a_stop or {}), **listing.left} if state.stopped else listing.left
        listing = listing._replace(outgrown=self.given.outgrown(listing.entries))
        return listing._replace(left=left, caches=_sizes_of(results.caches, results.places))

    def move_to_volume(self) -> None:
        """Copy the results that lie on the container's own disk to the volume: a stop wipes it."""
        state, listing = self._state, self.final(any_size=True)
        at_risk = [e for e in listing.entries if e.place and root_of(e) not in ("job", "parent")]
        at_risk = [e for e in at_risk if not is_within(e.path, state.volume) or self._is_rescued(e)]
        folder, rescued = os.path.join(state.folder, "rescued"), []
        lost = {**listing.left, **{entry.name: entry.size for entry in at_risk if entry.size}}
        os.makedirs(folder, exist_ok=True)
        try:
            for entry in sorted(at_risk, key=lambda entry: entry.size):
                if entry.is_file and not self._is_rescued(entry):
                    place = os.path.join(folder, stored_name(entry.version))
                    if not os.path.exists(place):
                        link_or_copy(entry.path, f"{folder}/part")
                        os.replace(f"{folder}/part", place)
                    entry = entry._replace(path=place, expected="")
                rescued.append(entry)
                lost.pop(entry.name, None)
        finally:
            remove_path(f"{folder}/part")
            state.update(lost_to_a_stop=lost)
            storage.save(f"{folder}.json", rescued)

    def forget(self) -> None:
        for name in ("rescued", "rescued.json", "given", "given.json", "snapshots"):
            remove_path(os.path.join(self._state.folder, name))
        remove_path(os.path.join(self._state.notes_folder, "checkpoint.json"))

    def _is_rescued(self, entry: Entry) -> bool:
        return is_within(entry.path, os.path.join(self._state.folder, "rescued"))

    def _rescued(self, listed: set[str]) -> list[Entry]:
        rows = storage.load(os.path.join(self._state.folder, "rescued.json")) or ()
        entries = map(Entry._make, rows if self._state.was_wiped else ())
        return [entry for entry in entries if not entry.name or entry.name not in listed]

    def _find_what_was_moved_into_caches(self, results: Results) -> None:
        """A file that was a result stays one. A move keeps its size and time, on any disk."""
        there = {(status.st_size, status.st_mtime_ns) for status in results.files().values()}
        gone = {
            (size, modified): name
            for path, (name, size, modified) in self._listed.items()
            if size and (size, modified) not in there and not os.path.lexists(path)
        }
        for cache in results.caches if gone else ():
            for path, status in statuses_under(cache).items():
                if name := gone.pop((status.st_size, status.st_mtime_ns), None):
                    self._in_caches[path] = name
        for path, name in self._in_caches.items():
            results.add(path, name)


class Snapshots:
    """The listings of a running job, for one receiver."""

    def __init__(self, state: AgentState, files: Callable[[], JobFiles], receiver: str) -> None:
        self._state = state
        self._files = files
        self._staging = os.path.join(state.folder, "snapshots", receiver)
        self._stamps: dict[str, str] = {}
        self._marks: dict[str, FileEnds] = {}
        self._was_open: set[str] = set()
        self._room = self._count = 0

    def take(self) -> Listing:
        """List all files between two saves or, if those come too fast, just after the checkpoint.

        So the job's other files are never older than its checkpoint.
        """
        for tries_left in reversed(range(_TRIES)):
            remove_path(self._staging)
            self._room = _MOST_COPIED
            save, held = self._hold_the_checkpoint()
            listing, _ = self._files().listing(save, MOST_FROM_ELSEWHERE)
            busy, unsettled = being_written(), [*listing.unsettled, *listing.torn]
            entries = []
            for entry in listing.entries:
                is_saved = entry.path in save.state and root_of(entry) == CHECKPOINT
                if is_saved and entry.path in held:
                    entry = _settled(entry, save.state[entry.path])._replace(**held[entry.path])
                elif entry.is_file and not is_saved:
                    taken = self._hold(entry, busy)
                    if not taken:
                        unsettled.append(entry.name)
                    entry = taken or entry
                entries.append(entry)
            if not (tries_left and listing.is_whole) or self._is_unchanged(save):
                break
        self._stamps = {e.path: e.expected for e in listing.entries if e.is_file}
        self._was_open = self._stamps.keys() & busy.keys()
        doubtful = set(unsettled)
        outgrown = self._files().given.outgrown([e for e in entries if e.name not in doubtful])
        return listing._replace(entries=entries, unsettled=unsettled, outgrown=outgrown)

    def _hold_the_checkpoint(self) -> tuple[Save, dict[str, dict[str, Any]]]:
        save, held = self._files().save(), {}
        deadline = time.monotonic() + 2 * QUIET
        while save.files and save.obstacle and time.monotonic() < deadline and self._is_running():
            time.sleep(QUIET / 10)
            save = self._files().save()
        if save.obstacle:
            return save, {}
        for path, status in save.state.items():
            with contextlib.suppress(OSError):  # reads check the stamp, so the file itself will do
                if self._is_worth_a_copy(path, status) or self._is_saved_in_place(path, status):
                    held[path] = {"path": self._copy(path, status.st_size), "expected": ""}
                else:  # a second copy might fill the job's disk
                    os.link(path, place := self._next_place())
                    held[path] = {"path": place}
        if self._is_unchanged(save):
            return save, held
        return save._replace(obstacle="cannot be copied, because it keeps changing"), {}

    def _is_running(self) -> bool:
        return self._state.phase == AgentPhase.RUNNING

    def _is_unchanged(self, save: Save) -> bool:
        return _stamps_of(self._files().save()) == _stamps_of(save)

    def _hold(self, entry: Entry, busy: dict[str, bool]) -> Entry | None:
        """Return a file as it can be read for a while, or None if its last copy is better."""
        path, is_open = entry.path, entry.path in busy
        if self._stamps.get(path) == entry.expected and not is_open:
            return entry
        is_being_replaced = (
            is_open and not busy[path] and path in self._stamps.keys() - self._was_open
        )
        if is_being_replaced or (is_open and is_cut_short(path)):
            return None
        try:
            status = os.stat(path)
            mark, self._marks[path] = self._marks.get(path), FileEnds.of(path, status)
            place = None
            for _ in range(_TRIES) if self._is_worth_a_copy(path, status) else ():
                status = os.stat(path)
                place = self._copy(path, status.st_size)
                if stamp_of(os.stat(path)) == stamp_of(status) or busy.get(path):
                    break
        except FileNotFoundError:
            return None
        except OSError:  # the job has filled the disk
            return entry
        entry = entry._replace(size=status.st_size, modified=status.st_mtime_ns)
        entry = entry._replace(expected=stamp_of(status))
        version = self._files().version_of(entry, is_open=is_open)
        entry = _settled(entry._replace(version=version), status)
        if place:
            return entry._replace(path=place, size=os.path.getsize(place), expected="")
        only_grows = is_open or (mark and mark.has_grown_into(path, status))
        return entry._replace(expected="") if only_grows else entry

    def _is_worth_a_copy(self, path: str, status: os.stat_result) -> bool:
        """Whether a file has changed of late, and so may do so again, and is small enough."""
        is_restless = self._stamps.get(path) != stamp_of(status) or path in self._was_open
        return is_restless and status.st_size <= min(_LARGEST_COPIED, self._room)

    def _is_saved_in_place(self, path: str, status: os.stat_result) -> bool:
        """Whether a second name would not protect a file, and the disk has room for a copy."""
        before, now = self._stamps.get(path, ""), stamp_of(status)
        is_rewritten = before != now and before.split("-")[-2:] == now.split("-")[-2:]
        return is_rewritten and shutil.disk_usage(self._state.folder).free > 3 * status.st_size

    def _copy(self, path: str, size: int) -> str:
        self._room -= size
        with open_unnoticed(path) as source, open(place := self._next_place(), "wb") as target:
            while size and (block := source.read(min(size, _BLOCK))):
                size -= target.write(block)
        return place

    def _next_place(self) -> str:
        """Return a path that no earlier listing had, since a late request may still read that."""
        os.makedirs(self._staging, exist_ok=True)
        self._count += 1
        return os.path.join(self._staging, f"{self._state.boots}-{self._count}")


def _settled(entry: Entry, status: os.stat_result) -> Entry:
    """Give a file that may be written again within the same tick a version for this once."""
    tick = _TICK if status.st_mtime % 1 else _TICK_OF_WHOLE_SECONDS
    is_recent = abs(time.time() - status.st_mtime) < tick
    return entry._replace(version=entry.version + os.urandom(4).hex()) if is_recent else entry


def _sizes_of(caches: Iterable[str], places: Places) -> dict[str, int]:
    """Return the bytes of each cache that holds any."""
    deadline = time.monotonic() + _TIME_TO_MEASURE_CACHES
    sizes: dict[str, int] = {}
    for path in sorted(caches):
        if time.monotonic() < deadline and not any(is_within(path, each) for each in sizes):
            found: Statuses = statuses_under(path)
            sizes[path] = sum(s.st_size for s in found.values() if stat.S_ISREG(s.st_mode))
    largest = sorted(sizes, key=lambda path: -sizes[path])
    return {places.shown(path): sizes[path] for path in largest if sizes[path]}


def _stamps_of(save: Save) -> dict[str, str]:
    return {path: stamp_of(status) for path, status in save.state.items()}
