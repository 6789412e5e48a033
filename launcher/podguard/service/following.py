"""Follows a run or a batch, which are alike to whoever only waits for them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ..batches.report import report_of_batch
from ..batches.watching import BatchWatcher
from ..records.batch import Batch
from ..records.run import Run, RunState
from ..records.store import Store
from ..runs import earlier_releases, ownership
from ..runs.report import report_of
from ..runs.watching import View, Watcher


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
