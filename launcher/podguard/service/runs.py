"""What can be done with a run that exists: ask how it is, and reach into it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError

from ..model.attempt import Stage
from ..model.batch import Batch
from ..model.lease import LeaseState
from ..model.run import Run, RunState
from ..model.store import Store
from ..pods.channel import RetryingChannel
from ..pods.remote_command import RemoteCommand
from ..providers import keys
from ..supervisor import kept_pods, orders, ownership
from . import earlier_releases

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
        return run.conclusion.outcome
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


def command_in(run: Run, command: Sequence[str]) -> RemoteCommand:
    """Prepare a command for a run's pod, with the job's folder and variables."""
    if keys.is_among(command):
        raise UsageError("the command holds your account key, which must not enter a pod")
    channel = agent_of(run, to_write=True)
    return RemoteCommand(channel, orders.job_of(run, run.attempts[-1])._replace(command=[*command]))
