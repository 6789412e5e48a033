"""The one table from an attempt's outcome to the run's next step."""

from __future__ import annotations

from itertools import takewhile

from podguard_entrypoint import durations
from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.report import EXIT_CODES

from ..providers.errors import OutageError
from ..runs.records import Attempt, Conclusion, Reason, Run
from ..runs.spec import Limits

EXIT_NO_POD, EXIT_LIMIT, EXIT_PROVIDER, EXIT_NOT_GONE = 85, 86, 87, 88
MAX_INTERRUPTIONS = 100
_UNANSWERED_IN_A_ROW = 3

# The outcome and exit code with which a reason ends the run, or None to rent again.
_ENDS: dict[Reason, tuple[str, int] | None] = {
    Reason.NO_CAPACITY: None,
    Reason.UNANSWERED: None,
    Reason.CUT_OFF: None,
    Reason.OVERPRICED: None,
    Reason.OUTBID: None,
    Reason.LOST: None,
    Reason.REJECTED: None,
    Reason.REFUSED: ("refused", EXIT_PROVIDER),
    Reason.SETUP_FAILED: ("setup-failed", EXIT_CODES["config"]),
    Reason.TIMEOUT: ("timeout", EXIT_LIMIT),
    Reason.BUDGET: ("over-budget", EXIT_LIMIT),
    Reason.CANCELLED: None,
    Reason.FINISHED: None,
}


def decide(run: Run, now: float, cancel_signal: int | None = None) -> Conclusion | None:
    """Return how the run ends, or None if another pod is to be rented."""
    last = run.attempts[-1] if run.attempts else None
    if last and last.reason is Reason.FINISHED:
        code = last.job_exit_code or 0
        return Conclusion("failed" if code else "succeeded", code, last.message)
    if cancel_signal:
        return Conclusion(
            "cancelled", 128 + cancel_signal, limit_message(Reason.CANCELLED, run.spec.limits)
        )
    return (last and _after(last, run)) or _at_limit(run, now)


def _after(last: Attempt, run: Run) -> Conclusion | None:
    if ending := _ENDS[last.reason or Reason.LOST]:
        return Conclusion(*ending, last.message)
    if last.blame in ("image", "config"):
        return Conclusion("incompatible", EXIT_CODES[last.blame], last.message)
    if last.reason is Reason.LOST and last.job_started and not run.spec.may_start_over:
        advice = "With --checkpoint-dir or --restartable, the job would have moved to another."
        return Conclusion("lost", EXIT_NO_POD, f"{last.message} {advice}")
    unanswered = takewhile(lambda a: a.reason is Reason.UNANSWERED, reversed(run.attempts))
    if len(list(unanswered)) >= _UNANSWERED_IN_A_ROW:
        return Conclusion("outage", EXIT_PROVIDER, last.message)
    return Conclusion("no-pod", EXIT_NO_POD, last.message) if run.rents_no_more else None


def _at_limit(run: Run, now: float) -> Conclusion | None:
    limits = run.spec.limits
    if limits.budget is not None and run.cost(now) >= spendable(limits.budget):
        return Conclusion("over-budget", EXIT_LIMIT, limit_message(Reason.BUDGET, limits))
    interruptions = sum(attempt.reason is Reason.OUTBID for attempt in run.rented)
    if interruptions >= MAX_INTERRUPTIONS:
        message = f"The job was outbid {interruptions} times; see --on-demand-after."
        return Conclusion("no-pod", EXIT_NO_POD, message)
    if len(run.rented) - interruptions >= limits.max_attempts:
        message = f"All {limits.max_attempts} attempts that --max-attempts allows are used up."
        return Conclusion("no-pod", EXIT_NO_POD, f"{message} The last: {run.rented[-1].message}")
    return None


def for_error(error: PodguardError) -> Conclusion:
    """Return how a run ends that could not even be planned."""
    outcome = "refused" if error.exit_code == EXIT_PROVIDER else "invalid"
    return Conclusion(
        "outage" if isinstance(error, OutageError) else outcome, error.exit_code, f"{error}."
    )


def retry_could_help(conclusion: Conclusion) -> bool:
    """Stock, hosts and outages change by themselves. Keys, images and jobs do not."""
    is_hosts_fault = (
        conclusion.outcome == "incompatible" and conclusion.exit_code == EXIT_CODES["host"]
    )
    return conclusion.outcome in ("no-pod", "outage") or is_hosts_fault


def limit_message(reason: Reason, limits: Limits) -> str:
    if reason is Reason.BUDGET:
        return f"The --budget of ${limits.budget:g} is spent."
    if reason is Reason.TIMEOUT:
        return f"The job was ended after {durations.show(limits.timeout)}, as --timeout says."
    return "The run was cancelled."


def spendable(budget: float) -> float:
    """Return what may go on booting and running. The rest pays for collecting and deleting."""
    return budget - min(budget * 0.05, 0.25)
