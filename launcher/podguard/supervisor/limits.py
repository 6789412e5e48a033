"""Keeps a run's limits up to date in its pod: what `extend` changes, and its share of a budget.

A larger share is stored before the pod is told, and a smaller one only after, so the pods'
deadlines never add up to more than their batch's budget.
"""

from __future__ import annotations

from podguard_entrypoint.protocol import calls

from ..system.safeguards import safeguard
from . import events
from .buckets import BucketOrders
from .context import AttemptContext, RunContext


def renew(context: RunContext) -> None:
    """Renew the limits of a run that has no pod which could hold it to them."""
    context.adopt_limits()
    if budget := context.group.budget:
        before = context.run.share
        _store(context, budget.deal(context.run, context.clock.now()), before)


class LimitsInThePod:
    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._told: float | None = None

    def renew(self) -> None:
        """May raise UnreachableError."""
        context, run, share = self._context, self._context.run, None
        context.adopt_limits()
        if context.group.budget:
            before = run.share
            share = context.group.budget.deal(run, context.clock.now())
            _store(context, run.share or 0, before)
        number = run.limits_adopted
        if share != self._told or number != run.limits_in_the_pod:
            self._told = None
            is_in_time, self._told = _tell_the_pod(context, share), share
            if is_in_time and number != run.limits_in_the_pod:
                run.limits_in_the_pod = number
                context.report(events.LimitsChanged())
                if context.attempt.job_started:  # the report in the bucket names them
                    BucketOrders(context, context.channel()).give()
        if share is not None:
            _store(context, share, run.share)


@safeguard("a pod learns its new limits")
def _tell_the_pod(context: AttemptContext, share: float | None) -> bool:
    lifetime = context.affordable_seconds(share)
    call = calls.SetLimits(context.plan.timeout, lifetime, context.request.keep_on_failure)
    return context.channel().call(call).is_in_time


def _store(context: RunContext, share: float, before: float | None) -> None:
    if share != before:
        context.run.share = share
        context.save()
