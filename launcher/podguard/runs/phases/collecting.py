"""Copies the results home, and keeps a failed job's pod for a while if asked to."""

from __future__ import annotations

import contextlib

from podguard_entrypoint import durations
from podguard_entrypoint.agent.protocol import Collected
from podguard_entrypoint.files.tree import Progress

from ...agent_client import output
from ...agent_client.channel import AgentError, UnreachableError
from ...agent_client.pod_tree import listing_of
from ...plumbing.units import size
from ...records.attempt import Attempt, Reason, ResultState, Stage
from .. import copies, permissions, result_notes
from ..buckets import deliveries
from ..context import Context
from .unreachable import Contact


def collect(context: Context, attempt: Attempt) -> None:
    run = context.run
    contact = Contact(context, attempt)

    def progress(done: int, total: int) -> None:
        if done:
            contact.note_answer()
        context.doing(f"Downloading results: {size(done)} of {size(total)}")
        if context.may_discard:
            raise UnreachableError("the download was broken off")

    context.doing("Downloading results")
    while attempt.phase is Stage.COLLECTING:
        if context.may_discard:
            return context.release(attempt)
        try:
            _copy(context, attempt, progress)
        except UnreachableError as error:
            contact.note_no_answer(error)
        except copies.FAILURES as error:
            problem = copies.describe(error)
            _leave_in_pod(context, attempt, f"cannot be copied to {run.results_folder}: {problem}")
    return None


def keep(context: Context, attempt: Attempt) -> None:
    """Keep a failed job's pod for `exec`, and afterwards collect what that has written."""
    run, clock = context.run, context.clock
    if attempt.keep_until is None:
        attempt.open_to_exec(until=clock.now() + run.spec.limits.keep_on_failure)
        context.save()
        context.say(
            "keeping",
            f"The pod is kept for {durations.show(run.spec.limits.keep_on_failure)}. Look around "
            f"with `podguard exec -it {run.id} -- bash`; `podguard cancel {run.id}` ends it.",
        )
    context.doing("Kept for debugging")
    channel, contact = context.channel(attempt), Contact(context, attempt)
    at_the_latest = clock.awake() + run.spec.limits.keep_on_failure  # if the clock is set back
    sessions = 0
    while attempt.phase is Stage.KEEPING:
        is_over = clock.now() >= (attempt.keep_until or 0) or clock.awake() >= at_the_latest
        if (is_over and not sessions) or context.cancellation or context.is_over_budget(attempt):
            return context.begin(attempt, Stage.COLLECTING)
        try:
            sessions = channel.status().sessions
            contact.note_answer()
            clock.sleep(min(context.timeouts.retry, 1))
        except UnreachableError as error:
            sessions = 0
            contact.note_no_answer(error)
    return None


def _copy(context: Context, attempt: Attempt, progress: Progress) -> None:
    run, channel = context.run, context.channel(attempt)
    while not (polled := output.poll(channel, run.output_path(attempt))).is_drained:
        progress(0, 0)
    attempt.lease.meter.note_traffic(polled.status)
    if attempt.keep_until is not None and not (
        polled.status.holds_results or polled.status.delivered
    ):
        attempt.close_to_exec()
        return context.release(attempt)
    if run.bucket_folder and (delivered := deliveries.wait_for(context, attempt)):
        deliveries.record(context, attempt, delivered)
        _move_on(context, attempt)
        return deliveries.announce(context, delivered)
    home = copies.Copies(run, attempt, context.timeouts)
    listing, collected = home.finish(progress, any_size=attempt.takes_any_size)
    if attempt.lease.offer.upload_price:
        with contextlib.suppress(UnreachableError):  # the results are home all the same
            attempt.lease.meter.note_traffic(channel.status())
    if not listing.too_large or permissions.may_run_again(attempt, run.spec):
        return _collected(context, attempt, collected)
    attempt.takes_any_size = True
    with contextlib.suppress(AgentError):  # a stop would wipe them, so the next round fetches them
        listing_of(channel, "moved-to-volume", progress)
        text = f"stay in the pod, since the job wrote {copies.too_large(listing)}"
        _leave_in_pod(context, attempt, f"{text}. Next time, --collect or --cache avoids that")
    return None


def _leave_in_pod(context: Context, attempt: Attempt, problem: str) -> None:
    context.say("collect-failed", f"The results {problem}.", level="warning")
    attempt.lease.starts_left = 0
    context.release(attempt)


def _collected(context: Context, attempt: Attempt, collected: Collected) -> None:
    attempt.results = attempt.collected_to = ResultState.HOME
    result_notes.record(context, attempt, collected)
    _move_on(context, attempt)
    result_notes.announce(context, collected, str(context.run.results_folder))
    with contextlib.suppress(UnreachableError):
        context.channel(attempt).call("release")


def _move_on(context: Context, attempt: Attempt) -> None:
    failed = attempt.reason is Reason.FINISHED and attempt.job_exit_code
    if failed and context.run.spec.limits.keep_on_failure and attempt.keep_until is None:
        context.begin(attempt, Stage.KEEPING)
    else:
        context.release(attempt)
