"""The most that a run can cost."""

from __future__ import annotations

from ..records.spec import Spec


def worst_case(spec: Spec, price: float, traffic: float = 0, tries: int = 1) -> float:
    """Let every wait of every attempt run to its limit, and the job run to its own once."""
    limits = spec.limits
    pods = limits.max_attempts * tries
    start_up = limits.boot_timeout * (2 if spec.task.setup else 1)
    seconds = pods * start_up + limits.timeout + limits.linger + limits.keep_on_failure
    dollars = price * seconds / 3600 + traffic * pods
    return dollars if limits.budget is None else min(dollars, limits.budget)
