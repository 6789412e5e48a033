"""Runs that an earlier release began. Only that release can finish one, but any can stop it."""

from __future__ import annotations

import signal
from dataclasses import replace
from typing import TypeVar

from podguard_entrypoint.errors import UsageError

from ..model.batch import Batch
from ..model.lease import LeaseState
from ..model.outcome import Conclusion, Outcome
from ..model.run import Run, RunState
from ..model.store import Cancellation, Store
from ..pods.pod import Accounts
from ..supervisor import emergency, ending, events, ownership
from ..supervisor.emergency import Swept
from ..supervisor.transitions import transition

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


def cancel(work: Run | Batch, accounts: Accounts, *, discard: bool) -> list[Swept]:
    """Stop the pods that may hold results and delete the others. Return those that remain.

    A supervisor that is still there has been asked in the store, and does better: it collects.
    """
    while ownership.has_owner(work.id) and Store().status(work.id)[0] is RunState.ACTIVE:
        accounts.clock.sleep(accounts.timeouts.retry)
    store, remaining = Store(), []  # opening it reads what that supervisor has done
    for run in store.jobs_of(work.id) if isinstance(work, Batch) else [store.find(work.id)]:
        if not run.release or run.kept:
            continue
        if attempt := run.current:
            swept = _end_bill(run, accounts, discard=discard or _has_no_results(run))
            if swept.action != "deleted":
                remaining.append(swept)
                continue
            event = events.ResultsDiscarded() if discard else events.PodGone()
            asked = Cancellation(signal.SIGTERM, 1, discard)
            run.attempts[-1] = transition(attempt, event, run.plan, asked).attempt
            attempt.lease.stop_billing(accounts.clock.now())
            attempt.lease.state, attempt.lease.secret = LeaseState.GONE, ""
        store.save(_ended(run, accounts.clock.now()))
        ending.clear_up(run)
    if (batch := store.batch(work.id)) and batch.release and not remaining:
        store.save_batch(_ended(batch, accounts.clock.now()))
        ending.clear_up(batch)
    return remaining


def sweep(run: Run, accounts: Accounts, *, dry_run: bool) -> Swept:
    """Leave a pod with results to its own deadlines. One without may have none, and is deleted."""
    pod = run.current.lease.pod_id if run.current else None
    if not _has_no_results(run) or ownership.has_owner(run.batch or run.id):
        return Swept("spared", run.id, pod, advice(run))
    if not dry_run and (swept := _end_bill(run, accounts, discard=True)).action == "failed":
        return swept
    return Swept("deleted", run.id, pod, f"it held no results; {advice(run)}")


def _has_no_results(run: Run) -> bool:
    """A job's start is stored before it happens, but a run adopted from its file may lack that."""
    attempt = run.current
    if attempt is None or attempt.holds_results:
        return False
    return not run.rents_no_more or attempt.phase is LeaseState.DELETING


def _end_bill(run: Run, accounts: Accounts, *, discard: bool) -> Swept:
    return emergency.end_bill(run, accounts, Cancellation(signal.SIGTERM, 1, discard))


def _ended(work: Work, now: float) -> Work:
    work.plan, work.release = work.plan.without_secrets().without_notify(), None
    if work.state is not RunState.ENDED:
        work.conclusion = Conclusion.of(
            Outcome.CANCELLED, "It was cancelled.", 128 + signal.SIGTERM
        )
        work.state, work.ended = RunState.ENDED, now
    if isinstance(work, Batch):
        work.variations, work.announced = replace(work.variations, variables={}), work.conclusion
    return work
