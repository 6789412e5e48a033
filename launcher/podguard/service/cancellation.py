"""Ends runs and batches, and deletes the pods that they keep."""

from __future__ import annotations

import signal
from collections.abc import Iterator

from podguard_entrypoint.errors import PodguardError

from ..exit_codes import EXIT_NO_POD, EXIT_NOT_GONE
from ..model.batch import Batch
from ..model.run import Run, RunState
from ..model.store import NoSuchRunError, Store
from ..pods.pod import Accounts, UnconfirmedError
from ..pods.release import not_confirmed_gone
from ..supervisor import kept_pods
from ..system.database import StoreError
from . import earlier_releases, runs, watchers, without_store
from .watchers import View

_FATES = {"stopped": "is stopped", "failed": "is not confirmed gone"}


class KeptPodNotGoneError(PodguardError):
    exit_code = EXIT_NOT_GONE


def cancel(prefix: str, view: View, *, discard: bool) -> Run | Batch:
    """End a run or batch, delete any pod that it keeps, and return it once it has come to rest.

    If the store fails, the pods' bills are still ended, and the error says how.
    """
    try:
        store = Store()
        work = _named(store, prefix)
        if work.state is not RunState.ENDED:
            store.request_cancel(work.id, signal.SIGTERM, discard=discard)
        return _see_to_its_end(store, work, view, discard=discard)
    except StoreError as error:
        raise without_store.cancel(error, prefix, discard=discard) from None


def cancel_all(view: View, *, discard: bool) -> Iterator[Run | Batch | PodguardError]:
    """Cancel all at once, and yield each, or what went wrong with it, as it comes to rest."""
    try:
        store = Store()
        batches = {batch.id: batch for batch in store.unfinished_batches()}
        others = [run for run in runs.with_a_pod(store) if run.batch not in batches]
        others.sort(key=lambda run: run.kept is None)  # a kept pod is quickly deleted
        everything: list[Run | Batch] = [*others, *batches.values()]
        for work in everything:
            if work.state is not RunState.ENDED:
                store.request_cancel(work.id, signal.SIGTERM, discard=discard)
    except StoreError as error:
        raise without_store.cancel_all(error, discard=discard) from None
    for work in everything:
        try:
            yield _see_to_its_end(store, work, view, discard=discard)
        except StoreError as error:
            yield without_store.cancel(error, work.id, discard=discard)
        except PodguardError as error:
            yield error


def _named(store: Store, text: str) -> Run | Batch:
    """The id of the pod that a run works on, or keeps, stands for that run."""
    try:
        return store.find_run_or_batch(text, for_its_pod=True)
    except NoSuchRunError:
        for run in runs.with_a_pod(store):
            own = run.current or run.kept
            if own and own.lease.pod_id == text and own.outlived_by is None:
                return run
        raise


def _see_to_its_end(store: Store, work: Run | Batch, view: View, *, discard: bool) -> Run | Batch:
    if work.release:
        _cancel_for_an_earlier_release(work, discard=discard)
    elif work.state is not RunState.ENDED:
        watchers.watcher(store, watchers.reopen(store, work), view).follow()
    for run in (run for run in store.with_a_kept_pod() if work.id in (run.id, run.batch)):
        try:
            kept_pods.delete(store, run.id, Accounts(), discard=discard)
        except UnconfirmedError as problem:
            lease = run.main_attempts[-1].lease
            text = f"pod {lease.pod_id} of run {run.id} {not_confirmed_gone(lease)}"
            raise KeptPodNotGoneError(f"{text}: {problem}; run `podguard sweep`") from None
    # Opening the store drops an earlier release's tables, with their secrets, after its last run.
    return Store().find_run_or_batch(work.id)


def _cancel_for_an_earlier_release(work: Run | Batch, *, discard: bool) -> None:
    accounts = Accounts()
    if remaining := earlier_releases.cancel(work, accounts, discard=discard):
        fates = (f"pod {each.pod} {_FATES[each.action]} ({each.message})" for each in remaining)
        error = PodguardError(f"{', '.join(fates)}, since {earlier_releases.advice(work)}")
        is_billing = any(each.action == "failed" for each in remaining)
        error.exit_code = EXIT_NOT_GONE if is_billing else EXIT_NO_POD
        raise error
