"""Gives new limits to a run, a batch or a waiting pod."""

from __future__ import annotations

import time
from dataclasses import replace

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.protocol import calls

from ..model.attempt import Reason, Stage
from ..model.batch import Batch
from ..model.plan import NewLimits
from ..model.run import Run, RunState, for_ending
from ..model.store import Store
from ..pods.channel import PodGoneError, RetryingChannel
from ..pods.pod import Accounts, UnconfirmedError
from ..supervisor import kept_pods, ownership
from ..supervisor.permissions import may_run_again
from ..system.units import dollars
from . import earlier_releases

_TIME_TO_CONFIRM = 45
_TOLD_BY_THE_SUPERVISOR = (Stage.WORKING, Stage.OPEN_TO_EXEC)


def extend(store: Store, work: Run | Batch, limits: NewLimits) -> None:
    """Return once the pods have the limits too. Raises PodguardError."""
    earlier_releases.refuse(work)
    if work.state is RunState.ENDED:
        _for_a_kept_pod(store, work, limits)
    else:
        _await_the_pods(store, work, request(store, work, limits))
        if isinstance(work, Run) and limits.keep and _has_ended_meanwhile(store, work):
            _for_a_kept_pod(store, work, limits)


def request(store: Store, work: Run | Batch, limits: NewLimits) -> int:
    """Store the limits for the owner of unfinished work, and return the change's number."""
    now, runs = time.time(), _runs_of(store, work)
    if isinstance(work, Run) and work.state is RunState.HELD:
        raise UsageError(f"run {work.id} has no running pod; see `podguard attach {work.id}`")
    if store.cancellation(work.id):
        raise UsageError(f"{work.id} has been cancelled")
    waits = isinstance(work, Run) and work.current and work.current.phase is Stage.OPEN_TO_EXEC
    if (
        isinstance(work, Run)
        and work.batch
        and (limits.budget or not (waits or limits.keep is None))
    ):
        raise UsageError(f"--budget and --keep are the batch's; use `podguard extend {work.batch}`")
    _refuse_a_spent_budget(limits.budget, runs, now)
    for attempt in (run.current for run in runs if run.current and limits.timeout):
        if isinstance(work, Run) and attempt.reason:
            raise UsageError(f"the job of run {work.id} has ended, so --timeout changes nothing")
        age = now - (attempt.job_started or now)
        if attempt.reason is None and age >= (limits.timeout or 0):
            raise UsageError(
                f"--timeout {durations.show(limits.timeout or 0)} has already passed: it counts "
                f"from the job's start, and {attempt.run} has run for {durations.show(age)}"
            )
    if waits and limits.keep is not None:
        waited = now - (runs[0].main_attempts[-1].open_since or now)
        limits = replace(limits, keep=None, keep_on_failure=waited + limits.keep)
    return store.request_limits(work.id, limits)


def _await_the_pods(store: Store, work: Run | Batch, number: int) -> None:
    owner, deadline = ownership.OwnerCheck(store, work), time.monotonic() + _TIME_TO_CONFIRM
    while True:
        owner.ensure()
        runs = [run for run in _runs_of(store, work) if run.limits_in_the_pod < number]
        if not any(run.current and run.current.phase in _TOLD_BY_THE_SUPERVISOR for run in runs):
            break
        if time.monotonic() > deadline:
            raise PodGoneError(
                "the new limits are stored, but the pod does not answer; until it does, it keeps "
                "to the old ones"
            )
        time.sleep(0.1)
    for run in runs if isinstance(work, Run) else ():
        if run.last_attempt and run.last_attempt.reason in (Reason.TIMEOUT, Reason.BUDGET):
            raise UsageError(f"it is too late: --{run.last_attempt.reason} has ended run {run.id}")


def _has_ended_meanwhile(store: Store, run: Run) -> bool:
    """A run that is letting go of its pod takes no --keep any more, so wait for its end."""
    owner = ownership.OwnerCheck(store, run)
    while (run := store.find(run.id)).state is RunState.ACTIVE:
        last = run.last_attempt
        if last is None or last.reason is None or may_run_again(last, run.plan):
            return False
        if last.phase in (Stage.COLLECTING, *_TOLD_BY_THE_SUPERVISOR):
            return False
        owner.ensure()
        time.sleep(0.1)
    return True


def _for_a_kept_pod(store: Store, work: Run | Batch, limits: NewLimits) -> None:
    """Be the owner of the run that keeps it, since its record changes too."""
    while keeper := next(filter(_waits, _runs_of(store, work)), None):
        try:
            with kept_pods.owning(store, keeper.id, Accounts()):
                if _waits(run := store.find(keeper.id)) and _keep_longer(store, run, limits):
                    return
        except UnconfirmedError as problem:
            raise UsageError(f"run {keeper.id} cannot be changed now: {problem}") from None
    raise UsageError(f"{work.id} has ended, and no pod of it is waiting")


def _waits(run: Run) -> bool:
    return run.kept is not None and run.kept.lease.can_be_taken(time.time())


def _keep_longer(store: Store, run: Run, limits: NewLimits) -> bool:
    """Ask the pod first, as only it knows if its time is up. False if the lease has changed."""
    now, runs = time.time(), [run]
    if limits.timeout:
        raise UsageError(f"the job of run {run.id} has ended, so --timeout changes nothing")
    if batch := store.batch(run.batch):
        if batch.state is not RunState.ENDED:
            raise UsageError(f"this pod waits for the next job; use `podguard extend {batch.id}`")
        runs = store.jobs_of(batch.id)
    _refuse_a_spent_budget(limits.budget, runs, now)
    lease, lifetime = run.main_attempts[-1].lease, None
    seconds = (lease.kept_until or now) - now if limits.keep is None else limits.keep
    if (budget := limits.budget or run.request.budget) and lease.price:
        left = budget - for_ending(budget) - sum(each.cost(now) for each in runs)
        if (lifetime := left * 3600 / lease.price) < seconds and limits.keep:
            rest = durations.show(max(lifetime, 0))
            raise UsageError(f"--budget {budget:g} pays only for {rest} more; raise that too")
        seconds, run.share = min(seconds, lifetime), run.share and run.cost(now) + left
    if (
        not RetryingChannel(lease, run.agent_path)
        .call(calls.KeepLonger(seconds, lifetime))
        .is_in_time
    ):
        raise UsageError(f"it is too late: the pod of run {run.id} no longer waits")
    lease.kept_until = lease.bill[-1].ends_by = now + seconds
    run.plan = run.plan.with_limits(replace(limits, keep=now + seconds - (run.ended or now)))
    return store.change_idle(lease, run)


def _refuse_a_spent_budget(budget: float | None, runs: list[Run], now: float) -> None:
    spent = sum(run.cost(now) for run in runs)
    if budget and budget - for_ending(budget) <= spent:
        raise UsageError(
            f"--budget {budget:g} is already spent: it counts from the start, and {dollars(spent)} "
            "is gone"
        )


def _runs_of(store: Store, work: Run | Batch) -> list[Run]:
    return store.jobs_of(work.id) if isinstance(work, Batch) else [store.find(work.id)]
