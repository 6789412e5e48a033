"""A rented pod: where it is, what it costs, and the states that it goes through."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import StrEnum

from podguard_entrypoint.protocol.messages import Status
from podguard_entrypoint.versions import Version

from .offer import Endpoint, Offer


class LeaseState(StrEnum):
    CREATING = "creating"
    """The pod's name is on disk. Whether the pod exists is not known."""
    QUEUED = "queued"
    """The provider has taken the request, and has no machine for it yet. Nothing bills."""
    BOOTING = "booting"
    READY = "ready"
    """Its agent has answered."""
    STOPPING = "stopping"
    STOPPED = "stopped"
    """Its GPU no longer bills, and its disk is kept."""
    STARTING = "starting"
    KEPT = "kept"
    """It has no holder. It waits in the pool for another run, and ends itself at a deadline."""
    DELETING = "deleting"
    GONE = "gone"
    """The provider has confirmed that there is no such pod."""


MOVES = {
    LeaseState.CREATING: {LeaseState.QUEUED, LeaseState.BOOTING, LeaseState.GONE},
    LeaseState.QUEUED: {LeaseState.BOOTING, LeaseState.DELETING},
    LeaseState.BOOTING: {LeaseState.READY, LeaseState.DELETING},
    LeaseState.READY: {
        LeaseState.STOPPING,
        LeaseState.STOPPED,
        LeaseState.KEPT,
        LeaseState.DELETING,
    },
    LeaseState.KEPT: {LeaseState.READY, LeaseState.DELETING},
    LeaseState.STOPPING: {LeaseState.STOPPED, LeaseState.STARTING, LeaseState.DELETING},
    LeaseState.STOPPED: {LeaseState.STARTING, LeaseState.DELETING},
    LeaseState.STARTING: {LeaseState.READY, LeaseState.STOPPING, LeaseState.DELETING},
    LeaseState.DELETING: {LeaseState.GONE},
    LeaseState.GONE: set(),
}
"""The states that may follow each state."""


@dataclass
class Charge:
    """A line of a pod's bill: who pays, from when and until when."""

    run: str
    since: float
    until: float | None = None
    """None while it goes on."""
    is_idle: bool = False
    """Whether it is for the wait in the pool, which the last run pays."""
    ends_by: float | None = None
    """When the pod deletes itself, whether or not anybody sees that."""
    downloaded_gb: float = 0
    uploaded_gb: float = 0

    def seconds(self, now: float) -> float:
        return max(0, (self.until or min(now, self.ends_by or now)) - self.since)


@dataclass
class Lease:
    """One pod, from before it is created until after it is gone, whichever runs use it.

    Only its holder changes it. Without one, it changes by a conditional update; see `pods.pool`.
    """

    name: str
    """The pod's name, unique and chosen before it is created."""
    holder: str | None
    """The id of the run that uses the pod."""
    endpoint: Endpoint
    offer: Offer
    began: float
    state: LeaseState = LeaseState.CREATING
    revision: int = 0
    """Grows with each change that is made without a holder."""
    price: float = 0
    """Dollars an hour."""
    bill: list[Charge] = field(default_factory=list)

    pod_id: str | None = None
    region: str | None = None
    min_cuda: Version = ()
    host_cuda: Version = ()
    key_id: str | None = None
    """Of the key that last reached the pod. To another account's key, every pod looks gone."""
    seen: bool = False
    """Whether the provider has shown the pod, after which a 404 can be believed."""
    answered: float = 0
    """When the create call was over, from which time listing lag is counted."""
    create_error: str = ""
    """What came back from a create call that neither gave a pod nor refused one."""
    late_pod_until: float | None = None
    """Until when a pod of this name may still turn up, after such a call."""
    is_unconfirmed: bool = False
    """Whether its provider has not answered once since, so that the pod may well be billing."""
    time_limit: float | None = None
    """The seconds after which the provider takes the pod back."""
    has_lost_its_gpus: bool = False
    """Whether it was started again without them, only to give up what it holds."""

    kept_until: float | None = None
    was_entered: bool = False
    """Whether `exec` or `cp` may have written to the kept pod since it was last collected."""

    address: str | None = None
    secret: str = field(default="", repr=False)
    fingerprint: str | None = None
    """Of the agent's certificate, where the provider has no TLS of its own."""

    def move(self, state: LeaseState) -> None:
        """Change the state. Raises ValueError if `MOVES` does not allow that."""
        if state is not self.state and state not in MOVES[self.state]:
            raise ValueError(f"a pod cannot go from {self.state} to {state}")
        self.state = state

    @property
    def payer(self) -> str:
        """The run that holds the pod or, in the pool, the last that did."""
        return self.holder or self.bill[-1].run

    @property
    def is_idle(self) -> bool:
        """Whether it is in the pool: to be had, or on its way out."""
        return self.holder is None and self.state is not LeaseState.GONE

    def can_be_taken(self, now: float) -> bool:
        return self.state is LeaseState.KEPT and now < (self.kept_until or 0)

    def has_time_for(self, seconds: float, now: float) -> bool:
        """Whether the provider leaves a job that long, or nearly what a new pod would get."""
        return self.time_left(now) >= min(seconds, (self.time_limit or 0) * 0.9)

    def time_left(self, now: float) -> float:
        """Return the seconds until the provider takes the pod back."""
        if self.time_limit is None or not self.bill:
            return math.inf
        return self.bill[0].since + self.time_limit - now

    @property
    def is_billing(self) -> bool:
        return bool(self.bill) and self.bill[-1].until is None

    def start_billing(self, now: float) -> None:
        if not self.is_billing:
            self.bill.append(Charge(self.payer, now))

    def stop_billing(self, now: float) -> None:
        if self.is_billing:
            self.bill[-1].until = min(now, self.bill[-1].ends_by or now)

    def note_stop(self, stopped: float) -> None:
        """Correct the bill of a pod that stopped while nobody watched, and was noticed later."""
        for charge in self.bill:
            if charge.since < stopped < (charge.until or 0):
                charge.until = stopped

    def note_traffic(self, status: Status) -> None:
        """Take the agent's counts, which begin anew with each run."""
        own = self.charges_of(self.payer)
        for last in own[-1:]:
            last.downloaded_gb += max(
                status.downloaded / 1e9 - sum(c.downloaded_gb for c in own), 0
            )
            last.uploaded_gb += max(status.uploaded / 1e9 - sum(c.uploaded_gb for c in own), 0)

    def follow_clock(self, jump: float) -> None:
        """Move the start of the open charge by as much as this machine's clock was set."""
        if self.is_billing:
            self.bill[-1].since += jump

    def charges_of(self, run: str) -> list[Charge]:
        return [charge for charge in self.bill if charge.run == run]
