"""Tells a whole checkpoint from one that is being saved, or whose save was cut short.

A dead job holds no file open, and most formats do not show that they are incomplete. So the agent
keeps notes on the volume, whether or not a launcher watches: what the checkpoint was when it was
last at rest, and which of its files are open for writing.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
import threading
import time
import zipfile
from typing import Callable, NamedTuple

from .. import storage
from ..files.local import open_unnoticed
from ..files.manifests import QUIET
from ..gate.probes.processes import being_written
from .places import Statuses, below, statuses_under

_LOOK_EVERY, _SHARE_OF_TIME = 0.5, 1 / 50
_LONGEST_SAVE, _SLOWEST_SAVE = 300, 1e6  # seconds, and bytes a second
_SAMPLE = 512
_LONGEST_HEADER = 100 << 20


class Save(NamedTuple):
    files: Statuses
    """All that the checkpoint holds."""
    state: Statuses
    """Those of them that are saved, and not appended to."""
    obstacle: str | None = None
    torn: tuple[str, ...] = ()
    doubtful: tuple[str, ...] = ()
    """Those that a dead job may have been writing, although nothing shows it."""


class FileEnds(NamedTuple):
    """Enough of a file to tell later whether it has only been appended to."""

    inode: int
    size: int
    ends: bytes

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> FileEnds:
        return cls(status.st_ino, status.st_size, _ends(path, status.st_size))

    def has_grown_into(self, path: str, status: os.stat_result) -> bool:
        is_longer = status.st_ino == self.inode and status.st_size > self.size > 0
        return is_longer and _ends(path, self.size) == self.ends


class SaveTracker:
    def __init__(self, locate: Callable[[], str], notes_path: str) -> None:
        """`locate` returns the checkpoint's path, which the job may yet turn into a link."""
        self._locate = locate
        self._path = notes_path
        notes = storage.load(notes_path) or {}
        self._at_rest: dict[str, list[int]] = notes.get("at_rest", {})
        self._open: list[str] = notes.get("open", [])
        self._logs: dict[str, int] = notes.get("logs", {})
        """The size of each file that is written bit by bit, and so is taken as it stands."""
        self._noted = ""
        self._marks: dict[str, FileEnds] = {}
        self._open_since: dict[str, float] = {}
        self._seen: tuple[dict[str, list[int]], float] = ({}, 0)
        self._changed_at: float | None = None
        self._looking = threading.RLock()
        self._is_running = False

    def watch(self, on_look: Callable[[], None]) -> None:
        """Take the checkpoint for whole as it is now, and follow it in the background."""
        self._note_rest(self._without_logs(self._files()))
        self._is_running = True
        threading.Thread(target=self._follow, args=(on_look,), daemon=True).start()

    def stop(self, exit_code: int, *, was_killed: bool) -> None:
        """A job that exits by itself has finished its save, also one made on SIGTERM.

        But one that fails may be a launcher whose worker was killed, so there any sign counts.
        """
        with self._looking, contextlib.suppress(OSError):
            self._is_running, state = False, self._without_logs(self._files())
            changed = self._changed(state)
            is_in_doubt = was_killed or any(map(is_cut_short, changed))
            if exit_code and not is_in_doubt:
                was_open = (path for path in changed if self._name(path) in self._open)
                is_in_doubt = bool(self._awaited(changed)) or not all(map(is_whole, was_open))
            if not is_in_doubt:
                self._note_rest(state)

    def look(self) -> Save:
        with self._looking:
            files = self._files()
            if self._is_running:
                self._find_logs(files, busy := being_written())
                self._open = [self._name(p) for p in self._without_logs(files) if p in busy]
            state = self._without_logs(files)
            if not any(stat.S_ISREG(status.st_mode) for status in files.values()):
                return Save(files, state, "is empty or does not exist")
            changed = self._changed(state)
            torn = (p for p in changed if self._is_unfinished(p, files[p]))
            doubtful = () if self._is_running else (p for p in changed if not is_whole(p))
            save = Save(files, state, None, tuple(torn), tuple(doubtful))
            save = save._replace(obstacle=self._obstacle(save, changed))
            if self._is_running:
                self._note_rest(None if save.obstacle else state)
            return save

    def interrupted_save(self, dead_by: float) -> tuple[list[str], bool]:
        """Return the files of a save that is known to be cut short, and whether it was in place."""
        save = self.look()
        changed = [p for p in self._changed(save.state) if save.state[p].st_mtime <= dead_by]
        torn = [path for path in save.torn if path in changed]
        together = [
            path
            for path in changed
            if (self._awaited(changed) and self._name(path) in self._at_rest)
            or any(
                path.startswith(os.path.dirname(each))
                and save.state[each].st_mtime - save.state[path].st_mtime <= _LONGEST_SAVE
                for each in torn
            )
        ]
        return together, any(self._name(path) in self._at_rest for path in together)

    def _follow(self, on_look: Callable[[], None]) -> None:
        pause = _LOOK_EVERY
        while self._is_running:
            time.sleep(pause)
            began = time.monotonic()
            with self._looking, contextlib.suppress(OSError):
                if self._is_running:  # the job's death, too, closes its files
                    on_look()
                    files = self._files()
                    if self._described(self._without_logs(files)) != self._at_rest:
                        self.look()
            pause = max(_LOOK_EVERY, (time.monotonic() - began) / _SHARE_OF_TIME)

    def _obstacle(self, save: Save, changed: list[str]) -> str | None:
        def because(path: str, problem: str) -> str:
            return f"cannot be copied, because {os.path.basename(path)} {problem}"

        if save.torn:
            is_open = self._name(save.torn[0]) in self._open
            return because(save.torn[0], "is open for writing" if is_open else "is cut short")
        awaited = self._awaited(changed)
        if not self._is_running:
            doubtful = next(iter(save.doubtful), awaited and awaited[0])
            return because(doubtful, "may be of a save that was cut short") if doubtful else None
        described, now = self._described(save.state), time.monotonic()
        if described == self._at_rest:
            return None
        if described != self._seen[0]:
            newest = max((save.state[path].st_ctime for path in changed), default=time.time())
            self._seen = (described, now - min(max(time.time() - newest, 0), QUIET))
        self._changed_at = self._changed_at or now
        if max(len(described), len(self._at_rest)) > 1 and now - self._seen[1] < QUIET:
            return because(next(iter(changed or self._at_rest)), "keeps changing")
        if awaited and now - self._changed_at < awaited[1]:
            return because(awaited[0], "has yet to be saved")
        return None

    def _awaited(self, changed: list[str]) -> tuple[str, float] | None:
        """Return a file that followed these in the last save but not now, and how long to wait.

        Names that differ only in their numbers play the same part, so step-9/ needs all of step-8/.
        """

        def part(name: str) -> str:
            return re.sub(r"\d+", "0", name)

        times = {part(n): each[1] / 1e9 for n, each in sorted(self._at_rest.items(), key=_by_time)}
        saved = {part(self._name(path)) for path in changed}
        began = max((times[each] for each in saved & times.keys()), default=None)
        folders = {os.path.dirname(self._name(path)) for path in changed}
        new = set(map(part, folders - set(map(os.path.dirname, self._at_rest))))
        for name, (_, modified) in sorted(self._at_rest.items(), key=_by_time, reverse=True):
            gap = modified / 1e9 - (began or 0)
            if began is not None and part(name) not in saved and QUIET / 2 < gap < _LONGEST_SAVE:
                return name, min(3 * gap + 2 * QUIET, _LONGEST_SAVE)
            if part(name) not in saved and part(os.path.dirname(name)) in new:
                return name, _LONGEST_SAVE / 5
        return None

    def _is_unfinished(self, path: str, status: os.stat_result) -> bool:
        if self._name(path) in self._open and (self._is_running or is_whole(path) is None):
            return True
        is_abandoned = self._is_running and time.time() - status.st_ctime > _LONGEST_SAVE
        return not is_abandoned and is_cut_short(path)

    def _find_logs(self, files: Statuses, busy: dict[str, bool]) -> None:
        """A log is appended to, is text that stays open across a save, or is open for good."""
        now = time.time()
        regular = {path: each for path, each in files.items() if stat.S_ISREG(each.st_mode)}
        closed = (each.st_mtime for path, each in regular.items() if path not in busy)
        last_save = max(closed, default=0)
        self._open_since = {
            path: self._open_since.get(path, min(now, each.st_mtime))
            for path, each in regular.items()
            if path in busy
        }
        logs = {}
        for path, status in regular.items():
            name, mark, since = self._name(path), self._marks.get(path), self._open_since.get(path)
            has_grown = mark and mark.has_grown_into(path, status)
            stays_open = since and (
                now - since > max(_LONGEST_SAVE, status.st_size / _SLOWEST_SAVE)
                or (since <= last_save and _is_text(path))
            )
            is_unchanged = self._logs.get(name) == status.st_size and mark
            goes_on = name in self._logs and (path in busy or is_unchanged)
            if busy.get(path) or has_grown or stays_open or goes_on:
                logs[name] = status.st_size
            if path in busy and name not in logs:  # a save grows too
                self._marks.pop(path, None)
            elif not mark or (mark.inode, mark.size) != (status.st_ino, status.st_size):
                self._marks[path] = FileEnds.of(path, status)
        self._logs = logs

    def _files(self) -> Statuses:
        self._top = self._locate()
        return statuses_under(self._top)

    def _name(self, path: str) -> str:
        return below(path, self._top)

    def _without_logs(self, files: Statuses) -> Statuses:
        regular = (path for path, each in files.items() if stat.S_ISREG(each.st_mode))
        return {path: files[path] for path in regular if self._name(path) not in self._logs}

    def _described(self, state: Statuses) -> dict[str, list[int]]:
        return {self._name(path): [each.st_size, each.st_mtime_ns] for path, each in state.items()}

    def _changed(self, state: Statuses) -> list[str]:
        now = self._described(state)
        return [p for p in state if self._at_rest.get(self._name(p)) != now[self._name(p)]]

    def _note_rest(self, state: Statuses | None) -> None:
        if state is not None:
            self._at_rest, self._open, self._changed_at = self._described(state), [], None
        notes = {"at_rest": self._at_rest, "open": self._open, "logs": dict.fromkeys(self._logs, 0)}
        if json.dumps(notes) != self._noted:
            with contextlib.suppress(OSError):  # the job may have filled the volume
                storage.save(self._path, notes)
                self._noted = json.dumps(notes)


def is_cut_short(path: str) -> bool:
    return is_whole(path) is False


def is_whole(path: str) -> bool | None:
    """Return None unless the file's format can tell, as zip and safetensors do."""
    with contextlib.suppress(FileNotFoundError), open_unnoticed(path) as file:
        start = file.read(8)
        if not start:
            return False if path.endswith((".pt", ".pth", ".ckpt", ".safetensors")) else None
        if start.startswith(b"PK\x03\x04"):  # torch.save and numpy.savez
            return zipfile.is_zipfile(file)
        if path.endswith(".safetensors"):
            length = int.from_bytes(start, "little")
            try:
                tensors = json.loads(file.read(min(length, _LONGEST_HEADER))).values()
                ends = [tensor["data_offsets"][1] for tensor in tensors if "data_offsets" in tensor]
            except (ValueError, TypeError, AttributeError):
                return False
            return bool(os.fstat(file.fileno()).st_size >= 8 + length + max(ends, default=0))
    return None


def _by_time(item: tuple[str, list[int]]) -> int:
    return item[1][1]


def _is_text(path: str) -> bool:
    return b"\0" not in _ends(path, _SAMPLE)


def _ends(path: str, size: int) -> bytes:
    """Return the first and the last bytes of so much of a file."""
    with contextlib.suppress(OSError), open_unnoticed(path) as file:
        length = min(size, _SAMPLE)
        return os.pread(file.fileno(), length, 0) + os.pread(file.fileno(), length, size - length)
    return b""
