"""Follows a run or a batch through the store. A watcher can come and go without being noticed."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from podguard_entrypoint import storage
from podguard_entrypoint.protocol import wire

from ..model.batch import Batch
from ..model.notice import Notice
from ..model.run import Run, RunState
from ..model.store import Store
from ..supervisor import ownership
from ..supervisor.reports import report_of, report_of_batch
from ..system.trace import passing_over
from . import earlier_releases

_POLL = 0.05
_SAVE_PLACE_EVERY = 0.5


class View:
    """Is told what happens in a run. This one shows nothing."""

    def output(self, stream: int, data: bytes) -> None:
        pass

    def notice(self, notice: Notice) -> None:
        pass

    def activity(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass


class Watcher:
    def __init__(self, store: Store, run: Run, view: View, *, resume: bool) -> None:
        """Prepare to follow a run's events and output.

        With `resume`, begin where the last such watcher stopped.
        """
        self._store = store
        self._run = run
        self._view = view
        self._place_path = str(run.folder / "shown.json") if resume else None
        place = storage.load(self._place_path) if self._place_path else None
        start: list[int] = place or [0, 1, 0]
        self._event, self._attempt, self._offset = start
        self._saved = (place, 0.0)

    def follow(
        self,
        until: Callable[[], bool] = lambda: False,
        *,
        up_to: Callable[[str], bool] = lambda _: False,
    ) -> bool:
        """Show the run until it has come to rest or `until` says so.

        An event that `up_to` picks is the last thing shown. Return whether there was one.
        """
        owner = ownership.OwnerCheck(self._store, self._run)
        try:
            while True:
                state, activity = self._store.status(self._run.id)
                if self.catch_up(up_to):
                    return True
                if state is not RunState.ACTIVE or self._run.release or until():
                    return False
                owner.ensure()
                self._view.activity(activity)
                time.sleep(_POLL)
        finally:
            self.close()

    def close(self) -> None:
        self._save_place(at_once=True)
        self._view.close()

    def catch_up(self, up_to: Callable[[str], bool]) -> bool:
        """Show events and output in the order in which they happened."""
        path = self._run.folder / f"output-{self._attempt}"
        attempt, size = self._attempt, path.stat().st_size if path.exists() else 0
        for number, notice in self._store.notices(self._run.id, self._event):
            while self._attempt < notice.attempt:
                self._show_output(None)
                self._attempt, self._offset = self._attempt + 1, 0
            self._show_output(notice.offset)
            self._view.notice(notice)
            self._event = number
            if up_to(notice.event):
                return True
        if attempt == self._attempt:
            self._show_output(size)
        self._save_place()
        return False

    def _show_output(self, end: int | None) -> None:
        if end is not None and self._offset >= end:
            return
        path = self._run.folder / f"output-{self._attempt}"
        with passing_over(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offset)
            for stream, data in wire.frames(file):
                self._view.output(stream, data)
                self._offset = file.tell()
                if end is not None and self._offset >= end:
                    break

    def _save_place(self, *, at_once: bool = False) -> None:
        place, now = [self._event, self._attempt, self._offset], time.monotonic()
        is_due = at_once or now - self._saved[1] >= _SAVE_PLACE_EVERY
        if self._place_path and place != self._saved[0] and is_due:
            self._saved = (place, now)
            with passing_over(OSError):
                storage.save(self._place_path, place)


_POLL_OF_A_BATCH = 0.1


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
                time.sleep(_POLL_OF_A_BATCH)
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


def report(store: Store, work: Run | Batch) -> dict[str, Any]:
    if isinstance(work, Batch):
        return report_of_batch(work, store.jobs_of(work.id), time.time())
    return report_of(work, time.time())


def watcher(
    store: Store,
    work: Run | Batch,
    view: View,
    view_of_a_job: Callable[[Run], View] | None = None,
    *,
    resume: bool = False,
) -> Watcher | BatchWatcher:
    if isinstance(work, Batch):
        return BatchWatcher(store, work, view, view_of_a_job or (lambda _: view), resume=resume)
    return Watcher(store, work, view, resume=resume)


def reopen(store: Store, work: Run | Batch) -> Run | Batch:
    """Make what is held active again, so that watching it fetches what its pods hold."""
    if work.state is not RunState.ENDED:
        earlier_releases.refuse(work)
    for run_id in store.states_of_jobs(work.id) if isinstance(work, Batch) else [work.id]:
        while store.status(run_id)[0] is RunState.HELD and not ownership.reopen(store, run_id):
            time.sleep(0.2)
    if isinstance(work, Batch) and work.state is not RunState.ENDED:
        store.move_batch(work.id, RunState.HELD, RunState.ACTIVE)
    return store.find_run_or_batch(work.id)
