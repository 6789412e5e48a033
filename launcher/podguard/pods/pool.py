"""The pool: pods that wait for another run. Such a lease has no holder, and anybody may change it.

Each change is one conditional update of the store, so of two processes that reach for a pod, one
gets it. The other's call returns False, and its copy of the lease is then of no more use.
"""

from __future__ import annotations

from ..model.lease import Charge, Lease, LeaseState
from ..model.run import Run
from ..model.store import Store
from .channel import Channel
from .pod import LeasedPod
from .release import release


def put(lease: Lease, now: float) -> None:
    """Give up a lease whose agent has agreed to wait, with its holder's next save."""
    lease.move(LeaseState.KEPT)
    lease.stop_billing(now)
    lease.bill.append(Charge(lease.payer, now, is_idle=True, ends_by=lease.kept_until))
    lease.holder = None


def take(store: Store, lease: Lease, taker: Run, now: float) -> bool:
    """Make a run the holder, who pays from now on. The run's last attempt must have this lease."""
    is_the_next_run = taker.id != lease.payer
    lease.stop_billing(now)
    lease.move(LeaseState.READY)
    lease.holder = taker.id
    lease.start_billing(now)
    if is_the_next_run:
        lease.kept_until, lease.was_entered = None, False
    return store.change_idle(lease, taker)


def note_entry(store: Store, lease: Lease) -> bool:
    """Record that the pod is about to be written to, so that it is collected again."""
    lease.was_entered = True
    return store.change_idle(lease)


def delete(store: Store, pod: LeasedPod, agent: Channel) -> bool:
    """Take a pod out of the pool, and delete it. Raises UnconfirmedError."""
    pod.lease.move(LeaseState.DELETING)
    if not store.change_idle(pod.lease):
        return False
    release(pod, agent, keep_disk=False)
    pod.lease.move(LeaseState.GONE)
    return store.change_idle(pod.lease)
