"""Ends a pod's bill while the store cannot be used, as on a full disk.

Nothing can be recorded then, so nothing is done that would need to be: a pod whose job may have
started is stopped and not deleted, and the run is taken up again as after any other stop.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Literal

from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.protocol.messages import AgentPhase, Status

from ..model import run_files
from ..model.attempt import Attempt, Stage, Unfinished
from ..model.run import Run
from ..model.store import Cancellation, Store, unfinished_before_migration
from ..pods import orphans
from ..pods.channel import AgentError, Channel, UnreachableError
from ..pods.pod import OTHER_KEY, Accounts, LeasedPod, NoStore, UnconfirmedError
from ..pods.release import release
from ..providers.errors import ProviderError
from ..providers.provider import Pod, PodState
from ..system import documents, trace
from ..system.database import StoreError
from ..system.safeguards import safeguard
from ..system.trace import passing_over
from . import events
from .permissions import Reach, may_delete
from .transitions import transition

_ASKING = 3
"""For so many pauses an agent is asked again, since a proxy drops a request now and then."""


@dataclass(frozen=True)
class Swept:
    """What was done about one pod or run that nobody was looking after."""

    action: Literal["deleted", "stopped", "resumed", "spared", "failed", "unchecked"]
    run: str | None
    pod: str | None
    message: str


def unfinished(prefix: str = "") -> list[Run]:
    """Return the unfinished runs from the store if it can be read, else from their files."""
    with passing_over(StoreError):
        return [run for run in Store().unfinished() if run.id.startswith(prefix)]
    unmigrated = [run for run in unfinished_before_migration() if run.id.startswith(prefix)]
    return [*{run.id: run for run in (*run_files.load(prefix), *unmigrated)}.values()]


def cancel(run: Run, accounts: Accounts, *, discard: bool) -> Swept:
    run_files.note_cancel(run.id, discard=discard)
    return end_bill(run, accounts, Cancellation(signal.SIGTERM, 1, discard))


@safeguard("a bill ends without the store")
def end_bill(run: Run, accounts: Accounts, cancellation: Cancellation | None = None) -> Swept:
    """Stop or delete the run's pods, unless its job is running and nobody has cancelled it.

    A `cancellation` counts even where the disk could not take a note of it.
    """
    # What is learnt here cannot be stored, so it goes into a copy.
    run = documents.from_document(Run, documents.to_document(run))
    if noted := run_files.noted_cancel(run.id):
        discard = noted[1] or bool(cancellation and cancellation.discard)
        cancellation = Cancellation(noted[0], 1, discard)
    holder, fates = NoStore(bool(cancellation and cancellation.discard)), []
    with trace.recording(run.log_path):
        list(orphans.delete_late_pods(run.leases, accounts, holder))
        for attempt in run.open_attempts:
            try:
                fates.append(
                    _end_bill(run, attempt, accounts.pod(attempt.lease, holder), cancellation)
                )
            except (UnconfirmedError, PodguardError) as problem:
                fates.append(Swept("failed", run.id, attempt.lease.pod_id, str(problem)))
            trace.note("without-the-store", action=fates[-1].action, text=fates[-1].message)
    worst_first = ("failed", "stopped", "spared", "deleted")
    nothing = Swept("deleted", run.id, None, "it has no pod")
    return min(fates, key=lambda fate: worst_first.index(fate.action), default=nothing)


def _end_bill(
    run: Run, attempt: Attempt, pod: LeasedPod, cancellation: Cancellation | None
) -> Swept:
    plan, found = run.plan, _find(pod)
    gone = Swept("deleted", run.id, pod.lease.pod_id, "it is gone")
    stopped = Swept("stopped", run.id, pod.lease.pod_id, "it keeps its disk, which goes on billing")
    if pod.provider.capabilities.is_free:
        stopped = Swept("stopped", run.id, pod.lease.pod_id, "it keeps its folder")
    if found is None:
        return gone
    # Our record may lack the job's start, so it counts only where the agent bears it out.
    assumed = transition(attempt, events.JobStarted(pod.clock.now()), plan).attempt
    channel = Channel(pod.lease, run.agent_path)
    if not may_delete(assumed, plan, cancellation):
        if found.state is PodState.STOPPED:
            return stopped
        status = _status(channel, pod)
        if not cancellation and _job_runs(run, attempt, found, status, pod.clock.now()):
            return Swept("spared", run.id, found.id, "its job runs, and it will stop itself")
        if found.state is PodState.QUEUED or (status and status.job_age is None):
            assumed = attempt
    if not may_delete(assumed, plan, cancellation):
        try:
            return stopped if release(pod, channel, keep_disk=True) else gone
        except UnconfirmedError:
            if not may_delete(assumed, plan, cancellation, Reach.UNSTOPPABLE):
                raise
    release(pod, channel, keep_disk=False)
    return gone


def _find(pod: LeasedPod) -> Pod | None:
    """Return the pod, or None once it is certain that there is none. Raises UnconfirmedError."""
    problem = "it is still running"
    for _ in pod.tries(pod.timeouts.delete):
        try:
            if found := pod.look(urgent=True):
                pod.lease.pod_id = found.id
                return found
        except ProviderError as error:
            problem = str(error)
            continue
        if not pod.has_same_key:
            raise UnconfirmedError(OTHER_KEY)
        if pod.absence_is_certain():
            return None
    raise UnconfirmedError(problem)


def _status(channel: Channel, pod: LeasedPod) -> Status | None:
    for _ in pod.tries(_ASKING * pod.timeouts.retry):
        with passing_over(UnreachableError, AgentError):
            return channel.status()
    return None


def _job_runs(run: Run, attempt: Attempt, pod: Pod, status: Status | None, now: float) -> bool:
    """Whether the job counts as running.

    Without the agent's word, the job may be running behind a broken proxy, and gets its time.
    """
    if status:
        return bool(status.phase == AgentPhase.RUNNING)
    job = attempt.job
    has_time = isinstance(job, Unfinished) and now - job.started < run.plan.timeout
    return attempt.phase is Stage.WORKING and has_time and pod.state is not PodState.DEAD
