"""Turns a request into a quote, and its plan into a run. Only its supervisor rents anything."""

from __future__ import annotations

import shlex
import shutil
import time
from dataclasses import replace
from pathlib import Path

from podguard_entrypoint import __version__
from podguard_entrypoint.errors import PodguardError, UsageError

from ..job import checkout, listing, paths
from ..job.assembly import assemble
from ..job.earlier_results import EarlierResults
from ..job.snapshot import Snapshot
from ..model.batch import Batch
from ..model.offer import Endpoint
from ..model.plan import Plan
from ..model.request import Request, check_name
from ..model.run import Run, RunState, new_id
from ..model.store import Store
from ..planning import kept_pods
from ..planning.quote import Quote, make_quote
from ..pods import start_command
from ..pods.pod import Accounts, UnconfirmedError
from ..supervisor import checkpoints, ownership
from ..supervisor.decisions import for_error
from ..supervisor.kept_pods import collect as collect_from_a_kept_pod
from ..supervisor.reports import post_report, write_report
from ..system import home, room, trace
from ..system.trace import passing_over


def quote_for(request: Request, store: Store) -> Quote:
    """Check the request, read its project and find its offers. Raises PodguardError."""

    def checked_in(project: Path) -> dict[str, str]:
        latest = kept_pods.of_project(str(project), store, time.time())[:1]
        return Snapshot(latest[0].folder).stamps() if latest and not latest[0].release else {}

    if request.name is not None:
        check_name(request.name)
    if request.on_demand_after and not request.spot:
        raise UsageError("--on-demand-after goes with --spot")
    earlier = None if request.from_ is None else _earlier_results(request, request.from_, store)
    request = replace(request, from_=earlier and earlier.run)
    in_a_bucket = _checkpoint_in_a_bucket(request, store)
    job = assemble(request, checked_in, in_a_bucket, earlier)
    trace.hide(*job.task.secrets.values(), request.notify)
    has_checkpoint = job.buckets and job.buckets.buckets.checkpoint_from
    if in_a_bucket and not (request.schedule or has_checkpoint):
        raise UsageError(f"run {request.resume} has no whole checkpoint in {in_a_bucket}")
    return make_quote(request, job, store)


def _earlier_results(request: Request, name: str, store: Store) -> EarlierResults:
    """What was written in the run's kept pod since its job ended is among them."""
    try:
        run = store.find(name)
        if run.request.name == name and not run.plan.is_of_this_folder:
            raise UsageError(
                f"this project has no run {name!r}; for that of {run.request.folder}, give its id, "
                f"{run.id}"
            )
        if not (request.dry_run or run.release):
            collect_from_a_kept_pod(store, run.id, Accounts())
    except (UsageError, UnconfirmedError) as error:
        raise UsageError(f"--from: {error}") from None
    return EarlierResults.of(store.find(run.id))


def _checkpoint_in_a_bucket(request: Request, store: Store) -> str | None:
    """Return the URL of the run to resume or, for a batch, of its first job that has one."""
    if not (request.resume and (folder := paths.of_results(request).checkpoint_dir)):
        return None
    names = [each.checkpoint_of for each in request.retries] or [request.resume]
    volume = request.volume_and_path()[0]
    runs = (store.find(name) for name in names if name)
    elsewhere = (run for run in runs if not checkpoints.is_in_place(run.plan, volume, folder))
    return next(filter(None, map(checkpoints.in_a_bucket, elsewhere)), None)


def launch(quote: Quote, store: Store, run_id: str | None = None) -> Run | Batch:
    """Store the run or batch, and start its supervisor."""
    run = commit(quote, store, run_id)
    ownership.start_supervisor(run)
    return run


def commit(quote: Quote, store: Store, run_id: str | None = None) -> Run | Batch:
    """Store the run or batch, with a snapshot so that every attempt and job runs the same files.

    A run gets the checkpoint of the one that it resumes.
    """
    run, plan = Run(run_id or new_id(), quote.plan, time.time()), quote.plan
    batch = quote.variations and Batch(run.id, plan, quote.variations, run.created)
    try:
        if not run.bucket_folder:
            Path(plan.results.folder).mkdir(parents=True, exist_ok=True)
        listing.keep_out_of_commits(Path(plan.results.folder), f"{run.id}{'-*' if batch else ''}/")
        earlier = Snapshot(store.find(plan.takes_from).folder) if plan.takes_from else None
        selection = quote.job.selection
        at_hand = selection.stamps if plan.terms.volume else selection.inherited if earlier else ()
        Snapshot(run.folder).take(selection, earlier, at_hand)
        checkout.record(selection, quote.job.task.secrets.values(), run.folder)
        if plan.request.resume and not batch:
            checkpoints.go_on_from(run, store.find(plan.request.resume))
        if plan.buckets:
            from ..job.buckets import library  # which few runs need

            library.pack(run.library_path)
        start_command.agent_at(run.agent_path)
        room.reserve(home.home())
        if batch:
            store.save_batch(batch)
        else:
            store.save(run)
    except BaseException as error:
        shutil.rmtree(run.folder, ignore_errors=True)
        checkpoints.remove_all(run)
        if isinstance(error, OSError):
            raise UsageError(
                f"cannot write {error.filename or run.folder}: {error.strerror or error}"
            ) from None
        raise
    trace.keep_in(run.log_path)
    command, names = shlex.join(plan.task.command), sorted(plan.task.env)
    trace.note("stored", version=__version__, command=command, variables=names)
    return batch or run


def record_failure(store: Store, run: Run, error: Exception) -> None:
    """Report a run that could not be planned like any other, since nobody may be watching."""
    run.state, run.conclusion, run.ended = RunState.ENDED, for_error(error), run.created
    trace.keep_in(run.log_path)
    if isinstance(error, PodguardError):
        trace.note_error(error, "not-planned")
    else:
        trace.note_crash(error)
        run.conclusion = run.conclusion.adding(f"The details are in {run.log_path}.")
    with passing_over(OSError):
        write_report(run, run.created)
    post_report(run, run.created)
    run.plan = run.plan.without_notify()
    store.save(run)


def unplanned(run_id: str, request: Request) -> Run:
    """Return a run that stands for a request which led to no plan. Its secrets are not known."""
    known = Request(provider=request.provider, notify=request.notify, schedule=request.schedule)
    plan = Plan(known, Endpoint(request.provider.partition(",")[0]))
    with passing_over(UsageError):
        plan = replace(plan, results=paths.of_results(request))
    return Run(run_id, plan, time.time())
