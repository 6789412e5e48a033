"""A lease together with its provider, and what can be believed of that provider's answers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from .. import providers
from ..model.lease import Lease, LeaseState
from ..model.offer import Endpoint
from ..providers.provider import Pod, Provider
from ..system.clock import Clock, Timeouts, tries
from ..system.safeguards import safeguard

OTHER_KEY = (
    "it was rented with another key, perhaps of another account; if it is gone, "
    "`podguard cancel --discard` makes podguard forget it"
)


class UnconfirmedError(Exception):
    """The provider did not confirm a step in time, so the pod may still be billing."""


class Holder(Protocol):
    """Whoever uses a lease."""

    @property
    def may_discard(self) -> bool:
        """Whether the user has given the pod up, with all that is on it."""

    def save(self) -> None:
        """Store the lease."""

    def doing(self, topic: str, detail: str = "") -> None:
        """Show what is being waited for."""


@dataclass(frozen=True)
class NoStore:
    """A holder for when nothing is to be stored or shown."""

    may_discard: bool = False

    def save(self) -> None:
        pass

    def doing(self, topic: str, detail: str = "") -> None:
        pass


@dataclass
class Accounts:
    """The providers that one process talks to, each connected once."""

    clock: Clock = field(default_factory=Clock)
    timeouts: Timeouts = field(default_factory=Timeouts)
    _providers: dict[Endpoint, Provider] = field(default_factory=dict)

    def to(self, endpoint: Endpoint) -> Provider:
        if endpoint not in self._providers:
            self._providers[endpoint] = providers.connect(endpoint, self.clock, self.timeouts)
        return self._providers[endpoint]

    def pod(self, lease: Lease, holder: Holder) -> LeasedPod:
        return LeasedPod(lease, holder, self.to(lease.endpoint), self.clock, self.timeouts)


@dataclass
class LeasedPod:
    """A lease's pod at its provider. Whatever asks the provider may raise ProviderError."""

    lease: Lease
    holder: Holder
    provider: Provider
    clock: Clock
    timeouts: Timeouts

    @property
    def id(self) -> str:
        return str(self.lease.pod_id)

    @property
    def has_same_key(self) -> bool:
        """Whether our key can speak for this pod, or the user has said that it need not."""
        return self.lease.key_id in (None, self.provider.key_id) or self.holder.may_discard

    @safeguard("an early 404 is doubted")
    def absence_is_certain(self) -> bool:
        """Whether the pod is really gone, if the provider does not show it.

        A new pod can answer 404, so believe one only after the pod was seen or in due time.
        """
        lease = self.lease
        is_old = self.clock.now() - max(lease.began, lease.answered) >= self.timeouts.listing_lag
        has_no_lag = self.provider.capabilities.answers_at_once and lease.pod_id is not None
        return (lease.seen or is_old or has_no_lag) and self.has_same_key

    def move(self, state: LeaseState) -> None:
        self.lease.move(state)
        self.holder.save()

    def look(self, *, urgent: bool = False) -> Pod | None:
        """Return what the provider shows of the pod, and record it. Without an id, go by name."""
        lease = self.lease
        if lease.pod_id:
            found = self.provider.get(lease.pod_id, urgent=urgent)
        else:
            found = next((pod for pod in self.provider.pods() if pod.name == lease.name), None)
        if found:
            self._note(found)
        return found

    def logs(self) -> str:
        return self.provider.logs(self.id)

    def start(self) -> None:
        self.provider.start(self.id)

    def tries(self, seconds: float) -> Iterator[int]:
        return tries(seconds, self.clock, self.timeouts)

    def _note(self, pod: Pod) -> None:
        lease = self.lease
        facts = (True, self.provider.key_id, pod.address or lease.address)
        if facts != (lease.seen, lease.key_id, lease.address):
            lease.seen, lease.key_id, lease.address = facts
            lease.region = pod.region or lease.region
            lease.time_limit = pod.time_limit or lease.time_limit
            lease.host_cuda = pod.cuda or lease.host_cuda
            self.holder.save()
