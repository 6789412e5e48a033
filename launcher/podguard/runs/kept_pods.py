"""A pod that its run has kept: handing it to the next run, or deleting it in the end.

Its lease stays with the run that pays for the wait. Whoever changes it holds that run's lock.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from ..agent_client.channel import AgentError, Channel, UnreachableError
from ..leases import releasing
from ..leases.pod import Connections, NoStore, UnconfirmedError
from ..plumbing import locks
from ..plumbing.clock import tries
from ..providers.base import PodState
from ..providers.errors import ProviderError
from ..records.attempt import Attempt, Stage
from ..records.lease import LeaseState
from ..records.run import Run, RunState
from ..records.store import Store
from . import closing, late_pods, ownership
from .context import Context


def take(context: Context) -> bool:
    """Begin an attempt on the pod that the run's plan or batch names, if that is to be had."""
    run = context.run
    keeper_id = context.siblings.promised_to(run) or (None if run.attempts else run.spec.takes_from)
    if not keeper_id:
        return False
    try:
        with _owning(context.store, keeper_id, context.connections) as keeper:
            if _obstacle(keeper, context.clock.now()) is None:
                keeper = _collect_late_writes(Context(keeper, context.store, context.connections))
            why_not = _obstacle(keeper, context.clock.now())
            if why_not is None:
                _hand_over(context, keeper)
                return True
    except UnconfirmedError as problem:
        why_not = str(problem)
    text = f"The pod that run {keeper_id} kept is not taken, since {why_not}."
    context.say_once("not-taken", text)
    return False


def enter(store: Store, run_id: str, connections: Connections) -> Run:
    """Note that a kept pod is about to be written to. Raises UnconfirmedError."""
    with _owning(store, run_id, connections) as run:
        if run.kept:
            run.kept.lease.was_entered = True
            store.save(run)
        return run


def is_in_use(run: Run, connections: Connections) -> bool:
    """Whether an open command of `exec` holds a kept pod, as it may within the budget."""
    if not (run.kept and run.kept.lease.was_entered):
        return False
    lease, now = run.kept.lease, connections.clock.now()
    overtime = max(now - (lease.meter.ends_by or now), 0) * lease.meter.price / 3600
    if run.spendable is not None and run.cost(now) + overtime >= run.spendable:
        return False
    for _ in tries(connections.timeouts.provider_poll, connections.clock, connections.timeouts):
        with contextlib.suppress(UnreachableError, AgentError):
            return Channel(lease, run.agent_path).status().sessions > 0
    return False


def delete(store: Store, run_id: str, connections: Connections, *, discard: bool = False) -> None:
    """Delete a run's kept pod, once what was written there is home. Raises UnconfirmedError."""
    with _owning(store, run_id, connections) as run:
        if run.kept is None:
            return
        lease, now = run.kept.lease, connections.clock.now()
        pod = connections.pod(lease, NoStore(discard))
        with contextlib.suppress(ProviderError):
            if (found := pod.look(urgent=True)) and found.state is not PodState.STOPPED:
                lease.meter.ends_by = None
        lease.kept_until = min(lease.kept_until or now, now)  # so that no run takes it any more
        store.save(run)
        if not discard and not _collect_late_writes(Context(run, store, connections)).kept:
            return
        releasing.delete(pod, Channel(lease, run.agent_path))
        lease.move(LeaseState.GONE)
        run.release = None
        store.save(run)
        closing.clear_up(run)


def delete_at_the_deadline(
    store: Store, run_id: str, connections: Connections, dismissal: threading.Event | None = None
) -> bool:
    """Stay for as long as the run has a kept pod, without the lock that the next run needs.

    `dismissal` ends the wait early. Return whether a late pod of the run is still awaited.
    """
    clock, timeouts = connections.clock, connections.timeouts
    context = Context(store.find(run_id), store, connections)
    if context.run.kept is None:
        return False
    at_the_latest = clock.awake() + context.run.spec.limits.keep  # if the clock is set back
    while kept := context.run.kept:
        is_over = clock.now() >= (kept.lease.kept_until or 0) or clock.awake() >= at_the_latest
        is_over = is_over or bool(dismissal and dismissal.is_set())
        if is_over and not is_in_use(context.run, connections):
            break
        dismissal.wait(timeouts.retry) if dismissal and not is_over else clock.sleep(timeouts.retry)
        context.run = store.find(run_id)
        if late_pods.is_due(context):
            with contextlib.suppress(UnconfirmedError), _owning(store, run_id, connections) as run:
                context.run = run
                late_pods.delete_any(context)
    for _ in tries(timeouts.offline, clock, timeouts) if context.run.kept else ():
        with contextlib.suppress(UnconfirmedError):
            delete(store, run_id, connections)
            break
    return late_pods.are_awaited(context)


@contextlib.contextmanager
def _owning(store: Store, run_id: str, connections: Connections) -> Iterator[Run]:
    for _ in tries(connections.timeouts.provider_poll, connections.clock, connections.timeouts):
        with locks.held_if_free(ownership.lock_path(run_id)) as mine:
            if mine:
                yield store.find(run_id)
                return
    raise UnconfirmedError("another process of podguard is busy with it")


def _collect_late_writes(context: Context) -> Run:
    """Take the run up again if its pod was entered, so that it is collected as after a job.

    The pod is then kept again if it has time left, and else deleted, or stopped with its results.
    """
    from .supervisor import drive  # which takes kept pods in turn

    run, attempt = context.run, context.run.attempts[-1]
    lease, now = attempt.lease, context.clock.now()
    if not lease.was_entered:
        return run
    with contextlib.suppress(ProviderError):
        found = context.pod(attempt).look(urgent=True)
        if found is None and context.pod(attempt).has_same_key:
            return run
        if found and found.state is PodState.STOPPED:
            lease.meter.stop(now)
    lease.meter.ends_by, lease.starts_left = None, 1
    run.state, run.rents_no_more = RunState.ACTIVE, True
    attempt.open_to_exec(until=now)
    context.begin(attempt, Stage.COLLECTING)
    drive(context)
    return context.run


def _obstacle(keeper: Run, now: float) -> str | None:
    lease = keeper.attempts[-1].lease
    if lease.state is LeaseState.PASSED_ON:
        return "another run has just taken it"
    is_on_offer = keeper.kept and keeper.state is RunState.ENDED and now < (lease.kept_until or 0)
    return None if is_on_offer else "its time is up"


def _hand_over(context: Context, keeper: Run) -> None:
    run, last = context.run, keeper.attempts[-1]
    lease = last.lease.pass_on(run.id, context.clock.now())
    folder = last.pod_folder or keeper.id
    attempt = Attempt(len(run.attempts) + 1, lease, Stage.TAKING, pod_folder=folder)
    attempt.swapped_torch, run.waiting_since = last.swapped_torch, None
    run.attempts.append(attempt)
    context.store.save(run, keeper)
    closing.clear_up(keeper)
