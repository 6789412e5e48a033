"""The most that a run can cost."""

from __future__ import annotations

from collections.abc import Sequence

from ..runs.spec import Spec
from .ranking import Candidate


def worst_case(spec: Spec, candidates: Sequence[Candidate]) -> float:
    """Take the dearest offer for every attempt, and let each wait run to its limit."""
    limits = spec.limits
    price = max((candidate.offer.price for candidate in candidates), default=0)
    traffic = max((candidate.offer.traffic_cost for candidate in candidates), default=0)
    start_up = limits.boot_timeout * (2 if spec.task.setup else 1)
    seconds = (
        limits.max_attempts * start_up + limits.timeout + limits.linger + limits.keep_on_failure
    )
    dollars = price * seconds / 3600 + traffic * limits.max_attempts
    return dollars if limits.budget is None else min(dollars, limits.budget)
