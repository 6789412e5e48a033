"""What every provider offers to the supervisor, and the record of what it can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from podguard_entrypoint.own_pod import SelfTermination
from podguard_entrypoint.versions import Version

from ..model.offer import Offer, Terms

if TYPE_CHECKING:
    from podguard_entrypoint.protocol.machine import OwnSoftware


@dataclass(frozen=True)
class BootTime:
    """After how long a new pod counts as late: so many seconds, and more for each GB of image."""

    seconds: float
    for_each_gb: float


@dataclass(frozen=True)
class Capabilities:
    """How providers differ. The rest of podguard asks this, and never which provider it is."""

    can_stop: bool = True
    """Whether a pod can give up its GPU and keep its disk."""
    ends_itself: bool = True
    """Whether a pod can ask for its own end. If not, its agent exits, which must end the bill."""
    queues: bool = False
    """Whether a request may wait for a machine, for which time nothing bills."""
    is_free: bool = False
    """Whether the machines are the user's own, which are taken as they are."""
    is_a_machine: bool = False
    """Whether a pod is a guest there. Without --image, its job then runs over the machine's own
    Python. Once stopped, it starts again without GPUs."""
    spans_nodes: bool = False
    is_simulated: bool = False
    has_volumes: bool = True
    uses_local_images: bool = False
    """Whether pods start from the user's own Docker engine, with its images and logins."""
    needs_certificate: bool = False
    """Whether the agent's port is raw TCP, so that TLS is ours to bring."""
    answers_at_once: bool = False
    """Whether its answers are free of lag and of rate limits."""
    hides_doubtful_offers: bool = False
    """Whether `offers` leaves those with doubts out, unless its hints are loose."""
    own_images: str = ""
    """The key under which `data/images.json` has those that its hosts are likely to hold."""
    late_after: BootTime | None = None
    """None where no pod is ever raced against another."""


@dataclass(frozen=True)
class Hints:
    """Lets a provider with thousands of offers narrow its search. Planning checks all again."""

    archs: tuple[str, ...] = ()
    min_vram_gb: float = 0
    max_vram_gb: float | None = None
    min_cuda: Version = ()
    max_price: float | None = None
    cpu: str | None = None
    download_gb: float = 0
    avoided_machines: tuple[str, ...] = ()
    is_named: Callable[[Offer], bool] | None = None
    """Tells the GPUs that the user asked for by name, if any were."""
    prefer: str = "price"
    image: str = ""
    seconds: float = 0
    """How long the pod may be needed."""
    is_loose: bool = False
    """Whether offers with doubts are wanted too."""


@dataclass(frozen=True)
class PodRequest:
    name: str
    image: str
    offer: Offer
    terms: Terms
    command: tuple[str, ...] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    min_cuda: Version = ()
    run: str = ""
    seconds: float = 0
    """How long it may be needed."""
    avoided_machines: tuple[str, ...] = ()


class PodState(StrEnum):
    QUEUED = "queued"
    IMPOSSIBLE = "impossible"
    """It is in a queue that it will never leave."""
    STARTING = "starting"
    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"
    """Its host is in trouble, or out of the provider's sight. The job may still be running."""
    DEAD = "dead"
    """Its container has exited, and has not been started again."""

    @property
    def is_broken(self) -> bool:
        return self in (PodState.FAILED, PodState.DEAD)


@dataclass(frozen=True)
class Pod:
    id: str
    name: str
    state: PodState
    price: float | None = None
    region: str | None = None
    cuda: Version = ()
    address: str | None = None
    """Of the agent, once it is known. It is a URL, unless the registration has its own `reach`."""
    message: str = field(default="", compare=False)
    time_limit: float | None = None
    """The seconds after which the provider takes it back."""
    created: float | None = field(default=None, compare=False)
    was_cancelled: bool = False
    """Whether somebody has ended it on purpose, with the provider's own tools."""


class Provider(ABC):
    """Methods raise the errors of `errors.py`. All but `create` may be called twice."""

    title: str
    capabilities: Capabilities
    key_id = ""
    """A short hash of the account's key."""
    registry: str | None = None
    """A registry that answers for every image, in place of the one in the image's name."""
    own_tags: tuple[str, ...] = ()
    """Image tags that the provider resolves itself, and that no registry knows."""
    advice_for_a_full_host = ""
    """How else the user can start a stopped pod, if its host has no GPU free."""
    goes_on_billing = ""
    """What to tell the user of a machine that podguard does not end."""

    @abstractmethod
    def accept(self, terms: Terms) -> Terms:
        """Refuse terms that cannot be met, and return them completed. It may test the key."""

    @abstractmethod
    def offers(self, terms: Terms, hints: Hints) -> list[Offer]: ...

    @abstractmethod
    def create(self, request: PodRequest) -> Pod: ...

    @abstractmethod
    def get(self, pod: str, *, urgent: bool = False) -> Pod | None:
        """Return None if the provider has no such pod."""

    @abstractmethod
    def pods(self, *, as_a_poll: bool = False) -> list[Pod]:
        """Return every pod of the account, ours or not. A poll that fails is not repeated."""

    @abstractmethod
    def logs(self, pod: str) -> str:
        """Return what the provider has logged about the pod, or as much as it will give."""

    @abstractmethod
    def stop(self, pod: str) -> None: ...

    @abstractmethod
    def start(self, pod: str) -> None: ...

    @abstractmethod
    def delete(self, pod: str) -> bool:
        """Return whether the provider knew the pod."""

    def balance(self) -> float | None:
        """Return the prepaid dollars left, if they can be read."""
        return None

    def own_software(self, python: str | None) -> OwnSoftware:
        """Return what a job finds without an image, in this Python or the one with torch."""
        raise NotImplementedError("a provider without this must not claim `is_a_machine`")

    def self_termination(self) -> SelfTermination:
        """Return the calls with which a pod ends itself. `${NAME}` stands for its variable."""
        raise NotImplementedError("a provider without this must not claim `ends_itself`")

    def pod_env(self) -> dict[str, str]:
        """Return the variables that tell podguard inside the pod where the provider is."""
        return {}
