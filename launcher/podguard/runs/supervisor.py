"""Owns a run and drives it to its end."""

from __future__ import annotations

import contextlib
import logging

from ..leases.pod import Connections
from ..plumbing import locks
from ..plumbing.clock import Clock, Timeouts
from ..plumbing.database import StoreError
from ..records import run_files
from ..records.attempt import Reason
from ..records.conclusion import Conclusion, Outcome
from ..records.lease import LeaseState
from ..records.run import RunState
from ..records.store import Store
from . import closing, emergency, kept_pods, late_pods, other_gpus, ownership, renting, shares
from .context import Context, HoldError
from .copies import describe
from .next_step import decide, lacks_only_a_pod
from .phases import STEPS
from .siblings import Siblings

_log = logging.getLogger(__name__)
_CRASHES_IN_A_ROW = 3
_IN_USE = (LeaseState.BOOTING, LeaseState.READY, LeaseState.STARTING)


def supervise(
    run_id: str, clock: Clock, timeouts: Timeouts, siblings: Siblings | None = None
) -> None:
    """Drive a run to its end, unless it has an owner. While a pod may be billing, come back."""
    store = Store()
    give_up_at = None
    while _own(store, run_id, clock, timeouts, siblings):
        if not _may_be_billing(store, run_id):
            connections = Connections(clock, timeouts)
            dismissal = siblings.dismissal(run_id) if siblings else None
            if kept_pods.delete_at_the_deadline(store, run_id, connections, dismissal):
                _own(store, run_id, clock, timeouts)  # for any late pod that is still awaited
            return
        give_up_at = give_up_at or clock.awake() + timeouts.offline
        again_at = clock.awake() + 4 * timeouts.provider_poll
        while clock.awake() < again_at and _may_be_billing(store, run_id):
            clock.sleep(timeouts.retry)
        if clock.awake() >= give_up_at or not _may_be_billing(store, run_id):
            return
        ownership.reopen(store, run_id, may_start_pod=False)


def _own(
    store: Store, run_id: str, clock: Clock, timeouts: Timeouts, siblings: Siblings | None = None
) -> bool:
    with locks.held_if_free(ownership.lock_path(run_id)) as mine:
        run = store.get(run_id)
        if not mine or run is None or run.release:
            return False
        context = Context(run, store, Connections(clock, timeouts), siblings or Siblings())
        context.siblings.note(run)
        context.connections.to(run.endpoint)  # without a key, fail before anything is changed
        drive(context)
        closing.announce(context)
        if context.run.state is RunState.ENDED and not context.run.kept:
            late_pods.delete_until_overdue(context)
        return True


def _may_be_billing(store: Store, run_id: str) -> bool:
    run = store.find(run_id)
    outcome = run.conclusion and run.conclusion.outcome
    return run.state is RunState.HELD and outcome is Outcome.POD_NOT_GONE


def drive(context: Context) -> None:
    """Drive the run through failures of the store.

    After a failure of the store, go on from what it holds. If that lasts, end the pod's bill.
    """
    failures = 0
    while True:
        saves_before = context.saves
        try:
            if failures:
                context.run = context.store.find(context.run.id)
            return _take_steps(context)
        except StoreError as error:
            _log.info("store-failed %s", error)
            failures = failures + 1 if context.saves == saves_before else 1
            if failures >= _CRASHES_IN_A_ROW and _end_bill(context):
                raise
            context.clock.sleep(context.timeouts.pause_after(failures))


def _end_bill(context: Context) -> bool:
    """Stop or delete the pod, unless its job runs on. Return whether its GPU bills no more."""
    run, cancellation = context.run, None
    with contextlib.suppress(StoreError):
        if cancellation := context.cancellation:
            run_files.note_cancel(run.id, discard=cancellation.discard)
    outcome = emergency.end_bill(run, context.connections, cancellation)
    _log.info("%s %s", outcome.action, outcome.message)
    return run.current is None or outcome.action in ("stopped", "deleted")


def _take_steps(context: Context) -> None:
    crashes = 0
    while context.run.state is RunState.ACTIVE:
        began = context.clock.awake()
        try:
            _step(context)
            crashes = 0
        except HoldError as hold:
            closing.hold(context, hold.conclusion)
        except StoreError:
            raise
        except Exception as error:
            _log.exception("crashed")
            crashes = (
                crashes + 1 if context.clock.awake() - began < context.timeouts.longest_gap else 1
            )
            if crashes >= _CRASHES_IN_A_ROW:
                _wind_down(context, error)
            context.clock.sleep(context.timeouts.provider_poll)


def _step(context: Context) -> None:
    run, cancellation = context.run, context.cancellation
    if attempt := run.current:
        return STEPS[attempt.phase](context, attempt)
    shares.renew(context)
    conclusion = decide(run, context.clock.now(), cancellation and cancellation.signal)
    if conclusion and not (run.batch and lacks_only_a_pod(run, conclusion)):
        other_gpus.suggest(context)
        closing.end(context, conclusion)
    elif not kept_pods.take(context):
        renting.wait_or_end(context, conclusion, 0) if conclusion else renting.rent(context)
    return None


def _wind_down(context: Context, error: Exception) -> None:
    """End or hold a run after a defect of ours, so that no pod is left billing."""
    run, attempt = context.run, context.run.current
    message = f"podguard failed ({error!r}); the details are in {run.log_path}."
    if isinstance(error, OSError):
        message = f"podguard cannot go on: {describe(error)}."
    if attempt and attempt.lease.state in _IN_USE:
        attempt.lease.starts_left, run.rents_no_more = 0, True
        context.give_up(attempt, Reason.DEFECT, message)
    elif attempt:
        closing.hold(context, Conclusion.of(Outcome.ERROR, message))
    else:
        closing.end(context, Conclusion.of(Outcome.ERROR, message))
