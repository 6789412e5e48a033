"""Ends a pod's bill while the store cannot be used, as on a full disk.

Nothing can be recorded then, so nothing is done that would need to be: a pod whose job may have
started is stopped and not deleted, and the run is taken up again as after any other stop.
"""

from __future__ import annotations

import contextlib
import copy
import signal
from dataclasses import replace

from podguard_entrypoint.agent import protocol
from podguard_entrypoint.agent.protocol import Status
from podguard_entrypoint.errors import PodguardError

from ..agent_client.channel import AgentError, Channel, UnreachableError
from ..agent_client.pod_tree import listing_of
from ..leases import orphans
from ..leases.pod import OTHER_KEY, Connections, LeasedPod, NoStore
from ..plumbing.database import StoreError
from ..providers.base import Pod, PodState
from ..providers.errors import NotNowError, ProviderError
from ..records import run_files
from ..records.attempt import Attempt, ResultState, Stage, Unfinished
from ..records.run import Run
from ..records.store import Cancellation, Store, unfinished_before_migration
from .permissions import Reach, may_delete
from .swept import Swept

NO_POD = "it has no pod"
_ASKING = 3
"""For so many pauses an agent is asked again, since a proxy drops a request now and then."""


def unfinished(prefix: str = "") -> list[Run]:
    """Return the unfinished runs from the store if it can be read, else from their files."""
    with contextlib.suppress(StoreError):
        return [run for run in Store().unfinished() if run.id.startswith(prefix)]
    unmigrated = [run for run in unfinished_before_migration() if run.id.startswith(prefix)]
    return [*{run.id: run for run in (*run_files.load(prefix), *unmigrated)}.values()]


def cancel(run: Run, connections: Connections, *, discard: bool) -> Swept:
    run_files.note_cancel(run.id, discard=discard)
    return end_bill(run, connections, Cancellation(signal.SIGTERM, 1, discard))


def end_bill(run: Run, connections: Connections, cancellation: Cancellation | None = None) -> Swept:
    """Stop or delete the run's pod, unless its job is running and nobody has cancelled it.

    A `cancellation` counts even where the disk could not take a note of it.
    """
    run = copy.deepcopy(run)  # what is learnt here cannot be stored, so the caller must not know it
    attempt = run.current
    if noted := run_files.noted_cancel(run.id):
        cancellation = Cancellation(
            noted[0], 1, noted[1] or bool(cancellation and cancellation.discard)
        )
    holder = NoStore(bool(cancellation and cancellation.discard))
    try:
        list(orphans.delete_late_pods(run.leases, connections, holder))
        if attempt is None:
            return Swept("spared", run.id, None, NO_POD)
        pod = connections.pod(attempt.lease, holder)
    except PodguardError as error:
        return Swept("failed", run.id, attempt.lease.pod_id if attempt else None, str(error))
    problem = "it is still running"
    for _ in pod.tries(pod.timeouts.delete):
        try:
            if outcome := _try_to_end(run, attempt, pod, cancellation):
                return outcome
        except ProviderError as error:
            problem = str(error)
    return Swept("failed", run.id, pod.lease.pod_id, problem)


def _try_to_end(
    run: Run, attempt: Attempt, pod: LeasedPod, cancellation: Cancellation | None
) -> Swept | None:
    """Return what has become of the pod, or None if that is to be asked again."""
    found = pod.look(urgent=True)
    if found is None:
        if not pod.has_same_key:
            return Swept("failed", run.id, pod.lease.pod_id, OTHER_KEY)
        is_gone = pod.absence_is_certain()
        return Swept("deleted", run.id, pod.lease.pod_id, "it is gone") if is_gone else None
    # Our record may lack the job's start, so it counts only where the agent bears it out.
    assumed = replace(attempt, results=ResultState.PENDING)
    channel = Channel(pod.lease, run.agent_path)
    if not may_delete(assumed, run.spec, cancellation):
        if found.state is PodState.STOPPED:
            return Swept("stopped", run.id, found.id, "it keeps its disk, which goes on billing")
        status = _status(channel, pod)
        if not cancellation and _job_runs(run, attempt, found, status, pod.clock.now()):
            return Swept("spared", run.id, found.id, "its job runs, and it will stop itself")
        if status and status.job_age is None:
            assumed = attempt
    if not may_delete(assumed, run.spec, cancellation):
        try:
            _stop(pod, found, channel)
            return None
        except NotNowError:
            if not may_delete(assumed, run.spec, cancellation, Reach.UNSTOPPABLE):
                raise
    pod.provider.delete(found.id)
    return None


def _status(channel: Channel, pod: LeasedPod) -> Status | None:
    for _ in pod.tries(_ASKING * pod.timeouts.retry):
        with contextlib.suppress(UnreachableError, AgentError):
            return channel.status()
    return None


def _job_runs(run: Run, attempt: Attempt, pod: Pod, status: Status | None, now: float) -> bool:
    """Whether the job counts as running.

    Without the agent's word, the job may be running behind a broken proxy, and gets its time.
    """
    if status:
        return bool(status.phase == protocol.AgentPhase.RUNNING)
    job = attempt.job
    has_time = isinstance(job, Unfinished) and now - job.started < run.spec.limits.timeout
    return attempt.phase is Stage.WORKING and has_time and pod.state is not PodState.DEAD


def _stop(pod: LeasedPod, found: Pod, channel: Channel) -> None:
    # The first release's agent lacks this listing, and answers with one that has no total.
    with contextlib.suppress(UnreachableError, AgentError, TypeError):
        listing_of(channel, "moved-to-volume")
    pod.provider.stop(found.id)
