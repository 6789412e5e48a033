"""Follows all jobs of a batch through the store."""

from __future__ import annotations

import time
from collections.abc import Callable

from ..records.batch import Batch
from ..records.run import Run, RunState
from ..records.store import Store
from ..runs import ownership
from ..runs.watching import View, Watcher

_POLL = 0.1


class BatchWatcher:
    """Is to a batch what a `Watcher` is to a run. `view_of` gives each job a view of its own."""

    def __init__(
        self,
        store: Store,
        batch: Batch,
        view: View,
        view_of: Callable[[Run], View],
        *,
        resume: bool,
    ) -> None:
        self._store = store
        self._batch = batch
        self._view = view
        self._view_of = view_of
        self._resume = resume
        self._watched: dict[str, tuple[Watcher, View]] = {}
        self._done: set[str] = set()

    def follow(
        self,
        until: Callable[[], bool] = lambda: False,
        *,
        up_to: Callable[[str], bool] = lambda _: False,
    ) -> bool:
        owner = ownership.OwnerCheck(self._store, self._batch)
        try:
            while True:
                state = self._store.status(self._batch.id)[0]
                for run_id, of_the_job in self._store.states_of_jobs(self._batch.id).items():
                    if run_id not in self._done and self._catch_up(run_id, of_the_job, up_to):
                        return True
                if state is not RunState.ACTIVE or self._batch.release or until():
                    return False
                owner.ensure()
                self._view.activity(self._activity())
                time.sleep(_POLL)
        finally:
            for watcher, _ in self._watched.values():
                watcher.close()
            self._view.close()

    def _catch_up(self, run_id: str, state: str, up_to: Callable[[str], bool]) -> bool:
        if run_id not in self._watched:
            run = self._store.find(run_id)
            view = self._view_of(run)
            self._watched[run_id] = Watcher(self._store, run, view, resume=self._resume), view
        watcher, view = self._watched[run_id]
        if watcher.catch_up(up_to):
            return True
        view.activity("")
        if state == RunState.ENDED:
            self._done.add(run_id)
            self._watched.pop(run_id)[0].close()
        return False

    def _activity(self) -> str:
        """Say how far the batch is or, while only its first pod works, what that is doing."""
        if len(self._watched) == 1 and not self._done:
            return self._store.status(next(iter(self._watched)))[1]
        count = self._batch.variations.count
        return f"Running: {len(self._done)} of {count} jobs done, {len(self._watched)} under way"
