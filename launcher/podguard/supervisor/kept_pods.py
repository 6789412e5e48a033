"""A run and the pool: taking a pod that another run has kept, entering one, and deleting one.

What `exec` or `cp` wrote in a kept pod belongs to its last run, and is collected for that first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ..model.attempt import Attempt, Stage
from ..model.lease import LeaseState
from ..model.run import Run, RunState
from ..model.store import Store
from ..pods import pool
from ..pods.channel import AgentError, Channel, UnreachableError
from ..pods.pod import Accounts, LeasedPod, NoStore, UnconfirmedError
from ..providers.errors import ProviderError
from ..providers.provider import PodState
from ..system import locks, trace
from ..system.clock import tries
from ..system.safeguards import safeguard
from ..system.trace import passing_over
from . import ending, events, ownership
from .context import RunContext
from .driver import drive
from .transitions import transition


def take(context: RunContext) -> bool:
    """Begin an attempt on the pod that the run's plan names, or on a spare one of its batch."""
    run, planned = context.run, context.plan.takes_from
    if planned and not run.attempts:
        why_not = _take_from(context, planned)
        if why_not is None:
            return True
        context.say_once(
            "not-taken", f"The pod that run {planned} kept is not taken, since {why_not}."
        )
    return any(_take_from(context, keeper) is None for keeper in context.group.to_try_for(run))


def enter(store: Store, run_id: str) -> Run:
    """Note that a run's kept pod is about to be written to, and return the run as it then is."""
    while True:
        run = store.find(run_id)
        if run.kept is None or pool.note_entry(store, run.kept.lease):
            return run


def collect(store: Store, run_id: str, accounts: Accounts) -> None:
    """Fetch what was written in a run's pod while that waits. Raises UnconfirmedError."""

    def is_due(run: Run) -> bool:
        is_entered = run.kept is not None and run.kept.lease.was_entered
        return is_entered and _obstacle(run, accounts.clock.now()) is None

    if is_due(store.find(run_id)):
        with owning(store, run_id, accounts):
            while is_due(run := store.find(run_id)):
                exists = _look_at(accounts.pod(run.main_attempts[-1].lease, NoStore()))
                if not exists or _collect_late_writes(RunContext(run, store, accounts)):
                    return


def is_in_use(run: Run, accounts: Accounts) -> bool:
    """Whether an open command of `exec` holds a kept pod, as it may within the budget."""
    if not (run.kept and run.kept.lease.was_entered):
        return False
    lease, now = run.kept.lease, accounts.clock.now()
    overtime = max(now - (lease.bill[-1].ends_by or now), 0) * lease.price / 3600
    if run.spendable is not None and run.cost(now) + overtime >= run.spendable:
        return False
    for _ in tries(accounts.timeouts.provider_poll, accounts.clock, accounts.timeouts):
        with passing_over(UnreachableError, AgentError):
            return Channel(lease, run.agent_path).status().sessions > 0
    return False


def delete(store: Store, run_id: str, accounts: Accounts, *, discard: bool = False) -> None:
    """Delete a run's kept pod, once what was written there is home. Raises UnconfirmedError."""
    with owning(store, run_id, accounts):
        while (run := store.find(run_id)) and run.kept:
            lease, now = run.kept.lease, accounts.clock.now()
            pod = accounts.pod(lease, NoStore(discard))
            lease.kept_until = min(lease.kept_until or now, now)  # so that it is not kept again
            may_exist = _look_at(pod)
            if lease.was_entered and lease.state is LeaseState.KEPT and may_exist and not discard:
                _collect_late_writes(RunContext(run, store, accounts))
            elif pool.delete(store, pod, Channel(lease, run.agent_path)):
                run.release = None
                store.save(run)
                ending.clear_up(run)


def delete_when_unused(store: Store, run_id: str, accounts: Accounts) -> None:
    """Wait for open commands, and then keep trying for as long as the provider may be down."""
    while is_in_use(store.find(run_id), accounts):
        accounts.clock.sleep(accounts.timeouts.retry)
    for _ in tries(accounts.timeouts.offline, accounts.clock, accounts.timeouts):
        with passing_over(UnconfirmedError):
            delete(store, run_id, accounts)
            return


def _take_from(context: RunContext, keeper_id: str) -> str | None:
    """Take the pod, or return why it cannot be had."""
    store, run = context.store, context.run
    try:
        collect(store, keeper_id, context.accounts)
    except UnconfirmedError as problem:
        return str(problem)
    keeper = store.find(keeper_id)
    if why_not := _obstacle(keeper, context.clock.now()):
        return why_not
    last = keeper.main_attempts[-1]
    attempt = Attempt(
        run.id,
        len(run.attempts) + 1,
        last.lease,
        Stage.TAKING,
        taken_from=keeper.id,
        pod_folder=last.pod_folder or keeper.id,
        swapped_torch=last.swapped_torch,
    )
    taker = replace(run, attempts=[*run.attempts, attempt], waiting_since=None)
    if not pool.take(store, last.lease, taker, context.clock.now()):
        return _take_from(context, keeper_id)  # which finds out what has changed
    run.attempts, run.waiting_since = taker.attempts, None
    ending.clear_up(keeper)
    return None


def _obstacle(keeper: Run, now: float) -> str | None:
    lease = keeper.main_attempts[-1].lease
    if lease.payer != keeper.id:
        return "another run has just taken it"
    return None if keeper.state is RunState.ENDED and lease.can_be_taken(now) else "its time is up"


def _look_at(pod: LeasedPod) -> bool:
    """Return whether a kept pod may still exist. One that runs has not ended its bill by itself."""
    with passing_over(ProviderError):
        found = pod.look(urgent=True)
        if found and found.state is not PodState.STOPPED:
            pod.lease.bill[-1].ends_by = None
        return bool(found) or not pod.has_same_key
    return True


@safeguard("late writes are collected")
def _collect_late_writes(context: RunContext) -> bool:
    """Take the run up again, so that its pod is collected as after a job.

    The pod is then kept again if it has time left, and else deleted, or stopped with its results.
    Return False, having done nothing, if somebody has changed the lease since it was read.
    """
    run, now = context.run, context.clock.now()
    run.state, run.rents_no_more = RunState.ACTIVE, True
    last = context.of(run.main_attempts[-1])
    run.attempts[last.index] = transition(last.attempt, events.PodEntered(now), run.plan).attempt
    if is_ours := pool.take(context.store, last.lease, run, now):
        drive(context)
    return is_ours


@contextlib.contextmanager
def owning(store: Store, run_id: str, accounts: Accounts) -> Iterator[None]:
    for _ in tries(accounts.timeouts.provider_poll, accounts.clock, accounts.timeouts):
        with locks.held_if_free(ownership.lock_path(run_id)) as mine:
            if mine:
                with trace.recording(store.find(run_id).log_path):
                    yield
                return
    raise UnconfirmedError("another process of podguard is busy with it")
