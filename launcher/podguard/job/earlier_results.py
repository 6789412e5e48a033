"""--from: an earlier run's results, laid over the project."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.local import walk
from podguard_entrypoint.files.names import OWN_FOLDER
from podguard_entrypoint.files.tree import folders_of, is_within

from ..model.outcome import Outcome
from ..model.run import Run, RunState
from ..system.text import plain
from ..system.units import first_few
from .buckets import urls
from .selection import Selection

_MOST_NAMED = 5


class EarlierResults(NamedTuple):
    run: str
    place: str
    """A folder here, or a URL."""
    began: float
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, run: Run) -> EarlierResults:
        """Raises UsageError."""
        if run.state is not RunState.ENDED:
            raise UsageError(
                f"--from: run {run.id} has not ended; `podguard attach {run.id}` gets its results"
            )
        if not (place := run.results):
            raise UsageError(f"--from: run {run.id} has no results in {run.results_folder}")
        outcome = run.conclusion and run.conclusion.outcome
        is_usual = outcome is Outcome.SUCCEEDED or run.request.is_dev
        warning = f"Run {run.id} did not succeed ({outcome}), so its results may be incomplete."
        return cls(run.id, place, run.created, () if is_usual else (warning,))

    @property
    def url(self) -> str | None:
        return self.place if urls.is_url(self.place) else None

    def add_to(self, selection: Selection) -> None:
        """Add the results at home to what is uploaded."""
        entries = [
            e for e in walk(os.path.realpath(self.place)) if not is_within(e.name, OWN_FOLDER)
        ]
        if not entries:
            raise UsageError(f"--from: run {self.run} has no results in {self.place}")
        staying = self.make_room(selection, [e.name for e in entries if e.is_file or e.link])
        for entry in (entry for entry in entries if entry.name not in staying):
            if entry.link is not None:
                selection.links[entry.name] = entry.link
            elif entry.is_file:
                selection.add(entry.name, entry.path, os.stat(entry.path))
            elif not selection.has(entry.name):
                selection.files[entry.name] = entry.path
            selection.inherited.add(entry.name)

    def make_room(self, selection: Selection, names: Collection[str]) -> set[str]:
        """Drop the project's files that have these names, and return those that stay.

        As for --resume, a file stays if it was edited after that run began.
        """
        own = selection.statuses.keys() | selection.links.keys()
        if clashes := (folders_of(names) & own) | selection.folders.intersection(names):
            raise UsageError(f"--from: the project's {min(clashes)} is in the way of a result")
        both = own.intersection(names)
        staying = {name for name in both if os.lstat(selection.root / name).st_mtime > self.began}
        for name in both - staying:
            selection.drop(name)
        for some, fate in (
            (both - staying, f"The results of run {self.run} replace the project's"),
            (staying, f"Edited since run {self.run} began, and so not taken from it:"),
        ):
            if some:
                named = first_few([*map(plain, sorted(some))], _MOST_NAMED)
                selection.warnings.append(f"{fate} {named}.")
        return staying
