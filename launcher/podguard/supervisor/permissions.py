"""Decides whether a pod may be deleted or kept, and whether a job may run again."""

from __future__ import annotations

import signal
from enum import Enum, auto

from ..model.attempt import (
    Attempt,
    Exited,
    Interrupted,
    Killed,
    NotStarted,
    Reason,
    Running,
    Stage,
    Unknown,
)
from ..model.outcome import Outcome
from ..model.plan import Plan
from ..model.store import Cancellation
from ..system.safeguards import safeguard

OUTCOME_OF: dict[Reason | None, Outcome] = {
    Reason.REFUSED: Outcome.REFUSED,
    Reason.SETUP_FAILED: Outcome.SETUP_FAILED,
    Reason.TIMEOUT: Outcome.TIMEOUT,
    Reason.IDLE: Outcome.IDLE,
    Reason.BUDGET: Outcome.OVER_BUDGET,
    Reason.QUEUED_TOO_LONG: Outcome.NO_POD,
    Reason.DEFECT: Outcome.ERROR,
}
"""The reasons that end a run, beside a finished job."""
_FINAL = (Reason.FINISHED, *OUTCOME_OF)
_LEAVE_THE_POD_SOUND = (
    Reason.FINISHED,
    Reason.SETUP_FAILED,
    Reason.TIMEOUT,
    Reason.IDLE,
    Reason.CANCELLED,
)


class Reach(Enum):
    """What is known of our chance to read a pod's disk."""

    POSSIBLE = auto()
    """The pod runs, or can be stopped now and started later."""
    GONE = auto()
    """The provider says that there is no such pod."""
    UNSTARTABLE = auto()
    """The pod is stopped, and would not start again."""
    UNSTOPPABLE = auto()
    """The pod bills, and the provider will not stop it."""


@safeguard("results outlast their pod")
def may_delete(
    attempt: Attempt, plan: Plan, cancellation: Cancellation | None, reach: Reach = Reach.POSSIBLE
) -> bool:
    """May this attempt's pod be deleted?"""
    if not attempt.holds_results or (cancellation and cancellation.discard):
        return True
    match reach:
        case Reach.POSSIBLE:
            return False
        case Reach.GONE:
            return True
        case Reach.UNSTOPPABLE:
            return plan.terms.volume is not None
        case Reach.UNSTARTABLE:
            # What a job wrote before the machine failed it is collected, although it runs again.
            is_wanted = cancellation or attempt.reason is Reason.REJECTED
            return may_run_again(attempt, plan) and not is_wanted


def may_keep(attempt: Attempt, plan: Plan, cancellation: Cancellation | None) -> bool:
    """May this attempt's pod, which could be deleted, wait for the next run instead?

    Ctrl-C belongs to editing and running again. Any other cancellation is meant to end the bill.
    """
    is_between_runs = attempt.stage in (Stage.TAKING, Stage.OFFERING)
    if not plan.pools_its_pod or is_between_runs or attempt.holds_results:
        return False
    if attempt.lease.has_lost_its_gpus:
        return False
    if cancellation and (cancellation.discard or cancellation.signal != signal.SIGINT):
        return False
    is_the_jobs_fault = attempt.reason is Reason.REJECTED and attempt.blame in ("image", "config")
    return is_the_jobs_fault or attempt.reason in _LEAVE_THE_POD_SOUND


@safeguard("a finished job is final")
def may_run_again(attempt: Attempt, plan: Plan) -> bool:
    """May this attempt's job be run on another pod?

    An attempt without a reason has not ended: its pod still exists, and may hold a finished job.
    """
    reason = attempt.reason
    if reason in _FINAL or attempt.blame in ("image", "config"):
        return False
    if isinstance(attempt.job, NotStarted):
        return True
    if reason is Reason.REJECTED:
        return attempt.job_exit_code != 0
    if reason is Reason.CANCELLED or not plan.may_start_over:
        return False
    match attempt.job:
        case Interrupted():
            return True
        case Running() | Unknown():  # on a network volume, the next pod would find a finished job
            return reason is not None or plan.terms.volume is not None
        case Exited() | Killed():
            return reason is not None and not has_finished(attempt, plan)


def has_finished(attempt: Attempt, plan: Plan) -> bool:
    """Whether the job counts as finished, whatever becomes of its pod afterwards.

    A job that died of a signal does not count, since the signal may have been the pod's end. Nor
    does one on a network volume: the next pod finds it there, and only collects its results.
    """
    job = attempt.job
    return isinstance(job, Exited) and job.code < 128 and plan.terms.volume is None
