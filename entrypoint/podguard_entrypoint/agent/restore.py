"""Gives a moved or resumed job the files that a crash would have left, and sees if it uses them."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import threading
from typing import Callable, Container, Iterator, Sequence, TypeVar

from .. import storage
from ..files.local import NEVER_READ, LocalTree, digest_of_piece, remove_path, stamp_of
from ..files.manifests import DELETED, Manifest, is_of_the_checkpoint
from ..files.tree import Entry, is_within, silent
from ..protocol.messages import MANIFEST, PROJECT, RESTORED, stored_name
from . import baseline, guest
from .places import Places, below, statuses_under
from .saves import SaveTracker
from .state import AgentState

T = TypeVar("T")
_LARGEST_KEPT = 16 << 20
_SHARE_THAT_COUNTS = 0.1
"""A job has read its checkpoint if it has read a file of this share of the largest."""


def tracker_of(state: AgentState) -> SaveTracker:
    notes = os.path.join(state.notes_folder, "checkpoint.json")
    return SaveTracker(lambda: Places(state).checkpoint or "", notes)


def manifest_of(state: AgentState) -> Manifest | None:
    with contextlib.suppress(FileNotFoundError):
        return Manifest.parse(state.tree(RESTORED).load(MANIFEST))
    return None


def wanted(state: AgentState, manifest: Manifest) -> list[Entry]:
    """Return what this pod lacks of a copy. A volume has its own files, which are newer."""
    places, has_run = Places(state), baseline.exists(state)
    was_in_place = has_run and _interrupted_save(state)[1]

    def is_there(entry: Entry) -> bool:
        path = places.path_of(entry.place)
        if not is_within(path, state.volume) or (was_in_place and is_of_the_checkpoint(entry)):
            return False
        is_shared = places.outlasts_the_pod(path) and not is_within(path, state.run_folder)
        return has_run or (is_shared and os.path.lexists(path))

    return [entry for entry in manifest.to_restore() if not is_there(entry)]


def restore(state: AgentState, edited_since: float | None) -> list[str]:
    """Put the copy that has arrived in place, and return what the user is to be told.

    A file of the project that was edited after the run which is resumed began stays as it is.
    """
    manifest, notes = manifest_of(state), []
    entries = wanted(state, manifest) if manifest else []
    places, has_a_checkpoint = Places(state), any(map(is_of_the_checkpoint, entries))
    if baseline.exists(state):
        torn, was_in_place = _interrupted_save(state)
        if torn and (has_a_checkpoint or not was_in_place):  # or there is nothing better
            aside = os.path.join(state.folder, "set-aside")
            for path in torn:
                name = below(path, places.checkpoint or "") or os.path.basename(path)
                os.makedirs(os.path.dirname(os.path.join(aside, name)), exist_ok=True)
                shutil.move(path, os.path.join(aside, name))
            notes.append(f"the last save was cut short; its files are in {aside}")
    elif has_a_checkpoint and is_within(places.checkpoint or "", state.job_folder):
        remove_path(places.checkpoint or "")  # the project's own is older
    if edited_since is not None:
        project = state.tree(PROJECT).names()
        entries = [e for e in entries if not _is_edited(places, e, project, edited_since)]
    _put([entry for entry in entries if not is_of_the_checkpoint(entry)], state, notes)
    _put([*filter(is_of_the_checkpoint, entries)], state, notes)  # its folder may be a link
    if manifest:
        Given(state).note(manifest)
    remove_path(state.tree(RESTORED).root)
    return notes


class Given:
    """The files that came from an earlier pod, and whether the job has built on them."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self._path = os.path.join(state.folder, "given.json")
        self._witnesses = os.path.join(state.folder, "given")
        self._notes = storage.load(self._path) or {}
        self._deciding = threading.Lock()

    @property
    def exists(self) -> bool:
        return bool(self._notes)

    @property
    def started_over(self) -> bool:
        return self._notes.get("has_read") is False and bool(self._notes["shows_reads"])

    def note(self, manifest: Manifest) -> None:
        """Keep each file's version, so that it need not travel back, and watch the checkpoint.

        Reading a file moves its time of last access. A second name shows that after it is replaced.
        """
        places, files, rows = Places(self._state), {}, []
        for entry in (entry for entry in manifest.to_restore() if entry.is_file):
            here = entry._replace(path=places.path_of(entry.place))
            with contextlib.suppress(OSError):
                status = os.stat(here.path)
                if status.st_size == entry.size and abs(status.st_mtime_ns - entry.modified) < 1e9:
                    files[here.path] = [entry.version, stamp_of(status)]
            is_kept = is_of_the_checkpoint(entry) or entry.size <= _LARGEST_KEPT
            start = digest_of_piece(here, 0, entry.size) if entry.size <= _LARGEST_KEPT else None
            rows.append([entry.version, is_kept, here.path, entry.size, start])
        remove_path(self._witnesses)
        os.makedirs(self._witnesses)
        saved = statuses_under(places.checkpoint) if places.checkpoint else {}
        saved = {path: status for path, status in saved.items() if guest.may_change(path)}
        largest = max((status.st_size for status in saved.values()), default=0)
        watched: list[list[str]] = []
        for path, status in saved.items():
            if stat.S_ISREG(status.st_mode) and status.st_size >= largest * _SHARE_THAT_COUNTS:
                witness = os.path.join(self._witnesses, str(len(watched)))
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(NEVER_READ, status.st_mtime_ns))
                    os.link(path, witness)
                watched.append(
                    [path, witness if os.path.exists(witness) else path, stamp_of(status)]
                )
        notes = {"files": files, "versions": rows, "watched": watched}
        self._save({**notes, "shows_reads": self._shows_reads(), "has_read": None})

    def version_of(self, entry: Entry) -> str | None:
        version, stamp = self._notes.get("files", {}).get(entry.path, (None, None))
        return version if stamp == entry.expected else None

    def look(self) -> None:
        """Find out, once, whether the job reads its checkpoint before it replaces it."""
        with self._deciding:
            if not self.exists or self._notes["has_read"] is not None:
                return
            watched = self._notes["watched"]
            is_replaced = any(_status(path, stamp_of) != stamp for path, _, stamp in watched)
            times = (_status(each, lambda status: status.st_atime_ns) for _, each, _ in watched)
            has_read = self._notes["shows_reads"] and any((t or 0) > 2 * NEVER_READ for t in times)
            if has_read or is_replaced:
                remove_path(self._witnesses)
                with contextlib.suppress(OSError):
                    self._save({**self._notes, "has_read": bool(has_read)})

    def outgrown(self, files: Sequence[Entry]) -> list[str]:
        """Return the versions that are no loss once they are replaced.

        Unless the job has read its checkpoint, that is a loss, and so is a small file such as a
        log which it has not merely appended to.
        """
        standing = {entry.version for entry in files}
        return [
            version
            for version, is_kept, path, size, start in self._notes.get("versions", ())
            if version not in standing
            if self._notes["has_read"]
            or not is_kept
            or (start and start == digest_of_piece(Entry("", path=path), 0, size))
        ]

    def _shows_reads(self) -> bool:
        probe = os.path.join(self._witnesses, "probe")
        with contextlib.suppress(OSError), open(probe, "w+b", buffering=0) as file:
            file.write(b"probe")
            os.utime(probe, ns=(NEVER_READ, os.stat(probe).st_mtime_ns))
            was_set = os.stat(probe).st_atime_ns == NEVER_READ
            os.pread(file.fileno(), 1, 0)
            return was_set and os.stat(probe).st_atime_ns != NEVER_READ
        return False

    def _save(self, notes: dict[str, object]) -> None:
        self._notes = notes
        storage.save(self._path, notes)


def _status(path: str, field: Callable[[os.stat_result], T]) -> T | None:
    with contextlib.suppress(OSError):
        return field(os.stat(path))
    return None


def _interrupted_save(state: AgentState) -> tuple[list[str], bool]:
    return (
        tracker_of(state).interrupted_save(state.born) if Places(state).checkpoint else ([], False)
    )


def _is_edited(places: Places, entry: Entry, project: Container[str], since: float) -> bool:
    modified = _status(places.path_of(entry.place), lambda status: status.st_mtime_ns) or 0
    is_of_the_project = entry.place.startswith("job:") and entry.place[4:] in project
    return is_of_the_project and modified > max(since * 1e9, entry.modified)


def _makes_way_for(entry: Entry, path: str, notes: list[str]) -> bool:
    """Return whether an entry may be put at a path. Outside its folder, a guest destroys nothing.

    There, a file that is no older than the copy stays, and an older one is set aside.
    """
    if guest.may_change(path):
        return True
    if entry.mode == DELETED or any(map(os.path.isfile, _folders_above(path))):
        return False
    if os.path.lexists(path):
        status = os.lstat(path)
        is_older = stat.S_ISREG(status.st_mode) and status.st_mtime_ns < entry.modified
        if not (entry.is_file and is_older):
            return False
        os.makedirs(os.path.dirname(aside := guest.place_for_replaced() + path), exist_ok=True)
        shutil.move(path, aside)
        notes.append(f"{path} was older than the job's copy, and is now {aside}")
    return True


def _put(entries: Sequence[Entry], state: AgentState, notes: list[str]) -> None:
    places, arrived = Places(state), state.tree(RESTORED)
    disk = LocalTree("/", os.path.join(state.folder, "arriving"))
    by_path = {places.path_of(entry.place): entry for entry in entries}
    by_path = {path: each for path, each in by_path.items() if _makes_way_for(each, path, notes)}
    for path, entry in by_path.items():
        if entry.mode == DELETED or not (stat.S_ISDIR(entry.mode) and os.path.isdir(path)):
            remove_path(path)
        for above in filter(os.path.isfile, _folders_above(path) if entry.mode != DELETED else ()):
            os.unlink(above)
    first_with: dict[str, str] = {}
    for path, entry in by_path.items():
        entry = entry._replace(name=path[1:])
        if entry.is_file and entry.version in first_with:
            disk.write([entry._replace(path=first_with[entry.version])], silent)
        elif entry.is_file:
            disk.adopt(entry, arrived.path_of(stored_name(entry.version)))
            first_with[entry.version] = path
        elif entry.link is not None and entry.link.startswith("/"):
            disk.write([entry._replace(link=places.path_of(entry.link[1:]))], silent)
        elif entry.mode != DELETED:
            disk.write([entry], silent)


def _folders_above(path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)) != "/":
        yield path
