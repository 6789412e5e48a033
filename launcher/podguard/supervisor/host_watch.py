"""Watches a host until its job starts, and decides whether a poor one is worth replacing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from podguard_entrypoint import durations
from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.gate.report import Report
from podguard_entrypoint.protocol.buckets import Transfer
from podguard_entrypoint.protocol.messages import Usage

from ..model.attempt import Reason
from ..model.offer import Offer
from ..planning import ranking, search
from ..system.units import size
from . import events
from .context import AttemptContext
from .poor_hosts import Shortfall, shortfalls_in, shortfalls_of_gpus
from .transitions import transition

_MOST_REPLACED = 2
_SHARE_OF_BUDGET = 0.25
_POOR_FOR = 24 * 3600
_STALLED, _SLOW_FETCH = "stalled-setup", "slow-fetch"
_LARGE_FILE = 1 << 20
_STALLED_CPUS = 0.25
_STALLED_SHARE_OF_FLOOR = 0.2


class HostWatch:
    """Judges a host by the gates' measurements, and by how its setup gets on."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._last_progress = 0.0
        self._has_judged = self._has_a_bad_source = False

    def accepts(self, first_gate: Report) -> bool:
        """Return whether a pod that has passed the first gate is kept."""
        found = [*shortfalls_in(first_gate, self._context.run.plan)]
        self._has_a_bad_source = not all(each.is_host_fault for each in found)
        return _keep_despite(self._context, found)

    def accepts_under_load(self, second_gate: Report) -> bool:
        """Return whether the job starts on a pod that has passed the second gate."""
        context, first_gate = self._context, self._context.attempt.first_gate
        if context.attempt.taken_from:
            return True
        new = (f for f in second_gate.findings if not (first_gate and f in first_gate.findings))
        start_up = context.clock.now() - context.lease.began
        return _keep_despite(context, shortfalls_of_gpus(new, context.run.plan, start_up))

    def note_setup(self, usage: Usage) -> None:
        """Notice a setup that only waits for the network: connected, with little moving."""
        context, plan = self._context, self._context.run.plan
        crawl = plan.terms.min_download * 1e6 * _STALLED_SHARE_OF_FLOOR
        is_waiting = usage.connections and (usage.cpus or 0) < _STALLED_CPUS
        if not is_waiting or usage.bytes_per_second >= crawl or usage.seconds < self._last_progress:
            self._last_progress = usage.seconds
        stalled_for = usage.seconds - self._last_progress
        limit = min(context.timeouts.stalled_setup, plan.request.boot_timeout / 2)
        if stalled_for >= limit and not self._has_judged:
            self._has_judged = True
            message = (
                f"Setup has waited for the network for {durations.show(stalled_for)}, "
                f"at less than {size(crawl)}/s."
            )
            is_the_source = self._has_a_bad_source or context.failed_before(_STALLED)
            if is_the_source:
                message += " Its source seems to be at fault, so it goes on."
            stall = Shortfall(message, is_host_fault=not is_the_source, matters_to_others=False)
            _keep_despite(context, [stall], error_id=_STALLED)

    def note_fetch(self, transfer: Transfer) -> None:
        """Notice a large input that arrives at less than --min-download.

        Many small ones are slow on any host, and so is a store that another host found slow.
        """
        context, plan = self._context, self._context.run.plan
        floor, inputs = plan.terms.min_download * 1e6, plan.buckets.inputs if plan.buckets else ()
        is_large = transfer.total >= _LARGE_FILE * sum(each.files for each in inputs)
        is_slow = (
            transfer.seconds >= context.timeouts.bucket and transfer.done < floor * transfer.seconds
        )
        has_far_to_go = transfer.done < transfer.total / 2
        if is_large and is_slow and has_far_to_go and not (self._has_judged or transfer.problem):
            self._has_judged = True
            rate = size(transfer.done / transfer.seconds)
            message = f"The bucket's files arrive at {rate}/s, which is less than --min-download."
            is_the_source = context.failed_before(_SLOW_FETCH)
            if is_the_source:
                message += " The store seems to be at fault, so it goes on."
            slow = Shortfall(message, is_host_fault=not is_the_source, matters_to_others=False)
            _keep_despite(context, [slow], error_id=_SLOW_FETCH)


def _keep_despite(
    context: AttemptContext, shortfalls: Sequence[Shortfall], error_id: str | None = None
) -> bool:
    lease, message = context.lease, " ".join(each.message for each in shortfalls)
    is_rented = not context.pod.provider.capabilities.is_free
    of_the_host = [each for each in shortfalls if each.is_host_fault and is_rented]
    if lease.offer.machine and any(each.matters_to_others for each in of_the_host):
        until = context.clock.now() + _POOR_FOR
        context.store.mark_poor(lease.endpoint.url, lease.offer.machine, until)
    if of_the_host:
        dearest = lease.offer.price * max(each.worth for each in of_the_host)
        obstacle = _obstacle_to_replacing(context, dearest)
        if obstacle is None:
            context.report(events.HostIsPoor(message, error_id))
            return False
        message += f" The run goes on there, since {obstacle}."
    if message:
        context.warn_at_the_end(message)
        context.save()
        context.say_once("poor-host-kept", message)
    return True


def _obstacle_to_replacing(context: AttemptContext, dearest: float) -> str | None:
    run, request = context.run, context.request
    if sum(each.reason is Reason.POOR_HOST for each in run.attempts) >= _MOST_REPLACED:
        return f"{_MOST_REPLACED} poor hosts have been replaced already"
    if run.attempts_used >= request.max_attempts or run.rents_no_more:
        return "this is the last attempt"
    if run.budget and run.cost(context.clock.now()) > run.budget * _SHARE_OF_BUDGET:
        return "the budget is too small for another start"
    following = _next_offer(context)
    if following is None:
        return "no better host is on offer"
    return (
        f"a better host costs ${following.price:.2f} an hour" if following.price > dearest else None
    )


def _next_offer(context: AttemptContext) -> Offer | None:
    """Return the offer that would be rented in place of this host, if it is a better one.

    Where offers are not single machines, the same offer may lead to another host. That is worth
    one try.
    """
    run, attempt, gpu_filter = context.run, context.attempt, context.plan.gpu_filter
    offer, given_up = (
        attempt.lease.offer,
        transition(attempt, events.HostIsPoor(""), run.plan).attempt,
    )
    afterwards = replace(
        run, attempts=[given_up if each is attempt else each for each in run.attempts]
    )
    constraints = context.constraints(afterwards)
    try:
        market = search.market(context.to_rent_from, gpu_filter, constraints)
    except PodguardError:
        return None
    here = [each for each in constraints if each.endpoint == attempt.lease.endpoint]
    relisted = (ranking.consider(offer, gpu_filter, each) for each in here if offer.machine)
    first = next(iter(ranking.in_order([*market.usable, *relisted], gpu_filter)), None)
    if first is None or first.obstacle or first.verdict == "fail":
        return None
    tried = {each.lease.offer.id for each in run.attempts if each.reason is Reason.POOR_HOST}
    may_be_sound = not first.is_poor or (not first.offer.machine and first.offer.id not in tried)
    return first.offer if may_be_sound and len(first.offer.doubts) <= len(offer.doubts) else None
