"""Decides, between attempts, whether a run ends and how."""

from __future__ import annotations

from dataclasses import replace

from podguard_entrypoint import durations
from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.gate.report import EXIT_CODES

from ..exit_codes import EXIT_PROVIDER
from ..model.attempt import Attempt, Reason
from ..model.outcome import Conclusion, Outcome
from ..model.plan import Plan
from ..model.run import Run
from ..planning import constraints
from ..providers.errors import OutageError
from .permissions import OUTCOME_OF, may_run_again

MAX_INTERRUPTIONS = 100


def decide(run: Run, now: float, cancel_signal: int | None = None) -> Conclusion | None:
    """Return how the run ends, or None if another pod is to be rented."""
    last = run.last_attempt
    if cancel_signal and not (last and last.reason is Reason.FINISHED):
        message = limit_message(Reason.CANCELLED, run.plan)
        return Conclusion.of(Outcome.CANCELLED, message, 128 + cancel_signal)
    if last and not constraints.providers_left(run):
        return _without_provider(last, run)
    is_another_providers_turn = last and constraints.dropped_by(run, last.lease.endpoint)
    if last and not (is_another_providers_turn or may_run_again(last, run.plan)):
        return _conclusion_of(last)
    if last and run.rents_no_more:
        return Conclusion.of(Outcome.NO_POD, last.message)
    return _at_limit(run, now)


def _conclusion_of(last: Attempt) -> Conclusion:
    if last.reason is Reason.FINISHED:
        outcome = Outcome.FAILED if last.job_exit_code else Outcome.SUCCEEDED
        return Conclusion.of(outcome, last.message, last.job_exit_code)
    if last.reason in OUTCOME_OF:
        return Conclusion.of(OUTCOME_OF[last.reason], last.message)
    if last.blame:
        return Conclusion.blaming(last.blame, last.message)
    lost = Conclusion.of(Outcome.LOST, last.message)
    advice = "With --checkpoint-dir or --restartable, the job would have moved to another."
    if last.lease.time_limit:
        advice = "With --checkpoint-dir it goes on in another; --sbatch=--time= asks for longer."
    return lost.adding(advice) if last.reason is Reason.LOST else lost


def _without_provider(last: Attempt, run: Run) -> Conclusion:
    """Return how a run ends that every provider has refused or left unanswered."""
    ends = [end for each in run.plan.endpoints if (end := constraints.dropped_by(run, each))]
    message = " ".join(end.message for end in ends)
    if any(end.reason is Reason.UNANSWERED for end in ends):
        return Conclusion.of(Outcome.OUTAGE, message)
    return replace(_conclusion_of(last), message=message)


def _at_limit(run: Run, now: float) -> Conclusion | None:
    request = run.request
    if run.spendable is not None and run.cost(now) >= run.spendable:
        return Conclusion.of(Outcome.OVER_BUDGET, limit_message(Reason.BUDGET, run.plan))
    interruptions = run.interruptions
    if interruptions >= MAX_INTERRUPTIONS:
        message = f"The job was outbid {interruptions} times; see --on-demand-after."
        if not run.plan.terms.spot:
            message = f"The job was interrupted {interruptions} times; --resume goes on with it."
        return Conclusion.of(Outcome.NO_POD, message)
    if run.attempts_used >= request.max_attempts:
        message = f"No attempt is left under --max-attempts {request.max_attempts}."
        return Conclusion.of(
            Outcome.NO_POD, f"{message} The last: {(run.last_rented or run.rented[-1]).message}"
        )
    return None


def lacks_only_a_pod(run: Run, conclusion: Conclusion) -> bool:
    """Whether a run ends so because no pod was to be had, and its job could still use one."""
    was_turned_away = run.started is None or not run.main_attempts[-1].lease.pod_id
    is_of_the_market = conclusion.outcome in (Outcome.NO_POD, Outcome.REFUSED, Outcome.OUTAGE)
    return is_of_the_market and was_turned_away and not run.rents_no_more


def for_error(error: Exception) -> Conclusion:
    """Return how a run ends that could not even be planned."""
    if not isinstance(error, PodguardError):
        return Conclusion.of(Outcome.ERROR, f"podguard failed ({error!r}).")
    outcome = Outcome.REFUSED if error.exit_code == EXIT_PROVIDER else Outcome.INVALID
    outcome = Outcome.OUTAGE if isinstance(error, OutageError) else outcome
    return Conclusion.of(outcome, f"{error}.", error.exit_code)


def retry_could_help(conclusion: Conclusion) -> bool:
    """Stock, hosts and outages change by themselves. Keys, images and jobs do not."""
    if conclusion.outcome is Outcome.INCOMPATIBLE:
        return conclusion.exit_code == EXIT_CODES["host"]
    return conclusion.outcome in (Outcome.NO_POD, Outcome.OUTAGE)


def finish_message(exit_code: int | None) -> str:
    return f"The job exited with code {exit_code}." if exit_code else "The job succeeded."


def limit_message(reason: Reason, plan: Plan) -> str:
    request = plan.request
    if reason is Reason.BUDGET:
        whose = "The job's share of the" if plan.job else "The"
        return f"{whose} --budget of ${request.budget:g} is spent."
    if reason is Reason.TIMEOUT:
        what = "dev pod" if request.is_dev else "job"
        return f"The {what} was ended after {durations.show(plan.timeout)}, as --timeout says."
    if reason is Reason.IDLE:
        idle = durations.show(request.idle_timeout or 0)
        if request.is_dev:
            return f"The dev pod has ended, after {idle} without a session or work."
        return f"The job was ended after doing nothing for {idle}, as --idle-timeout says."
    return "The run was cancelled."
