"""Makes the run of one job from its batch: the same plan and files, with that job's values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from podguard_entrypoint.agent.protocol import Fingerprints
from podguard_entrypoint.files.local import link_or_copy

from ..project import fingerprints
from ..project.placeholders import fill
from ..project.snapshot import Snapshot
from ..records.batch import Batch
from ..records.run import AGENT_FILE, LIBRARY_FILE, Run
from ..records.spec import JobOfBatch, Spec


def remove_files(batch: Batch) -> None:
    Snapshot(batch.folder).remove()
    for path in _programs(batch):
        with contextlib.suppress(OSError):
            path.unlink()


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


def run_of(batch: Batch, job: JobOfBatch, now: float, hand_over: float) -> Run:
    """Return a job's run. Its pod waits so long for the next job."""
    run = Run(batch.job_id(job.number), _spec_of(batch, job, hand_over), now)
    run.share = None if batch.spec.limits.budget is None else 0
    return run


def give_files(batch: Batch, run: Run) -> None:
    for source in (*Snapshot(batch.folder).files(), *_programs(batch)):
        (run.folder / source.name).unlink(missing_ok=True)
        link_or_copy(str(source), str(run.folder / source.name))


def _spec_of(batch: Batch, job: JobOfBatch, hand_over: float) -> Spec:
    spec, variations, settings = batch.spec, batch.variations, job.settings
    arguments = tuple(fill(word, settings) for word in variations.arguments)
    of_setup = [settings[name] for name in variations.of_setup]
    first = Fingerprints(**spec.task.fingerprints)
    task = replace(
        spec.task,
        command=(*variations.start_of(spec.task.command), *arguments),
        env=spec.task.env | {name: fill(t, settings) for name, t in variations.variables.items()},
        fingerprints=fingerprints.for_other_values(first, of_setup, job.software)._asdict(),
    )
    invocation = replace(
        spec.invocation,
        arguments=arguments,
        options=spec.invocation.options | {"name": None, "report": None},
    )
    return replace(
        spec,
        task=task,
        results=replace(spec.results, report=None),
        limits=replace(spec.limits, keep=spec.limits.keep or hand_over),
        name=None,
        invocation=invocation,
        takes_from=spec.takes_from if job.number == 1 else None,
        job=job,
    )


def _programs(batch: Batch) -> list[Path]:
    """Return the agent and any library that the batch began with."""
    names = (AGENT_FILE, LIBRARY_FILE) if batch.spec.buckets else (AGENT_FILE,)
    return [batch.folder / name for name in names]
