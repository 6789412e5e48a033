"""Finds what was left behind: runs without an owner, and our pods that no run accounts for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from podguard_entrypoint.errors import PodguardError

from .. import providers
from ..model.lease import Lease, LeaseState
from ..model.offer import Endpoint
from ..model.run import Run, RunState
from ..model.store import Store
from ..pods import orphans
from ..pods.pod import Accounts, NoStore, UnconfirmedError
from ..pods.release import release
from ..supervisor import kept_pods, ownership
from ..supervisor.emergency import Swept
from ..system import home, trace
from . import earlier_releases

_SHARE_OF_TIMEOUT = 1 / 8  # another sweep may follow within the minute
_RECENT = 30 * 86400


def sweep(store: Store, accounts: Accounts, *, dry_run: bool = False) -> Iterator[Swept]:
    """Delete orphaned pods and resume runs without an owner, and yield what was done.

    A pod is ours only if its whole name is in this machine's store.
    """
    runs, now = store.all(), accounts.clock.now()
    wanted = (run for run in runs if _may_have_a_pod(run) or now - run.created < _RECENT)
    sweeper = _Sweeper(store, accounts, dry_run)
    yield from sweeper.resume_batches()
    for endpoint in dict.fromkeys(e for run in wanted for e in _endpoints_to_ask(run)):
        own = [run for run in runs if endpoint in _endpoints_of(run)]
        try:
            yield from sweeper.sweep(endpoint, own)
        except PodguardError as error:
            if any(_is_in_doubt(run, endpoint) for run in own):  # otherwise it is no news
                yield Swept("unchecked", None, None, f"{endpoint.label}: {error}")


def _may_have_a_pod(run: Run) -> bool:
    return run.state is not RunState.ENDED or run.kept is not None


def _is_in_doubt(run: Run, endpoint: Endpoint) -> bool:
    """Whether a run may have a pod at this provider."""
    is_awaited = any(lease.late_pod_until for lease in run.leases if lease.endpoint == endpoint)
    return is_awaited or (_may_have_a_pod(run) and run.endpoint == endpoint)


def _endpoints_of(run: Run) -> list[Endpoint]:
    return [*run.plan.endpoints, *(lease.endpoint for lease in run.leases)]


def _endpoints_to_ask(run: Run) -> list[Endpoint]:
    """Return where a run may still have pods.

    An ended run on the simulator is not worth starting one for: its pods ended with it. Nor
    is it worth a login to a machine, where no pod comes back.
    """
    if _may_have_a_pod(run):
        return [each for each in _endpoints_of(run) if not _is_a_bystander(run, each)]
    endpoints = (each.endpoint for each in run.leases if not _is_a_bystander(run, each.endpoint))
    return [each for each in endpoints if not providers.is_simulated(each)]


def _is_a_bystander(run: Run, endpoint: Endpoint) -> bool:
    return providers.capabilities(endpoint).is_a_machine and not _is_in_doubt(run, endpoint)


@dataclass
class _Sweeper:
    store: Store
    accounts: Accounts
    dry_run: bool

    def sweep(self, endpoint: Endpoint, runs: list[Run]) -> Iterator[Swept]:
        provider = self.accounts.to(endpoint)
        for run in runs:
            if run.state is not RunState.ENDED and run.endpoint == endpoint:
                yield self._unfinished(run)
            elif run.kept and run.endpoint == endpoint:
                yield self._kept(run, run.kept.lease)
        for pod, lease in orphans.find(provider, [lease for run in runs for lease in run.leases]):
            yield self._delete(replace(lease, pod_id=pod.id, key_id=provider.key_id, seen=True))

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
            return earlier_releases.sweep(run, self.accounts, dry_run=self.dry_run)
        if run.state is RunState.HELD and lease and lease.state is LeaseState.STOPPED:
            return Swept("spared", run.id, pod, f"it holds results; see `podguard attach {run.id}`")
        swept = Swept("resumed", run.id, pod, "its run had no owner")
        doomed = (each.lease for each in run.open_attempts if each.phase is LeaseState.DELETING)
        if fates := [*map(self._delete, doomed)]:
            swept = min(fates, key=lambda fate: fate.action != "failed")
        if not self.dry_run and swept.action != "failed":
            ownership.reopen(self.store, run.id, may_start_pod=False)
            ownership.start_supervisor(run)
        return swept

    def _kept(self, run: Run, lease: Lease) -> Swept:
        if lease.can_be_taken(self.accounts.clock.now()) or kept_pods.is_in_use(run, self.accounts):
            return Swept("spared", lease.payer, lease.pod_id, "it is kept for the next run")
        try:
            if not self.dry_run:
                kept_pods.delete(self.store, lease.payer, self.accounts)
        except UnconfirmedError as problem:
            return Swept("failed", lease.payer, lease.pod_id, str(problem))
        if self.store.status(run.id)[0] is RunState.HELD:
            return self._unfinished(self.store.find(run.id))
        return Swept("deleted", lease.payer, lease.pod_id, "it was kept, and its time is up")

    def _delete(self, lease: Lease) -> Swept:
        if self.dry_run:
            return Swept("deleted", lease.payer, lease.pod_id, "it is an orphan")
        holder = NoStore(self.store.may_discard(lease.payer))
        try:
            pod = self.accounts.pod(lease, holder)
            with trace.recording(home.folder("runs", lease.payer) / trace.FILE):
                release(pod, None, keep_disk=False, seconds=pod.timeouts.delete * _SHARE_OF_TIMEOUT)
        except UnconfirmedError as problem:
            return Swept("failed", lease.payer, lease.pod_id, str(problem))
        return Swept("deleted", lease.payer, lease.pod_id, "it was an orphan")
