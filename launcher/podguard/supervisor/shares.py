"""Keeps a job's share of its batch's budget up to date, at home and in its pod.

A larger share is stored before the pod is told, and a smaller one only after, so the pods'
deadlines never add up to more than the budget.
"""

from __future__ import annotations

from podguard_entrypoint.protocol import calls

from .context import AttemptContext, RunContext


def renew(context: RunContext) -> None:
    """Renew the share of a job that has no pod which could hold it to one."""
    if budget := context.group.budget:
        before = context.run.share
        _store(context, budget.deal(context.run, context.clock.now()), before)


class ShareInThePod:
    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._told: float | None = None

    def renew(self) -> None:
        """May raise UnreachableError."""
        context, run = self._context, self._context.run
        if not context.group.budget:
            return
        before = run.share
        share = context.group.budget.deal(run, context.clock.now())
        _store(context, run.share or 0, before)
        if share != self._told:
            self._told = None
            context.channel().call(calls.SetLifetime(context.affordable_seconds(share)))
            self._told = share
        _store(context, share, run.share)


def _store(context: RunContext, share: float, before: float | None) -> None:
    if share != before:
        context.run.share = share
        context.save()
