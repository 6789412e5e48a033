"""Deletes a pod, or stops one that holds results and starts it again to fetch them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...planning.decision import EXIT_LIMIT, EXIT_NO_POD, EXIT_NOT_GONE
from ...providers.base import PodState
from ...providers.errors import NotNowError, ProviderError, RefusedError
from ..channel import Channel, UnreachableError
from ..context import OTHER_KEY, Context, HoldError
from ..records import Attempt, Conclusion, Phase, Reason

_FAULTY_FOR = 24 * 3600
_TRIES_WITH_A_BAD_KEY = 4
_TRIES_WHEN_OUTBID = 4


def delete(context: Context, attempt: Attempt) -> None:
    """A pod is gone only when the provider says so."""
    provider, pod = context.provider, str(attempt.pod)
    context.doing("Deleting the pod")
    problem = "it is still listed"
    for number in _tries(context, context.patience.delete):
        try:
            if provider.delete(pod):
                attempt.seen, attempt.key_id = True, provider.key_id
            if provider.get(pod, urgent=True) is None and context.absence_is_certain(attempt):
                return _gone(context, attempt)
            if not context.has_same_key(attempt):
                problem = OTHER_KEY
                break
        except ProviderError as error:
            problem = str(error)
            context.doing(f"Deleting the pod: {error}")
            with contextlib.suppress(UnreachableError):  # its own key may still work
                Channel(context.run, attempt).call("dismiss")
                attempt.key_id = None  # whichever key replaces this one will find the pod gone
            if isinstance(error, RefusedError) and number >= _TRIES_WITH_A_BAD_KEY:
                break
    message = (
        f"Pod {pod} could not be confirmed gone and may still be billing: {problem}. "
        f"Run `podguard sweep`, or delete it in {provider.title}'s console."
    )
    raise HoldError(Conclusion("pod-not-gone", EXIT_NOT_GONE, message))


def stop(context: Context, attempt: Attempt) -> None:
    provider, pod = context.provider, str(attempt.pod)
    if not attempt.holds_results:
        return context.move(attempt, Phase.DELETING)
    context.doing("Stopping the pod")
    problem = "it is still running"
    for _ in _tries(context, context.patience.delete):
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
    raise HoldError(Conclusion("pod-not-gone", EXIT_NOT_GONE, message))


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
    raise HoldError(Conclusion("uncollected", EXIT_LIMIT if at_limit else EXIT_NO_POD, message))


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
    is_outbid = attempt.seen_unfinished and attempt.offer.bid is not None
    patience = context.patience.port if is_outbid else context.patience.revive
    for number in _tries(context, max(patience, limits.wait)):
        with contextlib.suppress(UnreachableError):
            channel.call("status")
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
            if found.state in (PodState.STOPPED, PodState.FAILED):
                provider.start(pod)
            attempt.billing_since = attempt.billing_since or context.clock.now()
        except ProviderError as error:
            context.doing(f"Waiting for the pod's host: {error}")
            if is_outbid and number >= _TRIES_WHEN_OUTBID:
                break
    return context.move(attempt, Phase.STOPPING)


def _gone(context: Context, attempt: Attempt) -> None:
    now, run = context.clock.now(), context.run
    attempt.stop_meter(now)
    attempt.secret = ""
    if attempt.blame == "host" and attempt.offer.machine and attempt.price:
        context.store.mark_faulty(run.spec.endpoint.url, attempt.offer.machine, now + _FAULTY_FOR)
    context.move(attempt, Phase.DONE)
    context.say(
        "deleted", f"Pod {attempt.pod} is deleted, and {context.provider.title} confirms it."
    )


def _tries(context: Context, seconds: float) -> Iterator[int]:
    """Count tries, with growing pauses between them, until the time is up."""
    clock, patience = context.clock, context.patience
    deadline, number = clock.awake() + seconds, 0
    while True:
        yield number
        if clock.awake() >= deadline:
            return
        clock.sleep(min(patience.retry * 1.5**number / 2, patience.provider_poll))
        number = min(number + 1, 100)
