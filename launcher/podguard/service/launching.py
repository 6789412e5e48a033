"""Turns a request into a plan, and a plan into a run. Only its supervisor rents anything."""

from __future__ import annotations

import contextlib
import shutil
import time
from dataclasses import replace
from pathlib import Path

from podguard_entrypoint.errors import UsageError

from ..agent_client import injection
from ..planning import kept_pods
from ..planning.plan import Plan, make_plan
from ..plumbing import home, room
from ..project import listing
from ..project.snapshot import Snapshot
from ..providers.base import Terms
from ..providers.registration import Endpoint
from ..records.batch import Batch
from ..records.run import Run, RunState, new_id
from ..records.spec import ExpectedSoftware, GpuFilter, Limits, ResultOptions, Spec, Task
from ..records.store import Store
from ..runs import checkpoints, ownership
from ..runs.next_step import for_error
from ..runs.report import post_report, write_report
from .requests import RunRequest


def plan(request: RunRequest, store: Store) -> Plan:
    def checked_in(project: Path) -> dict[str, str]:
        latest = kept_pods.of_project(str(project), store, time.time())[:1]
        return Snapshot(latest[0].folder).stamps() if latest and not latest[0].release else {}

    in_a_bucket = _checkpoint_in_a_bucket(request, store)
    asked = request.plan_input(checked_in, in_a_bucket)
    if in_a_bucket and not (request.schedule or (asked.buckets and asked.buckets.checkpoint_from)):
        raise UsageError(f"run {request.resume} has no whole checkpoint in {in_a_bucket}")
    return make_plan(asked, store)


def _checkpoint_in_a_bucket(request: RunRequest, store: Store) -> str | None:
    if not (request.resume and (folder := request.result_options().checkpoint_dir)):
        return None
    earlier = store.find(request.resume)
    is_in_place = checkpoints.is_in_place(earlier.spec, request.terms().volume, folder)
    return None if is_in_place else checkpoints.in_a_bucket(earlier)


def launch(plan: Plan, store: Store, run_id: str | None = None) -> Run | Batch:
    """Store the run or batch, and start its supervisor."""
    run = commit(plan, store, run_id)
    ownership.start_supervisor(run)
    return run


def commit(plan: Plan, store: Store, run_id: str | None = None) -> Run | Batch:
    """Store the run or batch, with a snapshot so that every attempt and job runs the same files.

    A run gets the checkpoint of the one that it resumes.
    """
    run, spec = Run(run_id or new_id(), plan.spec, time.time()), plan.spec
    batch = plan.variations and Batch(run.id, spec, plan.variations, run.created)
    try:
        if not run.bucket_folder:
            Path(spec.results.folder).mkdir(parents=True, exist_ok=True)
        listing.keep_out_of_commits(Path(spec.results.folder), f"{run.id}{'-*' if batch else ''}/")
        earlier = Snapshot(store.find(spec.takes_from).folder) if spec.takes_from else None
        Snapshot(run.folder).take(plan.job.selection, earlier)
        if spec.resumes:
            resumed = store.find(spec.resumes)
            run.spec = replace(spec, resumes_from=resumed.created)
            checkpoints.inherit(run, resumed)
        if spec.buckets:
            from ..buckets import library  # which few runs need

            library.pack(run.library_path)
        injection.agent_at(run.agent_path)
        room.reserve(home.home())
        store.save_batch(batch) if batch else store.save(run)
    except BaseException as error:
        shutil.rmtree(run.folder, ignore_errors=True)
        checkpoints.remove_all(run)
        if isinstance(error, OSError):
            raise UsageError(
                f"cannot write {error.filename or run.folder}: {error.strerror or error}"
            ) from None
        raise
    return batch or run


def record_failure(store: Store, run: Run, error: Exception) -> None:
    """Report a run that could not be planned like any other, since nobody may be watching."""
    run.state, run.conclusion, run.ended = RunState.ENDED, for_error(error), run.created
    with contextlib.suppress(OSError):
        write_report(run, run.created)
    post_report(run, run.created)
    run.spec = run.spec.without_notify()
    store.save(run)


def unplanned(
    run_id: str, provider: str, results: ResultOptions, schedule: str | None = None
) -> Run:
    """Return a run that stands for a request which led to no plan."""
    endpoint = Endpoint(provider.partition(",")[0])
    spec = Spec(
        endpoint, Terms(), GpuFilter(), ExpectedSoftware(""), Task(()), results, Limits(), schedule
    )
    return Run(run_id, spec, time.time())
