"""What can be done with a run that exists: ask how it is, and reach into it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import TypeVar

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError

from ..model.attempt import Stage
from ..model.batch import Batch
from ..model.lease import LeaseState
from ..model.outcome import Outcome
from ..model.run import Run, RunState
from ..model.store import Store
from ..pods.channel import RetryingChannel
from ..pods.remote_command import RemoteCommand
from ..providers import keys
from ..supervisor import kept_pods, orders, ownership
from . import earlier_releases

Work = TypeVar("Work", bound=Run | Batch)

_BEFORE_THE_END = (
    LeaseState.CREATING,
    LeaseState.QUEUED,
    LeaseState.BOOTING,
    Stage.TAKING,
    Stage.WORKING,
)


def with_a_pod(store: Store) -> list[Run]:
    """Return the runs that have a pod or may get one, the oldest first."""
    runs = {run.id: run for run in (*store.unfinished(), *store.with_a_kept_pod())}
    return sorted(runs.values(), key=lambda run: run.created)


def named_or_only(store: Store, name: str | None, *, for_its_pod: bool = False) -> Run | Batch:
    """Return the run or batch with this name or, without one, the only one that is going on."""
    if name is not None:
        return store.find_run_or_batch(name, for_its_pod=for_its_pod)
    batches = {batch.id: batch for batch in store.unfinished_batches()}
    runs = [run for run in with_a_pod(store) if run.batch not in batches]
    going_on: list[Run | Batch] = [*runs, *batches.values()]
    return _only(going_on)


def for_its_pod(store: Store, name: str | None) -> Run:
    """The same, where a pod is meant."""
    return _only(with_a_pod(store)) if name is None else store.find(name, for_its_pod=True)


def _only(going_on: Sequence[Work]) -> Work:
    if not going_on:
        raise UsageError("no run is going on; `podguard ps --all` lists those that have ended")
    if going_on[1:]:
        names = (f"{e.id} ({e.request.name})" if e.request.name else e.id for e in going_on[:5])
        raise UsageError(f"{len(going_on)} runs are going on; name one: {', '.join(names)}")
    return going_on[0]


def listed(
    store: Store, named: Run | Batch | None, since: float | None, *, everything: bool
) -> tuple[list[Run], list[Batch]]:
    """Return the runs and batches that `ps` is asked for, the oldest first."""
    if named:
        return (store.jobs_of(named.id), [named]) if isinstance(named, Batch) else ([named], [])
    if since is not None:
        return _since(store, since), [b for b in store.batches() if (b.ended or math.inf) >= since]
    if everything:
        return store.all(), store.batches()
    return with_a_pod(store), store.unfinished_batches()


def _since(store: Store, moment: float) -> list[Run]:
    """Return the runs that had not ended by then, or still had a pod."""

    def last_moment(run: Run) -> float:
        stops = (each.until or 0 for lease in run.leases for each in lease.charges_of(run.id))
        return math.inf if run.ended is None or run.kept else max((run.ended, *stops))

    return [run for run in store.all() if last_moment(run) >= moment]


def status_of(store: Store, run: Run) -> str:
    """Say what a run is doing, for people."""
    if run.release and not run.kept:
        return f"of release {run.release}; see `podguard attach`"
    if run.kept and run.conclusion:
        idle = durations.show(run.kept.idle_seconds(time.time()))
        return f"{run.conclusion.outcome}; kept, idle for {idle}"
    if run.state is not RunState.ACTIVE and run.conclusion:
        is_usual = run.request.is_dev and run.conclusion.outcome is Outcome.IDLE
        return "ended when idle" if is_usual else run.conclusion.outcome
    if not ownership.has_owner(run.id):
        return "unwatched"
    return store.status(run.id)[1].partition(":")[0].lower() or "starting"


def status_of_batch(store: Store, batch: Batch) -> str:
    if batch.state is RunState.ENDED and batch.conclusion:
        return batch.conclusion.outcome
    done = [*store.states_of_jobs(batch.id).values()].count(RunState.ENDED)
    return f"{state_of_batch(batch)}; {done} of {batch.variations.count} jobs done"


def state_of_batch(batch: Batch) -> str:
    if batch.state is not RunState.ACTIVE:
        return batch.state
    return "running" if ownership.has_owner(batch.id) else "unwatched"


def state_of(run: Run) -> str:
    """Say what a run is doing in one of a closed set of words, for programs."""
    attempt = run.current
    if run.state is not RunState.ACTIVE:
        return "kept" if run.kept else run.state
    if not ownership.has_owner(run.id):
        return "unwatched"
    if attempt is None:
        return "ending" if run.kept else "waiting"
    if attempt.phase is Stage.OPEN_TO_EXEC:
        return "kept"
    if attempt.phase in _BEFORE_THE_END:
        return "running" if attempt.job_started else "starting"
    return "ending"


def agent_of(run: Run, *, to_write: bool = False) -> RetryingChannel:
    """Return the way into a run's pod, running or kept. What is written there will come home."""
    earlier_releases.refuse(run)
    if to_write and run.kept and run.state is RunState.ENDED:
        run = kept_pods.enter(Store(), run.id)
    attempt = run.current or run.kept
    if attempt is None or attempt.lease.state not in (LeaseState.READY, LeaseState.KEPT):
        is_coming = run.state is RunState.ACTIVE and not (attempt and attempt.job_started)
        hint = " yet" if is_coming else "; --keep or --keep-on-failure keeps one after the job"
        raise UsageError(f"run {run.id} has no running pod{hint}")
    return RetryingChannel(attempt.lease, run.agent_path)


def refuse_the_account_key(command: Sequence[str]) -> None:
    if keys.is_among(command):
        raise UsageError("the command holds your account key, which must not enter a pod")


def command_in(run: Run, command: Sequence[str]) -> RemoteCommand:
    """Prepare a command for a run's pod, with the job's folder and variables."""
    refuse_the_account_key(command)
    channel = agent_of(run, to_write=True)
    return RemoteCommand(
        channel, orders.job_of(run, run.main_attempts[-1])._replace(command=[*command])
    )
