"""What every provider offers to the run loop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from podguard_entrypoint.own_pod import Ways
from podguard_entrypoint.versions import Version

DEFAULT_VOLUME_PATH = "/workspace"
SHARE_OF_NOMINAL_RAM = 0.9
"""A machine that is sold as having 64 GB shows a little less."""


@dataclass(frozen=True)
class Terms:
    """What the user asks of any pod."""

    gpu_count: int = 1
    cloud: str = "secure"
    regions: tuple[str, ...] = ()
    disk_gb: int = 50
    volume: str | None = None
    volume_path: str = DEFAULT_VOLUME_PATH
    registry_auth: str | None = None
    spot: bool = False
    min_ram_gb: float = 0
    min_cpus: int = 0
    min_download: float = 0
    """In MB/s."""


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
class Doubt:
    """A reason to take an offer only when there is no other."""

    text: str
    """Completes "The host has ..."."""
    weight: int = 1


@dataclass(frozen=True)
class Offer:
    id: str
    gpu: str
    arch: str | None
    vram_gb: float
    price: float
    """Dollars an hour for the whole pod."""
    nickname: str = ""
    stock: str = "unknown"
    regions: tuple[str, ...] = ()
    cuda: Version = ()
    """The highest driver level among the offer's hosts."""
    machine: str | None = None
    cpu: str = "x86_64"
    bid: float | None = None
    traffic_cost: float = 0
    """Dollars for pulling the image and sending the project, if the provider bills both."""
    traffic_price: float = 0
    """Dollars for each GB that the job downloads."""
    upload_price: float = 0
    """Dollars for each GB that leaves the pod, for home, a bucket or elsewhere."""
    disk_price: float = 0
    """Dollars an hour for disks that `price` leaves out. An estimate, used only to compare."""
    ram_gb: float | None = None
    cpus: float | None = None
    doubts: tuple[Doubt, ...] = ()


@dataclass(frozen=True)
class PodRequest:
    name: str
    image: str
    offer: Offer
    terms: Terms
    command: tuple[str, ...]
    env: dict[str, str]
    port: int
    min_cuda: Version = ()


class PodState(StrEnum):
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
    """The URL of the agent's port, once it is known."""
    message: str = field(default="", compare=False)


class Provider(ABC):
    """Methods raise the errors of `errors.py`. All but `create` may be called twice."""

    title: str
    needs_certificate = False
    """Whether the agent's port is raw TCP, so that TLS is ours to bring."""
    answers_at_once = False
    """Whether its answers are free of lag and of rate limits."""
    hides_doubtful_offers = False
    """Whether `offers` leaves those with doubts out, unless its hints are loose."""
    key_id = ""
    """A short hash of the account's key."""
    registry: str | None = None
    """A registry that answers for every image, in place of the one in the image's name."""
    own_tags: tuple[str, ...] = ()
    """Image tags that the provider resolves itself, and that no registry knows."""
    advice_for_a_full_host = ""
    """How else the user can start a stopped pod, if its host has no GPU free."""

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

    def ways_to_end(self) -> Ways | None:
        """Return the calls with which a pod ends itself. `${NAME}` stands for its variable.

        Without any, the agent exits instead, which is right only where that ends the bill.
        """
        return None

    def pod_env(self) -> dict[str, str]:
        """Return the variables that tell podguard inside the pod where the provider is."""
        return {}
