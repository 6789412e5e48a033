"""Finds what was left behind: runs without an owner, and our pods that no run accounts for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from podguard_entrypoint.errors import PodguardError

from .. import providers
from ..leases import orphans
from ..leases.pod import Connections, NoStore, UnconfirmedError
from ..providers.registration import Endpoint
from ..records.lease import Lease, LeaseState
from ..records.run import Run, RunState
from ..records.store import Store
from . import earlier_releases, kept_pods, ownership
from .swept import Swept

_RECENT = 30 * 86400


def sweep(store: Store, connections: Connections, *, dry_run: bool = False) -> Iterator[Swept]:
    """Delete orphaned pods and resume runs without an owner, and yield what was done.

    A pod is ours only if its whole name is in this machine's store.
    """
    runs, now = store.all(), connections.clock.now()
    wanted = (run for run in runs if _may_have_a_pod(run) or now - run.created < _RECENT)
    sweeper = _Sweeper(store, connections, dry_run)
    yield from sweeper.resume_batches()
    for endpoint in dict.fromkeys(e for run in wanted for e in _endpoints_to_ask(run)):
        own = [run for run in runs if endpoint in _endpoints_of(run)]
        try:
            yield from sweeper.sweep(endpoint, own)
        except PodguardError as error:
            if any(_is_in_doubt(run, endpoint) for run in own):  # otherwise it is no news
                yield Swept("unchecked", None, None, f"{endpoint.name}: {error}")


def _may_have_a_pod(run: Run) -> bool:
    return run.state is not RunState.ENDED or run.kept is not None


def _is_in_doubt(run: Run, endpoint: Endpoint) -> bool:
    """Whether a run may have a pod at this provider."""
    is_awaited = any(lease.late_pod_until for lease in run.leases if lease.endpoint == endpoint)
    return is_awaited or (_may_have_a_pod(run) and run.endpoint == endpoint)


def _endpoints_of(run: Run) -> list[Endpoint]:
    return [*run.spec.endpoints, *(lease.endpoint for lease in run.leases)]


def _endpoints_to_ask(run: Run) -> list[Endpoint]:
    """Return where a run may still have pods.

    An ended run on the simulator is not worth starting one for: its pods ended with it.
    """
    if _may_have_a_pod(run):
        return _endpoints_of(run)
    return [lease.endpoint for lease in run.leases if not providers.is_simulated(lease.endpoint)]


@dataclass
class _Sweeper:
    store: Store
    connections: Connections
    dry_run: bool

    def sweep(self, endpoint: Endpoint, runs: list[Run]) -> Iterator[Swept]:
        provider = self.connections.to(endpoint)
        for run in runs:
            if run.state is not RunState.ENDED and run.endpoint == endpoint:
                yield self._unfinished(run)
            elif run.kept and run.endpoint == endpoint:
                yield self._kept(run, run.kept.lease)
        for pod, lease in orphans.find(provider, [lease for run in runs for lease in run.leases]):
            yield self._delete(replace(lease, pod_id=pod.id, key_id=provider.key_id))

    def resume_batches(self) -> Iterator[Swept]:
        for batch in self.store.batches():
            is_untold = batch.state is RunState.ENDED and batch.announced != batch.conclusion
            is_due = (batch.state is RunState.ACTIVE or is_untold) and not batch.release
            if is_due and not ownership.has_owner(batch.id):
                try:
                    if not self.dry_run:
                        ownership.start_supervisor(batch)
                    yield Swept("resumed", batch.id, None, "its batch had no owner")
                except PodguardError as error:
                    yield Swept("unchecked", batch.id, None, f"{batch.endpoint.name}: {error}")

    def _unfinished(self, run: Run) -> Swept:
        lease = run.current.lease if run.current else None
        pod = lease.pod_id if lease else None
        if ownership.has_owner(run.id):
            return Swept("spared", run.id, pod, "its run is live")
        if run.release:
            return earlier_releases.sweep(run, self.connections, dry_run=self.dry_run)
        if run.state is RunState.HELD and lease and lease.state is LeaseState.STOPPED:
            return Swept("spared", run.id, pod, f"it holds results; see `podguard attach {run.id}`")
        swept = Swept("resumed", run.id, pod, "its run had no owner")
        if lease and lease.state is LeaseState.DELETING:
            swept = self._delete(lease)
        if not self.dry_run and swept.action != "failed":
            ownership.reopen(self.store, run.id, may_start_pod=False)
            ownership.start_supervisor(run)
        return swept

    def _kept(self, run: Run, lease: Lease) -> Swept:
        if self.connections.clock.now() < (lease.kept_until or 0) or kept_pods.is_in_use(
            run, self.connections
        ):
            return Swept("spared", lease.holder, lease.pod_id, "it is kept for the next run")
        try:
            if not self.dry_run:
                kept_pods.delete(self.store, lease.holder, self.connections)
        except UnconfirmedError as problem:
            return Swept("failed", lease.holder, lease.pod_id, str(problem))
        if self.store.status(run.id)[0] is RunState.HELD:
            return self._unfinished(self.store.find(run.id))
        return Swept("deleted", lease.holder, lease.pod_id, "it was kept, and its time is up")

    def _delete(self, lease: Lease) -> Swept:
        if self.dry_run:
            return Swept("deleted", lease.holder, lease.pod_id, "it is an orphan")
        holder = NoStore(self.store.may_discard(lease.holder))
        try:
            orphans.delete(self.connections.pod(lease, holder))
        except UnconfirmedError as problem:
            return Swept("failed", lease.holder, lease.pod_id, str(problem))
        return Swept("deleted", lease.holder, lease.pod_id, "it was an orphan")
