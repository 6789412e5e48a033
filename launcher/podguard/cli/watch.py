"""Watches a run or batch from the terminal, and turns Ctrl-C into a request to cancel it."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable, Sequence

from .. import providers
from ..model.batch import Batch
from ..model.run import Run, RunState
from ..model.store import Store
from ..service import watchers, without_store
from ..service.job_views import JobViews
from ..supervisor import ownership
from ..system.database import StoreError
from .display import progress, summary
from .display.console import print_json

_LONG_JOB = 3600
_TIME_TO_NOTIFY = 45
_REPLIES = (
    "Ending the job, then collecting what there is. Press Ctrl-C again to kill the job.",
    "Killing the job. Press Ctrl-C again to stop watching; the pod will still be deleted.",
)
_REPLIES_FOR_A_BATCH = (
    "Ending the jobs, then collecting what there is. Press Ctrl-C again to kill them.",
    "Killing the jobs. Press Ctrl-C again to stop watching; the pods will still be deleted.",
)


def watch(
    store: Store,
    run: Run | Batch,
    *,
    as_json: bool,
    on_start: Callable[[], int] | None = None,
    notes: Sequence[str] = (),
    only_watches: bool = False,
) -> int:
    """Return the run's exit code or, as soon as its job starts, that of `on_start`.

    With `only_watches`, Ctrl-C leaves the run alone.
    """
    received: list[int] = []
    for number in (signal.SIGTERM,) if only_watches else (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda n, _: received.append(n))
    try:
        return _watch(store, run, received, as_json=as_json, on_start=on_start, notes=notes)
    except KeyboardInterrupt:
        again = (
            f"`podguard attach {run.id}` watches it again, and `podguard cancel {run.id}` ends it"
        )
        print(f"podguard: stopped watching, and the run goes on. {again}.", file=sys.stderr)
        return 128 + signal.SIGINT
    except StoreError as error:
        if received:
            raise without_store.cancel(error, run.id, discard=False) from None
        raise without_store.report(error, run.id) from None


def _watch(
    store: Store,
    run: Run | Batch,
    received: list[int],
    *,
    as_json: bool,
    on_start: Callable[[], int] | None,
    notes: Sequence[str],
) -> int:
    view = progress.view_for(run, as_json=as_json)
    watcher = watchers.watcher(store, run, view, JobViews(view), resume=True)
    replies = _REPLIES_FOR_A_BATCH if isinstance(run, Batch) else _REPLIES
    handled: list[int] = []

    def is_done() -> bool:
        for number in received[len(handled) : len(_REPLIES)]:
            store.request_cancel(run.id, number)
            view.note(replies[len(handled)])
            handled.append(number)
        return len(received) > len(_REPLIES)

    def detaches_at(event: str) -> bool:
        return bool(on_start) and event == "job-started" and not received

    for note in (*notes, f"{'Batch' if isinstance(run, Batch) else 'Run'} {run.id}."):
        view.note(note)
    if watcher.follow(is_done, up_to=detaches_at) and on_start:
        return on_start()
    run = _once_notified(store, run)
    if as_json:
        print_json(watchers.report(store, run))
    if run.state is RunState.ACTIVE or not run.conclusion:
        return 128 + received[0] if received else 0
    if isinstance(run, Batch) and not as_json:
        print(summary.closing_words_of_batch(run, store.jobs_of(run.id)), file=sys.stderr)
    elif isinstance(run, Run) and not as_json:
        print(summary.closing_words(run), file=sys.stderr)
    return run.conclusion.exit_code


def detach(store: Store, run: Run | Batch, *, as_json: bool) -> int:
    if as_json:
        print_json(watchers.report(store, store.find_run_or_batch(run.id)))
    else:
        progress.view_for(run, as_json=False).note(_how_to_come_back(run))
        print(run.id)
    return 0


def _once_notified(store: Store, run: Run | Batch) -> Run | Batch:
    """Wait for the notification, since a CI job may take the supervisor down when we exit."""
    deadline = time.monotonic() + _TIME_TO_NOTIFY
    while True:
        run = store.find_run_or_batch(run.id)
        is_due = run.state is not RunState.ACTIVE and run.announced != run.conclusion
        if not (is_due and run.request.notify):
            return run
        if time.monotonic() > deadline or not ownership.has_owner(run.id):
            return run
        time.sleep(0.05)


def _how_to_come_back(run: Run | Batch) -> str:
    if isinstance(run, Batch):
        return (
            f"Detached. `podguard attach {run.id}` watches it again. Its jobs are started from "
            "this machine, so leave that running."
        )
    text = f"Detached. `podguard attach {run.id}` watches it again; results "
    if run.bucket_folder:
        return f"{text}go to {run.bucket_folder} either way."
    text += "come home either way."
    plan = run.plan
    could_use_a_volume = providers.capabilities(run.endpoint).has_volumes and not plan.terms.volume
    if plan.timeout > _LONG_JOB and could_use_a_volume:
        text += " For a long job use --volume or a bucket, so that its results outlast this pod."
    return text
