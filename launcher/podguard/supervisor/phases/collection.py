"""Brings the results home or to the bucket, and keeps a failed job's pod for a while if asked."""

from __future__ import annotations

from podguard_entrypoint import durations
from podguard_entrypoint.files.tree import Progress
from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.messages import Collected

from ...model.attempt import ResultState, Stage
from ...pods import output
from ...pods.channel import AgentError, Channel, UnreachableError
from ...pods.pod_tree import listing_of
from ...system.safeguards import safeguard
from ...system.trace import passing_over
from ...system.units import size
from .. import deliveries, events, limits, permissions, results
from ..context import AttemptContext
from .contact import Contact


@safeguard("collect before delete")
def collect(context: AttemptContext) -> None:
    contact = Contact(context)

    def progress(done: int, total: int) -> None:
        if done:
            contact.note_answer()
        context.doing("Downloading results", f"{size(done)} of {size(total)}")
        if context.may_discard:
            raise UnreachableError("the download was broken off")

    context.doing("Downloading results")
    while context.attempt.phase is Stage.COLLECTING:
        if context.may_discard:
            context.report(events.ResultsDiscarded())
            return
        try:
            _collect(context, progress)
        except UnreachableError as error:
            contact.note_no_answer(error)
        except results.FAILURES as error:
            folder, problem = context.run.results_folder, results.describe(error)
            _leave_in_pod(context, f"cannot be copied to {folder}: {problem}")


def keep_for_exec(context: AttemptContext) -> None:
    """Keep a failed job's pod, and afterwards collect what `exec` has written."""
    run, clock, seconds = context.run, context.clock, context.request.keep_on_failure
    if context.attempt.open_since is None:
        context.report(events.OpenedToExec(since=clock.now()))
        context.say(
            "keeping",
            f"The pod is kept for {durations.show(seconds)}. Look around with "
            f"`podguard ssh {run.id}`; `podguard cancel {run.id}` ends it.",
        )
    context.doing("Kept for debugging")
    channel, contact, sessions = context.channel(), Contact(context), 0
    entered, pod_limits = clock.awake(), limits.LimitsInThePod(context)
    while context.attempt.phase is Stage.OPEN_TO_EXEC:
        context.adopt_limits()
        seconds = context.request.keep_on_failure
        is_over = clock.now() >= (context.attempt.open_since or 0) + seconds
        is_over |= clock.awake() >= entered + seconds  # if the clock is set back
        if (is_over and not sessions) or context.cancellation or context.is_over_budget():
            context.report(events.ClosedToExec())
            return
        try:
            sessions = channel.status().sessions
            pod_limits.renew()
            contact.note_answer()
            clock.sleep(min(context.timeouts.retry, 1))
        except UnreachableError as error:
            sessions = 0
            contact.note_no_answer(error)


def _collect(context: AttemptContext, progress: Progress) -> None:
    channel = context.channel()
    while not (polled := output.poll(channel, context.output_path)).is_drained:
        progress(0, 0)
    status = polled.status
    context.lease.note_traffic(status)
    if context.attempt.open_since is not None and not (status.holds_results or status.delivered):
        context.report(events.NothingWritten())
    elif context.run.bucket_folder and (delivered := deliveries.wait_for(context)):
        _collected(context, delivered, ResultState.BUCKET)
    else:
        _copy_home(context, channel, progress)


def _copy_home(context: AttemptContext, channel: Channel, progress: Progress) -> None:
    attempt = context.attempt
    copies = results.Copies(context.run, attempt, context.timeouts)
    listing, collected = copies.finish(progress, any_size=attempt.takes_any_size)
    if attempt.lease.offer.upload_price:
        with passing_over(UnreachableError):  # the results are home all the same
            attempt.lease.note_traffic(channel.status())
    if not listing.too_large or permissions.may_run_again(attempt, context.plan):
        _collected(context, collected, ResultState.HOME)
        with passing_over(UnreachableError):
            channel.call(calls.MarkCollected())
        return
    context.report(events.ResultsAboveLimit(), save=False)
    with passing_over(AgentError):  # a stop would wipe them, so the next round fetches them
        listing_of(channel, "moved-to-volume", progress)
        text = f"stay in the pod, since the job wrote {results.too_large(listing)}"
        _leave_in_pod(context, f"{text}. Next time, --collect or --cache avoids that")


def _collected(context: AttemptContext, collected: Collected, place: ResultState) -> None:
    run = context.run
    results.record(context, collected)
    context.report(events.ResultsCollected(place))
    folder = run.results_folder if place is ResultState.HOME else run.bucket_folder
    results.announce(context, collected, str(folder))


def _leave_in_pod(context: AttemptContext, problem: str) -> None:
    context.say("collect-failed", f"The results {problem}.", "warning")
    context.report(events.ResultsLeft())
