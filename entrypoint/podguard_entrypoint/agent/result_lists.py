"""Lists a job's results and its checkpoint for one receiver, and learns from what it reports."""

from __future__ import annotations

import os

from . import checkpoints, results
from .interrupted_saves import SaveTracker
from .protocol import Notes
from .results import Results
from .state import AgentState


class ResultLists:
    def __init__(self, state: AgentState, staging: str) -> None:
        """`staging` names the folder in which the checkpoint is set aside."""
        self._state = state
        self._snapshots = checkpoints.Snapshots(os.path.join(state.folder, staging))
        self._finals = 0
        self._changes: dict[str, set[int]] = {}
        """For each file, the final listings during whose transfer it changed."""
        self._stamps: dict[str, str] = {}
        """Of each file that was listed while the job ran."""

    def note_change(self, path: str) -> None:
        """Learn that a file has changed since the last final listing."""
        self._changes.setdefault(path, set()).add(self._finals)

    def so_far(self) -> Results:
        so_far = results.so_far(self._state)
        self._stamps.update((entry.name, entry.stamp) for entry in so_far.files or ())
        return so_far

    def final(self, *, any_size: bool) -> Results:
        """List the results of a job that has ended.

        A file that something keeps writing to after the job's end is taken as it is.
        """
        self._finals += 1
        files, notes = results.final(self._state, set(self._stamps.values()), any_size=any_size)
        changing = {path for path, listings in self._changes.items() if len(listings) > 1}
        files = [e._replace(expected="") if e.path in changing else e for e in files or ()]
        return Results(
            files, notes._replace(changing=[e.name for e in files if e.path in changing])
        )

    def move_to_volume(self) -> None:
        results.move_to_volume(self._state, set(self._stamps.values()))

    def checkpoint(self) -> Results:
        state, folder = self._state, results.checkpoint_folder(self._state)
        if folder is None:
            return Results(None)
        try:
            snapshot = self._snapshots.take(folder)
        except checkpoints.NotWholeError as error:
            return Results(None, Notes(obstacle=str(error)))
        is_in_doubt = state.ending and SaveTracker(folder, state.run_folder).has_doubts()
        return Results(None if is_in_doubt else snapshot)
