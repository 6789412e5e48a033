"""Runs that an earlier release began. Only that release can finish one, but any can stop it."""

from __future__ import annotations

import signal
from dataclasses import replace
from typing import TypeVar

from podguard_entrypoint.errors import UsageError

from ..leases.pod import Connections
from ..records.attempt import ResultState
from ..records.batch import Batch
from ..records.conclusion import Conclusion, Outcome
from ..records.lease import LeaseState
from ..records.run import Run, RunState
from ..records.spec import BucketKeys
from ..records.store import Cancellation, Store
from . import closing, emergency, ownership
from .swept import Swept

Work = TypeVar("Work", Run, Batch)


def advice(work: Run | Batch) -> str:
    return (
        f"an earlier release of podguard began {work.id}. To finish it, install release "
        f"{work.release} beside this one and run `podguard attach {work.id}` with that; "
        f"`podguard cancel {work.id}` stops its pod, and with --discard deletes it"
    )


def refuse(work: Run | Batch) -> None:
    if work.release:
        raise UsageError(advice(work))


def cancel(work: Run | Batch, connections: Connections, *, discard: bool) -> list[Swept]:
    """Stop the pods that may hold results and delete the others. Return those that remain.

    A supervisor that is still there has been asked in the store, and does better: it collects.
    """
    while ownership.has_owner(work.id) and Store().status(work.id)[0] is RunState.ACTIVE:
        connections.clock.sleep(connections.timeouts.retry)
    store, remaining = Store(), []  # opening it reads what that supervisor has done
    for run in store.jobs_of(work.id) if isinstance(work, Batch) else [store.find(work.id)]:
        if not run.release or run.kept:
            continue
        if attempt := run.current:
            swept = _end_bill(run, connections, discard=discard or _has_no_results(run))
            if swept.action != "deleted":
                remaining.append(swept)
                continue
            attempt.lease.meter.stop(connections.clock.now())
            attempt.lease.state, attempt.lease.secret = LeaseState.GONE, ""
            if attempt.holds_results:
                attempt.results = ResultState.DISCARDED if discard else ResultState.LOST
        store.save(_ended(run, connections.clock.now()))
        closing.clear_up(run)
    if (batch := store.batch(work.id)) and batch.release and not remaining:
        store.save_batch(_ended(batch, connections.clock.now()))
        closing.clear_up(Run(batch.id, batch.spec, batch.created))  # its folder is like a run's
    return remaining


def sweep(run: Run, connections: Connections, *, dry_run: bool) -> Swept:
    """Leave a pod with results to its own deadlines. One without may have none, and is deleted."""
    pod = run.current.lease.pod_id if run.current else None
    if not _has_no_results(run) or ownership.has_owner(run.batch or run.id):
        return Swept("spared", run.id, pod, advice(run))
    if not dry_run and (swept := _end_bill(run, connections, discard=True)).action == "failed":
        return swept
    return Swept("deleted", run.id, pod, f"it held no results; {advice(run)}")


def _has_no_results(run: Run) -> bool:
    """A job's start is stored before it happens, but a run adopted from its file may lack that."""
    attempt = run.current
    if attempt is None or attempt.holds_results:
        return False
    return not run.rents_no_more or attempt.phase is LeaseState.DELETING


def _end_bill(run: Run, connections: Connections, *, discard: bool) -> Swept:
    return emergency.end_bill(run, connections, Cancellation(signal.SIGTERM, 1, discard))


def _ended(work: Work, now: float) -> Work:
    spec = work.spec.without_notify()
    buckets = spec.buckets and replace(spec.buckets, keys=BucketKeys())
    work.spec, work.release = replace(spec, task=spec.task.without_secrets(), buckets=buckets), None
    if work.state is not RunState.ENDED:
        work.conclusion = Conclusion.of(
            Outcome.CANCELLED, "It was cancelled.", 128 + signal.SIGTERM
        )
        work.state, work.ended = RunState.ENDED, now
    if isinstance(work, Batch):
        work.variations, work.announced = replace(work.variations, variables={}), work.conclusion
    return work
