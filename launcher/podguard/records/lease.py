"""A rented pod: where it is, what it costs, and the states that it goes through."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum

from podguard_entrypoint.agent.protocol import Status
from podguard_entrypoint.versions import Version

from ..providers.base import Offer
from ..providers.registration import Endpoint


class LeaseState(StrEnum):
    CREATING = "creating"
    """The pod's name is on disk. Whether the pod exists is not known."""
    BOOTING = "booting"
    READY = "ready"
    """Its agent has answered."""
    STOPPING = "stopping"
    STOPPED = "stopped"
    """Its GPU no longer bills, and its disk is kept."""
    STARTING = "starting"
    KEPT = "kept"
    """It waits for another run, and ends itself at a deadline."""
    PASSED_ON = "passed-on"
    """Another run has taken the pod, under a lease of its own."""
    DELETING = "deleting"
    GONE = "gone"
    """The provider has confirmed that there is no such pod."""


MOVES = {
    LeaseState.CREATING: {LeaseState.BOOTING, LeaseState.GONE},
    LeaseState.BOOTING: {LeaseState.READY, LeaseState.DELETING},
    LeaseState.READY: {
        LeaseState.STOPPING,
        LeaseState.STOPPED,
        LeaseState.KEPT,
        LeaseState.DELETING,
    },
    LeaseState.KEPT: {LeaseState.READY, LeaseState.PASSED_ON, LeaseState.GONE},
    LeaseState.PASSED_ON: set(),
    LeaseState.STOPPING: {LeaseState.STOPPED, LeaseState.DELETING},
    LeaseState.STOPPED: {LeaseState.STARTING, LeaseState.DELETING},
    LeaseState.STARTING: {LeaseState.READY, LeaseState.STOPPING, LeaseState.DELETING},
    LeaseState.DELETING: {LeaseState.GONE},
    LeaseState.GONE: set(),
}
"""The states that may follow each state."""


@dataclass
class Meter:
    """What a pod has used of all that its provider charges for."""

    price: float = 0
    """Dollars an hour."""
    running_since: float | None = None
    earlier_seconds: float = 0
    """Billed before the pod last stopped."""
    stopped_at: float = 0
    downloaded_gb: float = 0
    uploaded_gb: float = 0
    ends_by: float | None = None
    """When the pod deletes itself, whether or not anybody sees that."""

    def seconds(self, now: float) -> float:
        now = min(now, self.ends_by or now)
        running = max(0, now - self.running_since) if self.running_since else 0
        return self.earlier_seconds + running

    def start(self, now: float) -> None:
        self.running_since = self.running_since or now

    def stop(self, now: float) -> None:
        if self.running_since:
            self.earlier_seconds, self.stopped_at = self.seconds(now), now
        self.running_since = None

    def note_traffic(self, status: Status) -> None:
        self.downloaded_gb = max(self.downloaded_gb, status.downloaded / 1e9)
        self.uploaded_gb = max(self.uploaded_gb, status.uploaded / 1e9)


@dataclass
class Lease:
    """One pod, from before it is created until after it is gone. Only its holder changes it."""

    name: str
    """The pod's name, unique and chosen before it is created. Later leases add `+` and a run."""
    holder: str
    """The id of the run that uses the pod."""
    endpoint: Endpoint
    offer: Offer
    began: float
    state: LeaseState = LeaseState.CREATING
    meter: Meter = field(default_factory=Meter)
    starts_left: int = 1
    """How often the pod may still be started if it is found stopped. `attach` allows one more."""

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
    kept_since: float | None = None
    kept_until: float | None = None
    was_entered: bool = False
    """Whether `exec` or `cp` may have written to the kept pod since it was last collected."""
    taken_from: str | None = None
    """The run that had kept the pod, if it was not rented anew."""

    address: str | None = None
    secret: str = ""
    fingerprint: str | None = None
    """Of the agent's certificate, where the provider has no TLS of its own."""

    def move(self, state: LeaseState) -> None:
        """Change the state. Raises ValueError if `MOVES` does not allow that."""
        if state is not self.state and state not in MOVES[self.state]:
            raise ValueError(f"a pod cannot go from {self.state} to {state}")
        self.state = state

    @property
    def pod_name(self) -> str:
        return self.name.partition("+")[0]

    @property
    def is_in_use(self) -> bool:
        """Whether its holder still has work to do on the pod, or about it."""
        return self.state not in (LeaseState.KEPT, LeaseState.PASSED_ON, LeaseState.GONE)

    def pass_on(self, holder: str, now: float) -> Lease:
        """End the lease of a kept pod, and return one for its next holder, who pays from now."""
        following = replace(
            self,
            name=f"{self.pod_name}+{holder}",
            holder=holder,
            offer=replace(self.offer, traffic_cost=0),
            began=now,
            state=LeaseState.READY,
            meter=Meter(self.meter.price, running_since=now),
            starts_left=1,
            kept_since=None,
            kept_until=None,
            was_entered=False,
            taken_from=self.holder,
        )
        self.move(LeaseState.PASSED_ON)
        self.meter.stop(now)
        self.secret = ""
        return following

    def idle_seconds(self, now: float) -> float:
        """Return for how long the pod has waited for another run."""
        end = now if self.state is LeaseState.KEPT else self.meter.stopped_at
        return max(0, min(end, self.meter.ends_by or end) - (self.kept_since or end))

    @property
    def traffic_cost(self) -> float:
        of_the_image = self.offer.traffic_cost if self.pod_id else 0
        inwards = self.meter.downloaded_gb * self.offer.traffic_price
        return of_the_image + inwards + self.meter.uploaded_gb * self.offer.upload_price

    def rent(self, now: float) -> float:
        return self.meter.seconds(now) * self.meter.price / 3600

    def cost(self, now: float) -> float:
        return self.rent(now) + self.traffic_cost

    def correct_meter(self, stopped: float) -> None:
        """Take off the bill the time since the pod really stopped.

        A pod that stopped while nobody watched has not billed until we noticed.
        """
        meter = self.meter
        if self.began < stopped < meter.stopped_at:
            meter.earlier_seconds = max(0, meter.earlier_seconds - (meter.stopped_at - stopped))
            meter.stopped_at = stopped
