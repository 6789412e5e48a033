"""What `cancel` and `sweep` do when the store cannot be used: end the bills, and say so."""

from __future__ import annotations

from collections.abc import Sequence

from podguard_entrypoint.errors import PodguardError

from ..exit_codes import EXIT_NO_POD, EXIT_NOT_GONE
from ..model import run_files
from ..model.run import Run
from ..model.store import Store
from ..pods.pod import Accounts
from ..supervisor import emergency, ownership
from ..supervisor.emergency import Swept
from ..system.database import StoreError
from .sweep import sweep


class BillsEndedError(PodguardError):
    """The store has failed, and this is what became of the pods."""

    def __init__(self, cause: StoreError, outcomes: Sequence[Swept]) -> None:
        actions = {outcome.action for outcome in outcomes}
        sentences = [f"{cause}.", *map(_describe, outcomes)]
        super().__init__(" ".join(sentences))
        self.exit_code = cause.exit_code
        if actions & {"failed", "stopped"}:
            self.exit_code = EXIT_NOT_GONE if "failed" in actions else EXIT_NO_POD


def cancel(cause: StoreError, prefix: str, *, discard: bool) -> PodguardError:
    runs = emergency.unfinished(prefix) if prefix else []
    if len({run.id if "-" in prefix else run.batch or run.id for run in runs}) != 1:
        return cause
    return _cancel(cause, runs, discard=discard, whole_batches="-" not in prefix)


def cancel_all(cause: StoreError, *, discard: bool) -> PodguardError:
    return _cancel(cause, emergency.unfinished(), discard=discard, whole_batches=True)


def _cancel(
    cause: StoreError, runs: list[Run], *, discard: bool, whole_batches: bool
) -> PodguardError:
    for batch_id in {run.batch for run in runs if run.batch and whole_batches}:
        run_files.note_cancel(batch_id, discard=discard)
    outcomes = [emergency.cancel(run, Accounts(), discard=discard) for run in runs]
    return BillsEndedError(cause, outcomes)


def report(cause: StoreError, prefix: str = "") -> PodguardError:
    """End the bills of pods that have neither an owner nor a running job, and say so."""
    outcomes = [
        Swept("spared", run.id, run.current.lease.pod_id, "its supervisor looks after it")
        if ownership.has_owner(run.id)
        else emergency.end_bill(run, Accounts())
        for run in emergency.unfinished(prefix)
        if run.current
    ]
    return BillsEndedError(cause, outcomes)


def sweep_or_stop(*, dry_run: bool = False) -> list[Swept]:
    """Sweep. Runs that no supervisor could take up have their pods stopped instead."""
    try:
        store = Store()
        if not dry_run and store.unfinished():
            store.prove_writable()
        return list(sweep(store, Accounts(), dry_run=dry_run))
    except StoreError as error:
        raise (error if dry_run else report(error)) from None


def _describe(outcome: Swept) -> str:
    pod = (
        f"Pod {outcome.pod} of run {outcome.run}"
        if outcome.pod
        else f"The pod of run {outcome.run}"
    )
    if outcome.action == "failed":
        return f"{pod} may still be billing ({outcome.message}); end it in the provider's console."
    if outcome.action == "stopped":
        return (
            f"{pod} is stopped and keeps its disk; once the store works again, `podguard attach "
            f"{outcome.run}` fetches the results."
        )
    if outcome.action == "spared":
        return f"{pod} is left alone: {outcome.message}. `podguard cancel {outcome.run}` stops it."
    return f"Run {outcome.run} has no pod left."
