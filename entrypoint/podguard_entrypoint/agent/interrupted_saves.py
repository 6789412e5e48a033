"""Tells a save that the job's death cut short from the whole checkpoint before it.

A dead job holds no file open, and most formats do not show that they are incomplete. So the agent
notes on the volume what the folder held whenever it was at rest, whether or not a launcher watches.
"""

from __future__ import annotations

import contextlib
import os
import tarfile
import threading
import time
from typing import Callable

from .. import storage
from . import checkpoints, uploads
from .listing import Entry, walk

_SHARE_OF_TIME = 1 / 50


class Witness:
    def __init__(self, folder: str, run_folder: str) -> None:
        self._folder = folder
        self._record = os.path.join(run_folder, "checkpoint.json")

    def watch(self, is_over: Callable[[], bool]) -> None:
        """Take the folder for whole as it is now, and follow it in the background."""
        self._note(self._entries())
        threading.Thread(target=self._follow, args=(is_over,), daemon=True).start()

    def doubtful(self) -> list[Entry]:
        """Return what has changed since the folder was last at rest, unless it is plainly whole."""
        noted = self._noted()
        changed = [entry for entry in self._entries() if noted.get(entry.name) != entry.version]
        files = [entry for entry in changed if entry.link is None]
        return [] if len(files) <= 1 and all(map(checkpoints.is_whole, files)) else changed

    def recover(self, copy: str | None, aside: str) -> bool:
        """Make the folder whole again, if need be from the launcher's `copy`, which may be old.

        Nothing is deleted. Return whether any file was moved to `aside`.
        """
        doubtful = {entry.name for entry in self.doubtful()}
        sure = {e.name: e.version for e in self._entries() if e.name not in doubtful}
        is_damaged = bool(doubtful) and not self._noted().items() <= sure.items()
        if copy and (is_damaged or not sure):
            with tarfile.open(copy) as archive:
                replaced = {member.name for member in archive if not member.isdir()}
            moved = self._move(doubtful | replaced, aside)
            uploads.unpack(copy, self._folder)
            return moved
        return not is_damaged and self._move(doubtful, aside)

    def _follow(self, is_over: Callable[[], bool]) -> None:
        previous = noted = None
        pause = checkpoints.QUIET
        while not is_over():
            time.sleep(pause)
            began = time.monotonic()
            with contextlib.suppress(OSError):
                entries = self._entries()
                is_new_rest = entries == previous != noted and checkpoints.is_at_rest(entries)
                if is_new_rest and not is_over():  # the job's death, too, closes its files
                    self._note(entries)
                    noted = entries
                previous = entries
            pause = max(checkpoints.QUIET, (time.monotonic() - began) / _SHARE_OF_TIME)

    def _entries(self) -> list[Entry]:
        return sorted(entry for entry in walk(self._folder) if not checkpoints.is_log(entry))

    def _note(self, entries: list[Entry]) -> None:
        storage.save(self._record, {entry.name: entry.version for entry in entries})

    def _noted(self) -> dict[str, str]:
        return storage.load(self._record) or {}

    def _move(self, names: set[str], aside: str) -> bool:
        present = [name for name in names if os.path.lexists(os.path.join(self._folder, name))]
        for name in present:
            os.renames(os.path.join(self._folder, name), os.path.join(aside, name))
            os.makedirs(self._folder, exist_ok=True)  # renames removes what it has emptied
        return bool(present)
