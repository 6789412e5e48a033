"""Ends or holds a run, clears up after it, and tells whoever asked to be told."""

from __future__ import annotations

from ..job import checkout
from ..job.snapshot import Snapshot
from ..model.attempt import Reason, ResultState
from ..model.batch import Batch
from ..model.lease import LeaseState
from ..model.outcome import Conclusion, Outcome
from ..model.run import AGENT_FILE, LIBRARY_FILE, Run, RunState
from ..system import trace
from ..system.trace import passing_over
from ..system.units import size
from . import buckets as in_the_bucket
from . import checkpoints, record
from .context import RunContext
from .reports import post_report, write_report
from .results import FAILURES, describe

_MUCH_OUTPUT = 50_000_000


def end(context: RunContext, conclusion: Conclusion) -> None:
    run = context.run
    last = run.last_rented
    finished = last is not None and last.reason is Reason.FINISHED
    results = last.results if last else ResultState.NONE
    is_collected = last is not None and last.is_collected
    if finished and not is_collected:
        message = f"{conclusion.message} But its pod was gone before all results were copied."
        conclusion = Conclusion.of(Outcome.LOST, message, conclusion.exit_code)
    if results is ResultState.DURABLE:
        folder = (last and last.pod_folder) or run.id
        place = f".podguard/{folder}/job on volume {run.plan.terms.volume}"
        conclusion = conclusion.adding(f"The job's files are in {place}.")
    for attempt in run.attempts:
        if attempt.lease.is_unconfirmed:
            context.warn_at_the_end(attempt.message)
    _leave_the_checkpoint(
        context, is_wanted=not (last and is_collected and checkpoints.is_trusted(last))
    )
    if run.checkpoint:
        conclusion = conclusion.adding(_how_to_resume(run))
    _close(context, conclusion)


def hold(context: RunContext, conclusion: Conclusion) -> None:
    run, attempt = context.run, context.run.current
    if attempt and attempt.phase not in (LeaseState.CREATING, LeaseState.DELETING):
        advice = (
            f"`podguard attach {run.id}` takes the run up again; "
            f"`podguard cancel --discard {run.id}` deletes the pod with all on it."
        )
        conclusion = conclusion.adding(advice)
    else:
        run.rents_no_more = True  # whoever confirms the delete later does not expect a new pod
    _conclude(context, conclusion, RunState.HELD)


def announce(context: RunContext) -> None:
    """Post the report, once for each outcome that the run comes to."""
    run = context.run
    told = run.announced and run.announced.outcome
    if run.conclusion is None or run.conclusion.outcome is told:
        return
    if not post_report(run, context.clock.now()):
        context.say("notify-failed", "The --notify URL did not accept the report.", "warning")
    run.announced = run.conclusion
    if run.state is RunState.ENDED:
        run.plan = run.plan.without_notify()
    context.save()


def clear_up(work: Run | Batch) -> None:
    """Remove the files of an ended run or batch that only a pod needs."""
    Snapshot(work.folder).remove()
    for pattern in (AGENT_FILE, LIBRARY_FILE, checkout.PATCH, "have*"):
        for path in work.folder.glob(pattern):
            with passing_over(OSError):
                path.unlink()


def _leave_the_checkpoint(context: RunContext, *, is_wanted: bool) -> None:
    """Tidy the results at home, and say where an unfinished job's last whole checkpoint is."""
    run = context.run
    url = in_the_bucket.newest_checkpoint(context) if is_wanted else None
    has_come_home = any(each.bucket_was_failing for each in run.attempts) or not run.bucket_folder
    try:
        place = checkpoints.settle(run) if has_come_home or (is_wanted and not url) else None
    except FAILURES as error:
        text = f"The last copy stays in {run.results_folder}/.podguard: {describe(error)}."
        context.say("checkpoint", text, "warning")
        return
    if place is None:
        checkpoints.remove_all(run)
    if is_wanted and (found := url or place):
        run.checkpoint = str(found)
        context.say("checkpoint", f"The last whole checkpoint is in {found}.")


def _how_to_resume(run: Run) -> str:
    names = [each.partition("=")[0] for each in run.request.env if "=" in each]
    again = f", given {', '.join(names)} again with --env" if names else ""
    return f"`podguard run --resume {run.id}` goes on from its checkpoint{again}."


def _close(context: RunContext, conclusion: Conclusion) -> None:
    run = context.run
    run.ended = run.ended or context.clock.now()
    if (printed := sum(path.stat().st_size for path in run.folder.glob("output-*"))) > _MUCH_OUTPUT:
        context.warn_at_the_end(
            f"The job's output takes {size(printed)} here, for `podguard logs`. Delete "
            f"{run.folder} to get that back."
        )
    _conclude(context, conclusion, RunState.ENDED)
    if not run.kept:
        clear_up(run)


def _conclude(context: RunContext, conclusion: Conclusion, state: RunState) -> None:
    run = context.run
    run.conclusion, run.state = conclusion, state
    is_ours = run.last_attempt and run.last_attempt.reason is Reason.DEFECT
    if is_ours or conclusion.outcome is Outcome.ERROR:
        run.conclusion = conclusion.adding(f"The details are in {run.log_path}.")
    trace.note(
        state, outcome=conclusion.outcome, exit_code=conclusion.exit_code, text=conclusion.message
    )
    if state is RunState.ENDED:
        in_the_bucket.finish(context)
        run.plan = run.plan.without_secrets()
    is_at_home = run.results != run.bucket_folder if run.bucket_folder else True
    try:
        if state is RunState.ENDED and run.started and is_at_home:
            record.write_at_home(run, context.clock.now())
    except OSError as error:
        text = f"The report and the output cannot be put among the results: {describe(error)}."
        context.say("report-failed", text, "warning")
    try:
        write_report(run, context.clock.now())
    except OSError as error:
        context.say("report-failed", f"Cannot write the report: {error}.", "warning")
    context.save()
