"""Stops a pod that holds results out of reach, and starts it again to fetch them."""

from __future__ import annotations

import contextlib

from ...exit_codes import EXIT_LIMIT
from ...link.channel import Channel, UnreachableError
from ...providers.base import PodState
from ...providers.errors import NotNowError, ProviderError
from ...records.conclusion import Conclusion, Outcome
from ...records.run import Attempt, Phase, Reason
from ..context import Context, HoldError

_TRIES_WHEN_OUTBID = 4


def stop(context: Context, attempt: Attempt) -> None:
    provider, pod = context.provider, str(attempt.pod)
    if not attempt.holds_results:
        return context.move(attempt, Phase.DELETING)
    context.doing("Stopping the pod")
    problem = "it is still running"
    for _ in context.tries(context.patience.delete):
        try:
            found = provider.get(pod, urgent=True)
            if found is None and context.absence_is_certain(attempt):
                return context.give_up(attempt, Reason.LOST, "The pod is gone.")
            if found and found.state is PodState.FAILED:  # a host that comes back would bill again
                with contextlib.suppress(NotNowError):
                    provider.stop(pod)
            if found and found.state in (PodState.STOPPED, PodState.FAILED):
                attempt.stop_meter(context.clock.now())
                attempt.may_revive &= not (context.cancellation or context.is_over_budget(attempt))
                return context.move(attempt, Phase.STOPPED)
            provider.stop(pod)
        except ProviderError as error:
            problem = str(error)
    if context.run.spec.terms.volume:  # the results outlive the pod
        return context.give_up(attempt, Reason.LOST, "The results are on the network volume.")
    message = (
        f"Pod {pod} holds results and could not be stopped, so it is still billing: {problem}."
    )
    raise HoldError(Conclusion.of(Outcome.POD_NOT_GONE, message))


def revive(context: Context, attempt: Attempt) -> None:
    cancellation = context.cancellation
    if not attempt.holds_results or (cancellation and cancellation.discard):
        return context.give_up(attempt, Reason.CANCELLED, "The pod's disk was given up.")
    if attempt.phase is Phase.STOPPED and attempt.may_revive:
        attempt.may_revive = False
        context.move(attempt, Phase.REVIVING)
        context.say("reviving", "The pod is stopped; trying to start it, to fetch what it holds.")
    if attempt.phase is Phase.REVIVING:
        _start(context, attempt)
    if attempt.phase is not Phase.STOPPED:
        return None
    if _may_be_written_off(context, attempt):
        if attempt.offer.bid:
            return context.give_up(attempt, Reason.OUTBID, "The pod was outbid.")
        return context.give_up(attempt, Reason.LOST, "The pod cannot be reached or started again.")
    at_limit = attempt.reason in (Reason.TIMEOUT, Reason.BUDGET)
    message = f"Pod {attempt.pod} is stopped and holds the results. Its disk goes on billing."
    raise HoldError(Conclusion.of(Outcome.UNCOLLECTED, message, EXIT_LIMIT if at_limit else None))


def _may_be_written_off(context: Context, attempt: Attempt) -> bool:
    """Only if the job will run again anyway, and the pod's disk cannot hold a finished one."""
    spec = context.run.spec
    is_unknown = attempt.reason is None and attempt.job_exit_code is None
    was_cut_short = attempt.reason in (Reason.LOST, Reason.OUTBID) or (
        is_unknown and attempt.seen_unfinished
    )
    loses_nothing = was_cut_short or (is_unknown and spec.terms.volume is not None)
    return spec.may_start_over and loses_nothing and not context.cancellation


def _start(context: Context, attempt: Attempt) -> None:
    provider, pod, limits = context.provider, str(attempt.pod), context.run.spec.limits
    channel, cancellation = Channel(context.run, attempt), context.cancellation
    context.doing("Starting the pod")
    began = context.clock.awake()
    for number in context.tries(max(context.patience.revive, limits.wait)):
        is_outbid = attempt.seen_unfinished and attempt.offer.bid is not None
        if is_outbid and context.clock.awake() - began >= context.patience.port:
            break
        with contextlib.suppress(UnreachableError):
            if stop_age := channel.call("status")[0]["stop_age"]:
                attempt.correct_meter(context.clock.now() - stop_age)
            attempt.billing_since = attempt.billing_since or context.clock.now()
            attempt.seen_unfinished = False
            return context.move(attempt, Phase.WORKING)
        if context.cancellation != cancellation:
            break
        try:
            found = provider.get(pod)
            if found is None and not context.has_same_key(attempt):
                break
            if found is None:
                return context.give_up(attempt, Reason.LOST, "The pod is gone.")
            context.note(attempt, found)
            if found.state is PodState.RUNNING:  # so it was not outbid, and is worth waiting for
                attempt.seen_unfinished = False
            if found.state in (PodState.STOPPED, PodState.FAILED):
                provider.start(pod)
            attempt.billing_since = attempt.billing_since or context.clock.now()
        except ProviderError as error:
            context.doing(f"Waiting for the pod's host: {error}")
            if is_outbid and number >= _TRIES_WHEN_OUTBID:
                break
    return context.move(attempt, Phase.STOPPING)
