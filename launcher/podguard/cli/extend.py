"""`podguard extend`."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from functools import partial

import click

from podguard_entrypoint import durations

from ..model import option_values as kinds
from ..model.batch import Batch
from ..model.plan import NewLimits
from ..model.run import Run, RunState
from ..model.store import Store
from ..service import extension, runs
from ..system.units import dollars
from .options import Parsed
from .runs import ANY_RUN

_duration = partial(click.option, metavar="DURATION")


@click.command()
@ANY_RUN
@_duration(
    "--timeout", type=Parsed("timeout", kinds.TIME_LIMIT.parse), help="From the job's start."
)
@click.option(
    "--budget",
    type=Parsed("budget", kinds.DOLLARS.parse),
    metavar="DOLLARS",
    help="In all, with what has been spent.",
)
@_duration(
    "--keep",
    type=Parsed("keep", kinds.DURATION.parse),
    help="After the job or, for a pod that waits already, from now.",
)
def extend(
    run_id: str | None, timeout: float | None, budget: float | None, keep: float | None
) -> int:
    """Give new limits to a run, a batch or a waiting pod."""
    limits, store = NewLimits(timeout, budget, keep), Store()
    if limits == NewLimits():
        raise click.UsageError("give --timeout, --budget or --keep")
    work = runs.named_or_only(store, run_id, for_its_pod=True)
    extension.extend(store, work, limits)
    kind = "Batch" if isinstance(work, Batch) else "Run"
    print(f"{kind} {work.id}: {'; '.join(_in_words(store, work, limits))}.")
    return 0


def _in_words(store: Store, work: Run | Batch, limits: NewLimits) -> Iterator[str]:
    now, attempt = time.time(), work.current if isinstance(work, Run) else None
    if limits.timeout:
        age = now - attempt.job_started if attempt and attempt.job_started else 0
        left = f", of which {durations.show(limits.timeout - age)} is left" if age else ""
        yield f"--timeout {durations.show(limits.timeout)}{left}"
        granted = attempt.lease.time_left(now) if attempt else math.inf
        if granted < limits.timeout - age:
            yield f"but its allocation ends in {durations.show(max(granted, 0))}"
    if limits.budget:
        jobs = store.jobs_of(work.id) if isinstance(work, Batch) else [work]
        spent = sum(run.cost(now) for run in jobs)
        yield f"--budget {dollars(limits.budget)}, of which {dollars(spent)} is spent"
    if limits.keep is not None:
        waits = work.state is RunState.ENDED or (attempt and attempt.open_since)
        when = "from now" if waits else "after the job"
        yield f"the pod waits {durations.show(limits.keep)} {when}"
