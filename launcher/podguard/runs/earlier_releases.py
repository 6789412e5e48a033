"""Runs that an earlier release began. Only that release can finish one, but any can stop it."""

from __future__ import annotations

import signal
from dataclasses import replace
from typing import TypeVar

from podguard_entrypoint.errors import UsageError

from ..leases.pod import Connections
from ..plumbing.clock import tries
from ..records.batch import Batch
from ..records.conclusion import Conclusion, Outcome
from ..records.lease import LeaseState
from ..records.run import Run, RunState
from ..records.spec import BucketKeys
from ..records.store import Cancellation, Store
from . import emergency, ownership
from .swept import Swept

Work = TypeVar("Work", Run, Batch)


def advice(work: Run | Batch) -> str:
    return (
        f"an earlier release of podguard began {work.id}. To finish it, install release "
        f"{work.release} and run `podguard attach {work.id}` with that; "
        f"`podguard cancel {work.id}` stops its pod, and with --discard deletes it"
    )


def refuse(work: Run | Batch) -> None:
    if work.release:
        raise UsageError(advice(work))


def cancel(
    store: Store, work: Run | Batch, connections: Connections, *, discard: bool
) -> list[Swept]:
    """Stop the pods that may hold results and delete the others. Return those that remain."""
    remaining = []
    store.ask_an_earlier_release_to_cancel(work.id, signal.SIGTERM, discard=discard)
    runs = store.jobs_of(work.id) if isinstance(work, Batch) else [work]
    for _ in tries(connections.timeouts.delete, connections.clock, connections.timeouts):
        if not any(ownership.has_owner(each.id) for each in (work, *runs)):  # who does all that
            break
    for run in filter(None, (Store().get(run.id) for run in runs)):
        if run.release and run.current:
            swept = emergency.end_bill(run, connections, Cancellation(signal.SIGTERM, 1, discard))
            if swept.action != "deleted":
                remaining.append(swept)
                continue
            run.current.lease.meter.stop(connections.clock.now())
            run.current.lease.state = LeaseState.GONE
        if run.release:
            store.save(_ended(run, connections.clock.now()))
    if (batch := Store().batch(work.id)) and batch.release and not remaining:
        store.save_batch(_ended(batch, connections.clock.now()))
    return remaining


def sweep(run: Run, connections: Connections, *, dry_run: bool) -> Swept:
    """Leave a pod that has had its job to its own deadlines. One that has not may have none."""
    attempt = run.current
    if attempt and not (attempt.job_started or dry_run or ownership.has_owner(run.batch or run.id)):
        return emergency.end_bill(run, connections)
    return Swept("spared", run.id, attempt.lease.pod_id if attempt else None, advice(run))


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
