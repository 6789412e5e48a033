"""What is for rent: a provider's address, the terms that a user sets, and an offer."""

from __future__ import annotations

from dataclasses import dataclass

from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.versions import Version

DEFAULT_VOLUME_PATH = "/workspace"
SHARE_OF_NOMINAL_RAM = 0.9
"""A machine that is sold as having 64 GB shows a little less."""


@dataclass(frozen=True)
class Endpoint:
    """Where a run's provider is. It is stored with the run, and so holds no key."""

    name: str
    url: str = ""
    proxy: str = ""
    scenario: str = ""
    """For the simulator, the scenario's text."""
    folder: str = ""
    """Where a machine of the user's keeps its runs, if not in the home folder."""

    @property
    def label(self) -> str:
        """A machine goes by its host."""
        return self.url if self.url and "://" not in self.url else self.name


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
    nodes: int = 1
    sbatch: tuple[str, ...] = ()
    names_an_image: bool = False
    python: str | None = None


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
    build: Build | None = None
    """The machine's own, if the job runs there without an image."""
