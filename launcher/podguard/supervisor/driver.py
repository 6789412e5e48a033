"""Drives one run to its end: through the phases of each attempt, and from one to the next."""

from __future__ import annotations

from collections.abc import Callable

from ..model import run_files
from ..model.lease import LeaseState
from ..model.outcome import Conclusion, Outcome
from ..model.run import RunState
from ..model.secrets import looks_secret
from ..system import trace
from ..system.database import StoreError
from ..system.trace import passing_over
from . import emergency, ending, events, gpu_advice, limits, phases
from .context import HoldError, RunContext
from .decisions import decide, lacks_only_a_pod
from .phases import rental
from .results import describe

_CRASHES_IN_A_ROW = 3
_IN_USE = (LeaseState.QUEUED, LeaseState.BOOTING, LeaseState.READY, LeaseState.STARTING)

TakeKeptPod = Callable[[RunContext], bool]


def drive(context: RunContext, take_kept_pod: TakeKeptPod = lambda _: False) -> None:
    """Drive a run, whose lock the caller holds, until it has ended or is held.

    After a failure of the store, go on from what it holds. If that lasts, end the pod's bill.
    """
    env = context.plan.task.env
    trace.hide(*context.plan.secrets, *(env[name] for name in env if looks_secret(name)))
    failures = 0
    while True:
        saves_before = context.memory.saves
        try:
            if failures:
                context.run = context.store.find(context.run.id)
            _take_steps(context, take_kept_pod)
            return
        except StoreError as error:
            trace.note_error(error, "retried")
            failures = failures + 1 if context.memory.saves == saves_before else 1
            if failures >= _CRASHES_IN_A_ROW and _end_bill(context):
                raise
            context.clock.sleep(context.timeouts.pause_after(failures))


def _take_steps(context: RunContext, take_kept_pod: TakeKeptPod) -> None:
    crashes = 0
    while context.run.state is RunState.ACTIVE:
        began = context.clock.awake()
        try:
            if context.run.open_attempts:
                phases.advance(context)
            else:
                _between_attempts(context, take_kept_pod)
            crashes = 0
        except HoldError as hold:
            ending.hold(context, hold.conclusion)
        except StoreError:
            raise
        except Exception as error:
            trace.note_crash(error)
            is_at_once = context.clock.awake() - began < context.timeouts.longest_gap
            crashes = crashes + 1 if is_at_once else 1
            if crashes >= _CRASHES_IN_A_ROW:
                _wind_down(context, error)
            context.clock.sleep(context.timeouts.provider_poll)


def _between_attempts(context: RunContext, take_kept_pod: TakeKeptPod) -> None:
    run, cancellation = context.run, context.cancellation
    limits.renew(context)
    conclusion = decide(run, context.clock.now(), cancellation and cancellation.signal)
    if conclusion and not (run.batch and lacks_only_a_pod(run, conclusion)):
        gpu_advice.suggest(context)
        ending.end(context, conclusion)
    elif take_kept_pod(context):
        pass
    elif conclusion:  # unless another job's pod may come free
        rental.wait_or_end(context, conclusion, 0)
    else:
        rental.rent(context)


def _wind_down(context: RunContext, error: Exception) -> None:
    """End or hold a run after a defect of ours, so that no pod is left billing."""
    message = f"podguard failed ({error!r})."
    if isinstance(error, OSError):
        message = f"podguard cannot go on: {describe(error)}."
    attempts = context.run.open_attempts
    if in_use := [attempt for attempt in attempts if attempt.lease.state in _IN_USE]:
        context.run.rents_no_more = True
        for attempt in in_use:
            context.of(attempt).report(events.SupervisorFailed(message))
    elif attempts:
        ending.hold(context, Conclusion.of(Outcome.ERROR, message))
    else:
        ending.end(context, Conclusion.of(Outcome.ERROR, message))


def _end_bill(context: RunContext) -> bool:
    """Stop or delete the pod, unless its job runs on. Return whether its GPU bills no more."""
    run, cancellation = context.run, None
    with passing_over(StoreError):
        if cancellation := context.cancellation:
            run_files.note_cancel(run.id, discard=cancellation.discard)
    fate = emergency.end_bill(run, context.accounts, cancellation)
    return run.current is None or fate.action in ("stopped", "deleted")
