"""Decides how many of a batch's jobs may be open now, or that no more will be. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..records.attempt import Running
from ..records.batch import Batch
from ..records.conclusion import Conclusion, Outcome
from ..records.run import Run, RunState
from ..runs.siblings import Siblings
from .history import History


class Pace(NamedTuple):
    places: int
    """Among how many jobs the budget is divided."""
    to_start: int = 0
    stop: Conclusion | None = None
    is_in_doubt: bool = False
    """Whether the jobs under way have yet to show if more are worth starting."""


def pace(
    batch: Batch,
    history: History,
    runs: Sequence[Run],
    siblings: Siblings,
    now: float,
    head_start: float,
) -> Pace:
    """Decide how many jobs to start. `runs` are those that take up a place, held ones too."""
    if batch.stopped:
        return Pace(len(runs))
    if doubt := history.doubt(has_a_pod=siblings.have_a_pod()):
        is_looking = history.lacks_a_pod and any(run.state is RunState.ACTIVE for run in runs)
        if is_looking or any(map(has_begun, runs)):
            return Pace(len(runs), is_in_doubt=True)
        return Pace(len(runs), stop=doubt if history.pending or runs else None)
    places = _affordable_places(batch, history, runs, siblings, now)
    if history.pending and not places:
        message = f"The --budget of ${batch.spec.limits.budget:g} is spent."
        return Pace(0, stop=Conclusion.of(Outcome.OVER_BUDGET, message))
    # The first pod goes ahead, so that a wrong GPU or a broken setup is paid for only once.
    rented = (run.current.lease.began for run in runs if run.current and run.current.lease.pod_id)
    if not history.has_started_a_job and now - min(rented, default=now) <= head_start:
        places = max(min(places, 1), len(runs))
    return Pace(places, places - len(runs))


def has_begun(run: Run) -> bool:
    """Whether a job runs, or has exited and its run is about to end."""
    attempt = run.last_attempt
    return bool(attempt and (isinstance(attempt.job, Running) or attempt.job_exit_code is not None))


def _affordable_places(
    batch: Batch, history: History, runs: Sequence[Run], siblings: Siblings, now: float
) -> int:
    """Return how many jobs may be open: fewer near the budget's end, so that they can finish."""
    most = min(batch.variations.parallel, len(runs) + len(history.pending))
    if siblings.budget is None:
        return most
    needed = sum(max(history.usual_cost - run.cost(now), 0) for run in runs)
    for places in range(most, len(runs), -1):
        for_each_new = max(history.usual_cost if places > 1 else 0, history.too_little)
        if siblings.budget.left(now, places) > needed + for_each_new * (places - len(runs)):
            return places
    return len(runs)
