"""What the loader and the agent are told of a run."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

from podguard_entrypoint.agent import protocol

from ..records import secrets
from ..records.attempt import Attempt, Reason
from ..records.run import Run
from .injection import LoaderSettings

_SHORTEST_WAIT = 60
"""For so many seconds a new pod waits for its launcher, however small the budget."""


def loader_of(run: Run, attempt: Attempt, affordable_seconds: float | None) -> LoaderSettings:
    terms = run.spec.terms
    own = (
        f"attempt-{run.id}-{attempt.number}" if attempt.pod_folder else f"attempt-{attempt.number}"
    )
    # Tools store absolute paths, so the job's is the same in every pod unless runs share the disk.
    of_the_run = (attempt.pod_folder or run.id) if terms.volume else "run"
    folder = PurePosixPath(terms.volume_path, ".podguard", of_the_run, own)
    wait = run.spec.limits.boot_timeout
    if affordable_seconds is not None:
        wait = min(wait, max(affordable_seconds, _SHORTEST_WAIT))
    return LoaderSettings(str(folder), run.agent_path, wait, terms.volume is not None)


def job_of(run: Run, attempt: Attempt) -> protocol.JobOrder:
    spec, task = run.spec, secrets.without_masks(run.spec.task)
    moved = (a.number for a in run.attempts if a.reason is Reason.REJECTED and a.job_started)
    return protocol.JobOrder(
        run=run.id,
        attempt=attempt.number,
        command=list(task.command),
        env=task.env,
        python=task.python,
        setup=task.setup,
        require=task.require,
        smoke=task.smoke,
        gpus=spec.terms.gpu_count,
        vram_gb=attempt.lease.offer.vram_gb,
        superseded=max(moved, default=0),
        resume_args=task.resume_args,
        resumes=spec.resumes_from,
    )


def plan_of(run: Run, attempt: Attempt, affordable_seconds: float | None) -> protocol.PodSettings:
    spec, lease = run.spec, attempt.lease
    seconds_a_dollar = 3600 / lease.meter.price if lease.meter.price else 0
    return protocol.PodSettings(
        timeout=spec.limits.timeout,
        setup_timeout=spec.setup_timeout,
        linger=spec.limits.linger,
        keep_on_failure=spec.limits.keep_on_failure,
        lifetime=affordable_seconds,
        seconds_a_gb_in=lease.offer.traffic_price * seconds_a_dollar,
        seconds_a_gb_out=lease.offer.upload_price * seconds_a_dollar,
        lasting_volume=spec.terms.volume is not None,
        collect=spec.results.collect,
        checkpoint_dir=spec.results.checkpoint_dir,
        cache=spec.results.cache,
        workdir=spec.task.workdir,
        project=protocol.checksum(ascii(spec.project).encode()),
    )


def configuration(run: Run, attempt: Attempt, affordable_seconds: float | None) -> dict[str, Any]:
    """Return the fields of `configure`."""
    task, floor = run.spec.task, run.spec.terms.min_download * 1e6
    is_measured = task.sources and not attempt.lease.taken_from
    return {
        "job": job_of(run, attempt)._asdict(),
        "plan": plan_of(run, attempt, affordable_seconds)._asdict(),
        "downloads": {"sources": task.sources, "floor": floor} if is_measured else None,
        "fingerprints": task.fingerprints,
    }
