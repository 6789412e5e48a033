"""Ends or holds a run, clears up after it, and tells whoever asked to be told."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..plumbing.units import size
from ..project.snapshot import Snapshot
from ..records.attempt import Reason, ResultState
from ..records.conclusion import Conclusion, Outcome
from ..records.lease import LeaseState
from ..records.run import Run, RunState
from ..records.spec import BucketKeys
from . import checkpoints
from .buckets import closing as in_the_bucket
from .context import Context
from .copies import FAILURES, describe
from .report import post_report, write_report

_MUCH_OUTPUT = 50_000_000


def end(context: Context, conclusion: Conclusion) -> None:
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
        place = f".podguard/{folder}/job on volume {run.spec.terms.volume}"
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


def hold(context: Context, conclusion: Conclusion) -> None:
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


def announce(context: Context) -> None:
    """Post the report, once for each outcome that the run comes to."""
    run = context.run
    told = run.announced and run.announced.outcome
    if run.conclusion is None or run.conclusion.outcome is told:
        return
    if not post_report(run, context.clock.now()):
        context.say("notify-failed", "The --notify URL did not accept the report.", level="warning")
    run.announced = run.conclusion
    if run.state is RunState.ENDED:
        run.spec = run.spec.without_notify()
    context.save()


def clear_up(run: Run) -> None:
    """Remove the files of an ended run that only a pod needs."""
    Snapshot(run.folder).remove()
    for pattern in (run.agent_path.name, run.library_path.name, "have*"):
        for path in run.folder.glob(pattern):
            with contextlib.suppress(OSError):
                path.unlink()


def _leave_the_checkpoint(context: Context, *, is_wanted: bool) -> None:
    """Tidy the results at home, and say where an unfinished job's last whole checkpoint is."""
    run = context.run
    url = in_the_bucket.newest_checkpoint(context) if is_wanted else None
    has_come_home = any(each.bucket_was_failing for each in run.attempts) or not run.bucket_folder
    try:
        place = checkpoints.settle(run) if has_come_home or (is_wanted and not url) else None
    except FAILURES as error:
        text = f"The last copy stays in {run.results_folder}/.podguard: {describe(error)}."
        return context.say("checkpoint", text, level="warning")
    if place is None:
        checkpoints.remove_all(run)
    if is_wanted and (found := url or place):
        run.checkpoint = str(found)
        context.say("checkpoint", f"The last whole checkpoint is in {found}.")
    return None


def _how_to_resume(run: Run) -> str:
    names = run.spec.invocation.variables
    again = f", given {', '.join(names)} again with --env" if names else ""
    return f"`podguard run --resume {run.id}` goes on from its checkpoint{again}."


def _close(context: Context, conclusion: Conclusion) -> None:
    run = context.run
    run.spec = replace(run.spec, task=run.spec.task.without_secrets())
    run.ended = run.ended or context.clock.now()
    if (printed := sum(path.stat().st_size for path in run.folder.glob("output-*"))) > _MUCH_OUTPUT:
        context.warn_at_the_end(
            f"The job's output takes {size(printed)} here, for `podguard logs`. Delete "
            f"{run.folder} to get that back."
        )
    _conclude(context, conclusion, RunState.ENDED)
    if not run.kept:
        clear_up(run)


def _conclude(context: Context, conclusion: Conclusion, state: RunState) -> None:
    run = context.run
    run.conclusion, run.state = conclusion, state
    if state is RunState.ENDED and run.spec.buckets:
        in_the_bucket.finish(context)
        run.spec = replace(run.spec, buckets=replace(run.spec.buckets, keys=BucketKeys()))
    try:
        write_report(run, context.clock.now())
    except OSError as error:
        context.say("report-failed", f"Cannot write the report: {error}.", level="warning")
    context.save()
