"""The jobs of a batch that have yet to run: how many may start now, and the run of each."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.files.local import link_or_copy

from ..job import fingerprints
from ..job.snapshot import Snapshot
from ..job.variations import fill
from ..model.attempt import Running
from ..model.batch import Batch, Variations
from ..model.outcome import Conclusion, Outcome
from ..model.plan import JobOfBatch, Plan
from ..model.run import AGENT_FILE, LIBRARY_FILE, Run, RunState
from ..system.safeguards import safeguard
from . import record
from .decisions import lacks_only_a_pod
from .group import Group

_FAILURES_THAT_STOP = 3


@dataclass
class BatchJobs:
    """The jobs that have no run yet, and what the others have come to."""

    variations: Variations
    pending: list[JobOfBatch]
    has_started_a_job: bool = False
    usual_cost: float = 0
    """Of a job that succeeds, once one has."""
    too_little: float = 0
    """The most that a job has spent and still been ended for want of money."""
    no_pod: Conclusion | None = None
    """How the latest job ended, if that was for want of a pod."""
    _costs: list[float] = field(default_factory=list)
    _failures: list[Conclusion] = field(default_factory=list)
    """All before the first success, and after it those in a row whose jobs could not start."""

    def note_end(self, run: Run) -> None:
        conclusion, cost = run.conclusion, run.cost(run.ended or 0)
        if conclusion is None or conclusion.outcome is Outcome.CANCELLED:
            return
        self.no_pod = conclusion if lacks_only_a_pod(run, conclusion) else None
        if conclusion.outcome is Outcome.SUCCEEDED:
            self._costs.append(cost)
            self.usual_cost, self._failures = statistics.median(self._costs), []
        elif conclusion.outcome is Outcome.OVER_BUDGET:
            self.too_little = max(self.too_little, cost, 1e-9)
        elif run.started and self._costs:
            self._failures = []
        elif not self.no_pod:
            self._failures.append(conclusion)

    def doubt(self, *, has_a_pod: bool) -> Conclusion | None:
        """Return why no more jobs are to be started, unless one that is under way shows better."""
        if self.no_pod and not has_a_pod:
            return self.no_pod
        count = len(self._failures)
        if count >= _FAILURES_THAT_STOP:
            how = "in a row could not start" if self._costs else "failed before any had succeeded"
            return replace(
                self._failures[-1], message=f"{count} jobs {how}, so no more were started."
            )
        if count and not (self.has_started_a_job or self.variations.of_the_gate):
            message = "A job failed before starting, so no more were started."  # as all would
            return replace(self._failures[-1], message=message)
        return None


class Pace(NamedTuple):
    places: int
    """Among how many jobs the budget is divided."""
    to_start: int = 0
    stop: Conclusion | None = None
    is_in_doubt: bool = False
    """Whether the jobs under way have yet to show if more are worth starting."""


def pace(
    batch: Batch,
    queue: BatchJobs,
    runs: Sequence[Run],
    group: Group,
    now: float,
    head_start: float,
) -> Pace:
    """Decide how many jobs to start. `runs` are those that take up a place, held ones too."""
    if batch.stopped:
        return Pace(len(runs))
    if doubt := queue.doubt(has_a_pod=group.have_a_pod()):
        is_looking = queue.no_pod and any(run.state is RunState.ACTIVE for run in runs)
        if is_looking or any(map(has_begun, runs)):
            return Pace(len(runs), is_in_doubt=True)
        return Pace(len(runs), stop=doubt if queue.pending or runs else None)
    places = _affordable_places(batch, queue, runs, group, now)
    if queue.pending and not places:
        message = f"The --budget of ${batch.request.budget:g} is spent."
        return Pace(0, stop=Conclusion.of(Outcome.OVER_BUDGET, message))
    # The first pod goes ahead, so that a wrong GPU or a broken setup is paid for only once.
    rented = (a.began for run in runs if (a := run.current) and a.lease.pod_id)
    if not queue.has_started_a_job and now - min(rented, default=now) <= head_start:
        places = max(min(places, 1), len(runs))
    return Pace(places, places - len(runs))


def has_begun(run: Run) -> bool:
    """Whether a job runs, or has exited and its run is about to end."""
    attempt = run.last_attempt
    return bool(attempt and (isinstance(attempt.job, Running) or attempt.job_exit_code is not None))


def _affordable_places(
    batch: Batch, queue: BatchJobs, runs: Sequence[Run], group: Group, now: float
) -> int:
    """Return how many jobs may be open: fewer near the budget's end, so that they can finish."""
    most = min(batch.variations.parallel, len(runs) + len(queue.pending))
    if group.budget is None:
        return most
    needed = sum(max(queue.usual_cost - run.cost(now), 0) for run in runs)
    for places in range(most, len(runs), -1):
        for_each_new = max(queue.usual_cost if places > 1 else 0, queue.too_little)
        if group.budget.left(now, places) > needed + for_each_new * (places - len(runs)):
            return places
    return len(runs)


@safeguard("a job has one run")
def without_a_run(batch: Batch, runs: Iterable[Run]) -> list[JobOfBatch]:
    variations, started = batch.variations, {run.id for run in runs}
    return [
        JobOfBatch(
            batch.id,
            number,
            settings,
            software=tuple(settings[name] for name in variations.of_the_gate),
            is_last=number == variations.count,
        )
        for number, settings in enumerate(variations.settings(), 1)
        if batch.job_id(number) not in started
    ]


def run_of(batch: Batch, job: JobOfBatch, now: float) -> Run:
    run = Run(batch.job_id(job.number), _plan_of(batch, job), now)
    run.share = None if batch.request.budget is None else 0
    return run


def give_files(batch: Batch, run: Run) -> None:
    for source in (
        *Snapshot(batch.folder).files(),
        *_programs(batch),
        *record.files_in(batch.folder),
    ):
        (run.folder / source.name).unlink(missing_ok=True)
        link_or_copy(str(source), str(run.folder / source.name))


def _plan_of(batch: Batch, job: JobOfBatch) -> Plan:
    plan, variations, settings = batch.plan, batch.variations, job.settings
    arguments = tuple(fill(word, settings) for word in variations.arguments)
    of_setup = [settings[name] for name in variations.of_setup]
    first = plan.task.fingerprints
    task = replace(
        plan.task,
        command=(*variations.start_of(plan.task.command), *arguments),
        env=plan.task.env | {name: fill(t, settings) for name, t in variations.variables.items()},
        fingerprints=first and fingerprints.for_other_values(first, of_setup, job.software),
    )
    retries = plan.request.retries
    resumed = retries[job.number - 1].checkpoint_of if retries else None
    request = replace(plan.request, name=None, report=None, each=(), retries=(), resume=resumed)
    return replace(
        plan,
        request=replace(request, arguments=arguments),
        buckets=plan.buckets and replace(plan.buckets, checkpoint_from=None),
        task=task,
        results=replace(plan.results, report=None),
        takes_from=plan.takes_from if job.number == 1 else None,
        job=job,
    )


def _programs(batch: Batch) -> list[Path]:
    """Return the agent and any library that the batch began with."""
    names = (AGENT_FILE, LIBRARY_FILE) if batch.plan.buckets else (AGENT_FILE,)
    return [batch.folder / name for name in names]
