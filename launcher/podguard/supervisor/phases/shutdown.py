"""Stopping a pod with results out of reach, starting it again to fetch them, and deleting it."""

from __future__ import annotations

import math
from typing import NoReturn

from podguard_entrypoint.gate.report import EXIT_DEFECT
from podguard_entrypoint.protocol import messages

from ...exit_codes import EXIT_LIMIT
from ...model.attempt import Interrupted, Reason, Unknown
from ...model.lease import LeaseState
from ...model.outcome import Conclusion, Outcome
from ...pods.channel import UnreachableError
from ...pods.pod import UnconfirmedError
from ...pods.release import not_confirmed_gone, release
from ...providers.errors import NotNowError, ProviderError
from ...providers.provider import PodState
from ...system.safeguards import safeguard
from ...system.trace import passing_over
from .. import deliveries, events, late_pods
from ..context import AttemptContext, HoldError, RunContext
from ..permissions import Reach

_FAULTY_FOR = 24 * 3600
_TRIES_WHEN_OUTBID = 4
_WAYS_OUT = "`podguard sweep` tries again, and `podguard cancel --discard` forgets it."
_EXIT_CODES: dict[Reason | None, int] = {
    Reason.TIMEOUT: EXIT_LIMIT,
    Reason.IDLE: EXIT_LIMIT,
    Reason.BUDGET: EXIT_LIMIT,
    Reason.DEFECT: EXIT_DEFECT,
}


def delete(context: AttemptContext) -> None:
    pod, lease = context.pod, context.lease
    context.doing("Deleting the pod")
    # A machine may be gone for good. If it is not, a pod without a job removes itself.
    may_move_on = context.plan.other_endpoints and not context.attempt.job_started
    may_forget = pod.provider.capabilities.is_a_machine and (context.may_discard or may_move_on)
    patience = context.timeouts.provider_poll if may_forget else None
    if holds_up_another := context.attempt.outlived_by and len(context.run.open_attempts) > 1:
        patience = context.timeouts.retry
    try:
        release(pod, context.channel(), keep_disk=False, seconds=patience)
    except UnconfirmedError as problem:
        if holds_up_another:
            again = context.clock.awake() + context.timeouts.provider_poll
            context.memory.deletes_put_off[context.attempt.number] = again
            text = f"Pod {pod.id} is not confirmed gone; podguard keeps trying."
            context.say_once("delete-pending", text)
            return
        if may_forget:
            pod.move(LeaseState.GONE)
            text = f"The run's folder on {pod.provider.title} is given up, and may remain"
            context.say("forgotten", f"{text}: {problem}.", "warning")
            return
        message = (
            f"Pod {pod.id} {not_confirmed_gone(lease)}: {problem}. "
            f"Run `podguard sweep`, or delete it in {pod.provider.title}'s console."
        )
        if pod.provider.capabilities.is_a_machine:
            message = f"The run's folder could not be removed: {problem}. {_WAYS_OUT}"
        raise HoldError(Conclusion.of(Outcome.POD_NOT_GONE, message)) from None
    is_shunned = context.attempt.found_a_faulty_host and not pod.provider.capabilities.is_free
    if is_shunned and lease.offer.machine:
        until = context.clock.now() + _FAULTY_FOR
        context.store.mark_faulty(lease.endpoint.url, lease.offer.machine, until)
    pod.move(LeaseState.GONE)
    text = f"Pod {pod.id} is deleted, and {pod.provider.title} confirms it."
    if pod.provider.capabilities.is_a_machine:
        text = f"The run's processes and folder are gone. {pod.provider.goes_on_billing}".strip()
    context.say("deleted", text)


def delete_strays(context: RunContext) -> None:
    """While the run's own pod is waited for, go after those that it has gone on without."""
    late_pods.delete_any(context)
    for attempt in context.run.open_attempts:
        if context.clock.awake() >= context.memory.deletes_put_off.get(attempt.number, math.inf):
            delete(context.of(attempt))


def stop(context: AttemptContext) -> None:
    """End the GPU's bill, and keep the disk."""
    if context.may_delete():
        context.report(events.ResultsDiscarded())
        return
    context.doing("Stopping the pod")
    try:
        exists = release(context.pod, context.channel(), keep_disk=True)
    except UnconfirmedError as problem:
        _not_stopped(context, str(problem))
        return
    if exists:
        has_to_rest = context.cancellation or context.is_over_budget()
        context.report(events.PodStopped(may_start_again=not has_to_rest))
    else:
        deliveries.note_pod_gone(context)


def start_again(context: AttemptContext) -> None:
    """Start a stopped pod to fetch what it holds, or decide that it can be given up."""
    lease = context.lease
    if context.may_delete():
        context.report(events.ResultsDiscarded())
    if lease.state is LeaseState.STOPPED and context.attempt.open_since is None:
        deliveries.adopt_receipt(context)
    if lease.state is LeaseState.STOPPED and context.attempt.starts_left:
        is_in_doubt = isinstance(context.attempt.job, Unknown)
        lease.has_lost_its_gpus = context.pod.provider.capabilities.is_a_machine
        context.report(events.StartTried(is_in_doubt and _was_cut_off_with_all_sent(context)))
        text = "The pod is stopped; trying to start it, to fetch what it holds."
        if lease.has_lost_its_gpus:
            text = "The run's processes have ended; fetching what they have left."
        context.say("reviving", text)
    if lease.state is LeaseState.STARTING:
        _start(context)
    elif lease.state is LeaseState.STOPPED:
        _not_started(context)


def _not_stopped(context: AttemptContext, problem: str) -> None:
    pod, capabilities = context.pod, context.pod.provider.capabilities
    if context.may_delete(Reach.UNSTOPPABLE):
        context.report(events.StopRefused())
    elif not capabilities.can_stop and context.attempt.starts_left:
        context.report(events.StartTried())  # it runs on, so its agent is asked again
    elif not capabilities.can_stop and capabilities.is_free:
        _hold_with_results(context, f"Pod {pod.id} holds the results, and is left as it is.")
    else:
        message = f"Pod {pod.id} holds results and could not be stopped"
        if not capabilities.is_free:
            message += ", so it is still billing"
        raise HoldError(Conclusion.of(Outcome.POD_NOT_GONE, f"{message}: {problem}."))


def _not_started(context: AttemptContext) -> None:
    """The job may have finished between our last look and the stop. Only the log can tell."""
    if not context.may_delete(Reach.UNSTARTABLE):
        message = f"Pod {context.pod.id} is stopped and holds the results."
        is_free = context.pod.provider.capabilities.is_free
        _hold_with_results(context, message if is_free else f"{message} Its disk goes on billing.")
    # On a network volume, the next pod finds the marker and only collects.
    is_in_doubt = context.attempt.reason is None and not context.plan.terms.volume
    context.report(events.Unstartable(_logged_exit_code(context) if is_in_doubt else None))


def _hold_with_results(context: AttemptContext, message: str) -> NoReturn:
    attempt = context.attempt
    if attempt.reason is Reason.DEFECT:
        message = f"{attempt.message} {message}"
    raise HoldError(Conclusion.of(Outcome.UNCOLLECTED, message, _EXIT_CODES.get(attempt.reason)))


@safeguard("a stopped pod is started again")
def _start(context: AttemptContext) -> None:
    """Start the pod, and go on with the attempt once its agent answers.

    A full host is waited for long, but not a bid, which may never lead again.
    """
    pod, lease, clock = context.pod, context.lease, context.clock
    channel, cancellation, is_up = context.channel(), context.cancellation, False
    is_outbid = isinstance(context.attempt.job, Interrupted) and lease.offer.bid is not None
    longest = max(context.timeouts.start_again, context.request.wait)
    context.doing("Starting the pod")
    for number in pod.tries(context.timeouts.port if is_outbid else longest):
        with passing_over(UnreachableError):
            if stop_age := channel.status().stop_age:
                lease.note_stop(clock.now() - stop_age)
            lease.start_billing(clock.now())
            context.report(events.AgentAnswered())
            return
        if context.cancellation != cancellation:
            break
        try:
            found = pod.look()
            if found is None and not pod.has_same_key:
                break
            if found is None:
                deliveries.note_pod_gone(context)
                return
            is_up = found.state is PodState.RUNNING
            is_down = found.state is PodState.STOPPED or found.state.is_broken
            if is_down and pod.provider.capabilities.can_stop:
                pod.start()
            lease.start_billing(clock.now())
        except ProviderError as error:
            _tell_of_refusal(context, error, is_first=number == 0)
            if is_outbid and number >= _TRIES_WHEN_OUTBID:
                break
    context.report(events.StartFailed(is_up))


def _tell_of_refusal(context: AttemptContext, error: ProviderError, *, is_first: bool) -> None:
    is_full = isinstance(error, NotNowError)
    context.doing("Waiting for the pod's host" if is_full else "Starting the pod", str(error))
    if is_full and is_first and (advice := context.pod.provider.advice_for_a_full_host):
        context.say("host-full", advice, "warning")


def _was_cut_off_with_all_sent(context: AttemptContext) -> bool:
    """Whether the log shows an unfinished job, whose work had been reaching the bucket.

    That is as good as having watched it, with copies at home.
    """
    log = _log_of_the_job(context) if context.run.bucket_folder else None
    if log is None or messages.logged_exit_code(log) is not None:
        return False
    return log.rfind(messages.BUCKET_FAILS_MARKER) <= log.rfind(messages.BUCKET_WORKS_MARKER)


@safeguard("the log tells of a finish")
def _logged_exit_code(context: AttemptContext) -> int | None:
    if (log := _log_of_the_job(context)) is not None:
        return messages.logged_exit_code(log)
    text = "The pod's log cannot be read, so the job counts as unfinished, as it was last seen."
    context.say("no-log", text, "warning")
    return None


def _log_of_the_job(context: AttemptContext) -> str | None:
    """Return the pod's log, once it shows the job's start. Before, it says nothing of its end."""
    context.doing("Reading the pod's log")
    for _ in context.pod.tries(context.timeouts.log):
        with passing_over(ProviderError):
            log = context.pod.logs()
            if context.attempt.taken_from:  # what stands before tells of another job
                log = log.partition(f"{messages.TAKEN_MARKER} {context.run.id}")[2]
            if messages.FINISHED_MARKER in log or messages.STARTED_MARKER in log:
                return log
    return None
