"""Pods that no lease accounts for: late ones after an unclear create, and any that came back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from podguard_entrypoint.errors import PodguardError

from ..model.lease import Lease, LeaseState
from ..providers.provider import Pod, Provider
from ..system import trace
from ..system.safeguards import safeguard
from .pod import Accounts, Holder


def delete_late_pods(leases: Sequence[Lease], accounts: Accounts, holder: Holder) -> Iterator[str]:
    """Delete the pods that came of a create which seemed to have failed, and yield their ids.

    A name is no longer looked for once a list that was made after its time was up lacks it.
    """
    awaited = [lease for lease in leases if lease.late_pod_until is not None]
    for endpoint in dict.fromkeys(lease.endpoint for lease in awaited):
        now = accounts.clock.now()
        by_name = {lease.name: lease for lease in awaited if lease.endpoint == endpoint}
        try:
            provider = accounts.to(endpoint)
            late = [pod for pod in provider.pods(as_a_poll=True) if pod.name in by_name]
            for pod in late:
                provider.delete(pod.id)
                yield pod.id
        except PodguardError as error:
            trace.note_error(error)
            continue
        for name in by_name.keys() - {pod.name for pod in late}:
            by_name[name].is_unconfirmed = False
            if now >= (by_name[name].late_pod_until or 0):
                by_name[name].late_pod_until = None
                holder.save()


@safeguard("only our own pods")
def find(provider: Provider, leases: Sequence[Lease]) -> list[tuple[Pod, Lease]]:
    """Return the pods that bear the whole name of a lease that is gone. No other pod is ours."""
    gone = {lease.name: lease for lease in leases if lease.state is LeaseState.GONE}
    return [(pod, gone[pod.name]) for pod in provider.pods() if pod.name in gone]
