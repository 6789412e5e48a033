"""What the probes find and the rules judge. Plain data, with no behaviour that needs I/O."""

from __future__ import annotations

import os
from types import MappingProxyType
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from ..versions import Version
from .targets import common

GIB = 1 << 30
NOTHING: Mapping[str, Any] = MappingProxyType({})


class Health(NamedTuple):
    """What the vendor's management interface says about a GPU. None means that it does not say."""

    used_memory: int | None = None
    uncorrected_ecc: int | None = None
    remap_failed: bool | None = None
    remap_pending: bool | None = None
    uncorrectable_rows: int | None = None
    recovery_action: int | None = None
    compute_prohibited: bool | None = None
    throttle_reasons: int | None = None
    """NVML's bits."""
    fault: int | None = None
    power_limit: float | None = None
    """In watts, as is the next."""
    default_power_limit: float | None = None
    pcie_width: int | None = None
    max_pcie_width: int | None = None
    percent: float | None = None
    """How busy it is."""


class Gpu(NamedTuple):
    name: str
    arch: str
    uuid: str = ""
    memory: int | None = None
    mig: bool = False
    health: Health = Health()

    def __str__(self) -> str:
        return self.arch if self.name == self.arch else f"{self.name} ({self.arch})"


class Driver(NamedTuple):
    cuda: Version = ()
    """The CUDA level of the libcuda that loads. A compat library may raise it above `version`."""
    version: str | None = None
    library: str | None = None

    @property
    def is_compat(self) -> bool:
        return "/compat" in (self.library or "")


class Host(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    driver: Driver = Driver()
    error: int | None = None
    """The CUDA error with which the driver refused to start."""
    breakdown: str | None = None
    """How the probe ended, if it hung or crashed."""
    nvml_breakdown: str | None = None
    """The same, if that happened only after CUDA had answered."""
    listed_gpus: int = 0
    """How many GPUs the system lists, usable or not."""
    used_here: bool = False
    """Whether another process in this container has a GPU open."""


class Library(NamedTuple):
    """A binary with GPU code in it."""

    path: str
    containers: tuple[tuple[tuple[str, ...], int], ...] = ()
    """Each distinct list of targets with the number of containers that have it, commonest first."""
    ptx_isa: Version = ()
    zstd: bool = False
    cuda: Version = ()
    """The major version of the CUDA libraries that it links to."""
    problem: str | None = None
    """Why the targets could not be listed."""
    package: str = ""
    names: tuple[str, ...] = ()
    """The names by which a job may import or require the package."""
    place: str = ""
    """Its path within its package's folder, if it lies in one."""
    linked: tuple[tuple[tuple[str, ...], int], ...] = ()
    """Those of `containers` that the device linker made."""
    objects: tuple[tuple[tuple[str, ...], int], ...] = ()
    """What it made them from, which the driver can link again for another GPU."""

    @property
    def file(self) -> str:
        """What tells it from the other libraries of its package."""
        return self.place or os.path.basename(self.path)

    @property
    def common_targets(self) -> tuple[str, ...]:
        """The targets that every container has."""
        return common([names for names, _ in self.containers])


class Installed(NamedTuple):
    """A package that has GPU code or is known to lead to some."""

    name: str
    version: str
    torch_pin: str = ""
    """The versions of torch that it asks for, such as `==2.6.0`."""


class Unresolved(NamedTuple):
    """What a library asks for that the environment does not seem to hold."""

    library: Library
    missing: tuple[str, ...] = ()
    """CUDA libraries, such as `libcublas.so.12`."""
    instead: tuple[str, ...] = ()
    """Other versions of those, which are there."""
    of_torch: tuple[str, ...] = ()
    """Functions and libraries of another torch than the one installed."""


class Build(NamedTuple):
    """The GPU code of an environment, image or wheel: PyTorch, and whatever stands beside it."""

    torch: str | None = None
    cuda: Version = ()
    rocm: Version = ()
    targets: tuple[str, ...] = ()
    platform: str = "linux-x86_64"
    python: str | None = None
    python_version: Version = ()
    components: Mapping[str, str] = NOTHING
    """Versions of `cudnn`, `nvrtc`, `nccl` and `triton`, where they are known."""
    blas_targets: tuple[str, ...] = ()
    """The AMD targets for which rocBLAS has its own files."""
    libraries: tuple[Library, ...] = ()
    confidence: str = "read"
    """`read`, or the table's `observed`, `documented` or `unconfirmed`."""
    cpu_only: bool = False
    packages: tuple[Installed, ...] = ()

    @property
    def label(self) -> str:
        return f"PyTorch {self.torch}" if self.torch else "the build"

    def version_of(self, package: str) -> str:
        return next(
            (installed.version for installed in self.packages if installed.name == package), ""
        )


class Needs(NamedTuple):
    """What a job is known to use."""

    packages: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    """Optional GPU features that its source mentions."""
    opaque: bool = True
    """Whether it runs code that was not read, which may use more than the source shows."""
    torch: bool = True
    """False only where the job plainly reaches the GPU by other means."""
    imports: tuple[str, ...] = ()
    """The dotted names that it likely imports from other people's packages, in its own order."""
    devices: Mapping[str, str] = NOTHING
    """`cpu` or `gpu`, for each package for which its source makes that choice."""
    sure_imports: frozenset[str] = frozenset()
    """Those of `imports` that it makes in any case, and without preparing the way for them."""

    @property
    def only_assumes_torch(self) -> bool:
        """Whether torch counts just because nothing says otherwise."""
        return self.torch and "torch" not in self.features


class Place(NamedTuple):
    path: str
    ephemeral: bool
    free: int | None
    """None where the file system reports the size of a whole storage cluster."""
    write_error: str | None


class Workspace(NamedTuple):
    outputs: Place
    cache: Place
    shared_memory: int | None = None
    memory: int | None = None
    memory_limit: int | None = None
    accelerate: tuple[str, int] | None = None
    """The Accelerate config and the processes that it starts on each machine."""


class DownloadSource(NamedTuple):
    """A place that a job downloads from."""

    kind: str
    """`index`, `model`, `dataset` or `file`."""
    url: str = ""
    """Empty for this machine's own index or hub."""
    names: Sequence[str] = ()
    """The packages or the repository to ask for."""


class Rate(NamedTuple):
    host: str
    bytes_per_second: float | None = None
    """None if nothing could be measured. A sound host is only watched until that is plain."""
    unreachable: str | None = None
    """Why no answer came at all."""


class Survey(NamedTuple):
    """The machine and the software as one run of the gate found them."""

    gpus: tuple[Gpu, ...] = ()
    driver: Driver = Driver()
    build: Build = Build()
    ram: int | None = None
    """In bytes."""
    cpus: float | None = None


class Rental(NamedTuple):
    """What was paid for."""

    gpus: int = 1
    vram_gb: float = 0
    fresh: bool = True
    """Whether the container has just started, so that nothing of its user's can be running."""
    is_own: bool = False
    """Whether the machine is the user's own, where other work may be going on."""


def variables_in(words: Iterable[str]) -> dict[str, str]:
    """Return what NAME=VALUE words set."""
    return {name: value for name, _, value in (word.partition("=") for word in words)}
