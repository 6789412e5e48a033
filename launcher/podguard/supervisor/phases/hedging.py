"""Rents a second pod when the first is late. `boot` has the race that follows."""

from __future__ import annotations

import math
from dataclasses import replace

from podguard_entrypoint import durations
from podguard_entrypoint.errors import PodguardError

from ... import providers
from ...model.attempt import Reason
from ...model.option_values import NEVER
from ...planning import search
from ...planning.ranking import Candidate
from ...pods.start_command import LONGEST_WAIT_FOR_LAUNCHER
from ...system.trace import passing_over
from ..context import AttemptContext
from . import rental

_STALLED_AFTER = 180  # good pulls have been silent for 166 s
_IMAGE_OF_UNKNOWN_SIZE = 10
_DEARER_IF_LATE, _DEARER_IF_STALLED = 1.25, 2
_MOST_REFUSALS = 3
_WORTH_ANOTHER_OFFER = (Reason.NO_CAPACITY, Reason.DECLINED)


class Hedge:
    """For a pod that is starting, and has no rival."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._delay = _delay(context)
        self._next_search = 0.0

    def rent_if_due(self, age: float, silent_for: float) -> bool:
        """Return whether a second pod was asked for. The pull has been `silent_for` so long."""
        context, is_stalled = self._context, silent_for >= _STALLED_AFTER
        is_late = self._delay < NEVER and (age >= self._delay or is_stalled)
        if not (is_late and context.clock.awake() >= self._next_search and _may_rent(context)):
            return False
        # The winner does the whole job, so a minute's gain is not worth a much higher price.
        factor = _DEARER_IF_STALLED if is_stalled else _DEARER_IF_LATE
        ceiling = context.lease.price * factor if context.request.hedge is None else math.inf
        constraints, second = context.constraints(), None
        with passing_over(PodguardError):
            market = search.market(context.to_rent_from, context.plan.gpu_filter, constraints)
            others = filter(None, (_elsewhere(context, each) for each in market.usable))
            second = next((each for each in others if _is_within(context, each, ceiling)), None)
        if second is None:
            self._next_search = context.clock.awake() + max(context.timeouts.stock_poll, age / 4)
            return False
        why = "stands still" if is_stalled else f"is not up after {durations.show(age)}"
        text = f"Pod {context.lease.pod_id} {why}, so a second one races it."
        context.say("hedging", text if self._delay else "A second pod races the first.")
        rental.create(context, second, constraints[0])
        return True


def _delay(context: AttemptContext) -> float:
    """Both pods would mount a network volume, and so the loser would see the user's files."""
    usual, gigabytes = context.pod.provider.capabilities.late_after, context.software.image_gb
    if usual is None or context.plan.terms.volume:
        return NEVER
    if context.request.hedge is not None:
        return context.request.hedge
    return usual.seconds + usual.for_each_gb * (gigabytes or _IMAGE_OF_UNKNOWN_SIZE)


def _may_rent(context: AttemptContext) -> bool:
    run = context.run
    beaten = (each for each in run.attempts if each.outlived_by == context.attempt.number)
    refusals = [each.reason for each in beaten if not each.lease.pod_id]
    is_refused = len(refusals) >= _MOST_REFUSALS or {*refusals} - {*_WORTH_ANOTHER_OFFER}
    return run.attempts_used < run.request.max_attempts and not (is_refused or run.rents_no_more)


def _elsewhere(context: AttemptContext, candidate: Candidate) -> Candidate | None:
    """Return the candidate, if it can be kept off the late pod's host."""
    lease, offer = context.lease, candidate.offer
    if providers.capabilities(candidate.endpoint).is_free or candidate.verdict == "fail":
        return None
    if candidate.endpoint != lease.endpoint:
        return candidate
    if offer.machine:
        return None if offer.machine == lease.offer.machine else candidate
    if offer.id != lease.offer.id:
        return candidate
    regions = tuple(each for each in candidate.regions or offer.regions if each != lease.region)
    return replace(candidate, regions=regions) if regions else None


def _is_within(context: AttemptContext, candidate: Candidate, ceiling: float) -> bool:
    """The budget must pay for both pods until they end themselves, should we be gone by then."""
    run, offer = context.run, candidate.offer
    hours = (run.request.boot_timeout + LONGEST_WAIT_FOR_LAUNCHER) / 3600
    both = (context.lease.price + offer.price) * hours + offer.traffic_cost
    left = math.inf if run.spendable is None else run.spendable - run.cost(context.clock.now())
    return offer.price <= ceiling and both <= left
