"""A plan: a request, with all that was worked out from it, fixed before anything is rented."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from podguard_entrypoint.files.access import Access
from podguard_entrypoint.gate.facts import Build, DownloadSource, Needs
from podguard_entrypoint.protocol.buckets import USUAL_RATE, InputSource
from podguard_entrypoint.protocol.messages import Fingerprints, Install
from podguard_entrypoint.versions import Version

from ..system.safeguards import safeguard
from .offer import Endpoint, Terms
from .option_values import NEVER
from .request import Request

ANY_GPU_VRAM_GB = 16
ANY_GPU_PRICE = 2.0
USUAL_TIMEOUT = 86400.0
NO_TIMEOUT = NEVER
"""Stands for none, where the budget is the limit."""
_FILES_A_SECOND = 20


@dataclass(frozen=True)
class GpuFilter:
    """Which GPUs will do."""

    names: tuple[str, ...] = ()
    """Empty for any."""
    min_vram_gb: float | None = None
    max_price: float | None = None
    """Dollars for one GPU for an hour."""
    prefer: str = "price"
    """The order in which to try them: by `price`, `value` or `speed`."""

    @property
    def names_a_gpu(self) -> bool:
        """Whether the user chose a GPU, and not any, or any from some generation on."""
        return not all(name.endswith("+") for name in self.names)

    @property
    def vram_floor(self) -> float:
        default = 0 if self.names_a_gpu else ANY_GPU_VRAM_GB
        return default if self.min_vram_gb is None else self.min_vram_gb

    @property
    def price_ceiling(self) -> float | None:
        return self.max_price or (None if self.names_a_gpu else ANY_GPU_PRICE)


@dataclass(frozen=True)
class CardNeed:
    """The oldest NVIDIA architecture that a package or a feature works on."""

    arch: str
    of: str
    is_used: bool
    """Whether the job is certain to use it. If not, older cards only come last."""


@dataclass(frozen=True)
class TorchChoice:
    """The torches that may be installed in place of the job's own."""

    versions: tuple[str, ...]
    on_the_index: tuple[str, ...] = ()
    """Those of them whose PyPI build can be had without PyTorch's own index."""
    cuda_major: int | None = None
    """Set if a package was compiled against the job's own."""


@dataclass(frozen=True)
class OtherImage:
    """The fields of `ExpectedSoftware` that differ where a provider has another default image."""

    image: str
    image_key: str
    required_cuda: Version
    image_gb: float | None
    is_public: bool


@dataclass(frozen=True)
class ExpectedSoftware:
    """What the job is expected to run on, as far as is known before renting."""

    image: str
    image_key: str = ""
    build: Build = Build()
    basis: str = "guessed"
    source: str | None = None
    may_change: bool = False
    """Whether setup may put a torch there that we know nothing of."""
    required_cuda: Version = ()
    cpu: str | None = None
    download_gb: float = 0
    image_gb: float | None = None
    packages: tuple[str, ...] = ()
    uses_torch: bool = True
    is_public: bool = False
    """Whether we have read the image from its registry without a login."""
    is_unresolved: bool = False
    """Whether the job may install packages that were not judged."""
    replaces_torch: bool = False
    packages_cuda: Version = ()
    """The driver level that packages other than torch need."""
    card_needs: tuple[CardNeed, ...] = ()
    torch_choice: TorchChoice | None = None
    allowed: tuple[str, ...] = ()
    """The checks that the user has overruled."""
    other_images: dict[str, OtherImage] = field(default_factory=dict)
    """By the provider's name."""

    def at(self, endpoint: Endpoint) -> ExpectedSoftware:
        if (other := self.other_images.get(endpoint.name)) is None:
            return self
        more = (other.image_gb or 0) - (self.image_gb or 0)
        return replace(self, **asdict(other), download_gb=self.download_gb + more)

    @property
    def needs(self) -> Needs:
        return Needs(frozenset(self.packages), torch=self.uses_torch)


@dataclass(frozen=True)
class Task:
    command: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    setup: str | None = None
    python: str | None = None
    require: tuple[str, ...] = ()
    smoke: str | None = None
    resume_args: tuple[str, ...] = ()
    workdir: str = "."
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """The values that are masked in the commands, by their variables' names."""
    runs_images_torch: bool = False
    """Whether the first gate, which sees neither project nor setup, speaks for the job."""
    install: Install | None = None
    """What is installed before `setup` runs."""
    sources: tuple[DownloadSource, ...] = ()
    """The places that the job will download from."""
    fingerprints: Fingerprints | None = None
    """By which a kept pod tells what it need not repeat."""

    def with_commands(self, change: Callable[[str], str]) -> Task:
        return replace(
            self,
            command=tuple(map(change, self.command)),
            resume_args=tuple(map(change, self.resume_args)),
            setup=self.setup and change(self.setup),
            smoke=self.smoke and change(self.smoke),
        )


@dataclass(frozen=True)
class ResultPaths:
    """The request's paths: those at home in full, and those in the pod from the project's top."""

    folder: str = ""
    """Each run's results go into a folder of their own below this."""
    collect: tuple[str, ...] = ()
    checkpoint_dir: str | None = None
    cache: tuple[str, ...] = ()
    report: str | None = None


@dataclass(frozen=True)
class BucketKeys:
    access: Access | None = field(default=None, repr=False)
    """None once the run has ended."""
    profile: str | None = None
    """Where they came from, unless that was the variables."""
    expires: float | None = None


@dataclass(frozen=True)
class Input:
    """An --input, and what it held when the run was planned."""

    path: str
    url: str
    is_folder: bool
    files: int
    size: int
    digest: str
    is_of_a_run: bool = False
    """Whether it stands for --from."""
    left_out: tuple[str, ...] = ()

    @property
    def source(self) -> InputSource:
        return InputSource(self.path, self.url, self.is_folder, self.is_of_a_run, self.left_out)


@dataclass(frozen=True)
class Buckets:
    keys: BucketKeys
    library: str
    oldest_python: Version
    inputs: tuple[Input, ...] = ()
    setup_needs_inputs: bool = False
    output: str | None = None
    """Each run's results go into a folder of their own below this URL."""
    checkpoint_from: str | None = None
    """The folder of an earlier run, whose checkpoint this one begins with."""
    checkpoint_size: int = 0

    @property
    def size(self) -> int:
        """The bytes that the first pod fetches."""
        return self.checkpoint_size + sum(each.size for each in self.inputs)


@dataclass(frozen=True)
class JobOfBatch:
    """A run's place in a batch."""

    batch: str
    number: int
    settings: dict[str, str]
    software: tuple[str, ...] = ()
    """Those of its values that may change what is installed or run."""
    is_last: bool = False


@dataclass(frozen=True)
class NewLimits:
    """What `podguard extend` has changed. None stands for a limit that stays."""

    timeout: float | None = None
    budget: float | None = None
    keep: float | None = None
    keep_on_failure: float | None = None


@dataclass(frozen=True)
class Plan:
    request: Request
    """With a mask in the place of each secret."""
    endpoint: Endpoint
    terms: Terms = Terms()
    gpu_filter: GpuFilter = GpuFilter()
    software: ExpectedSoftware = ExpectedSoftware("")
    task: Task = Task(())
    results: ResultPaths = ResultPaths()
    timeout: float = USUAL_TIMEOUT
    """--timeout, or what stands in for it."""
    other_endpoints: tuple[Endpoint, ...] = ()
    project: str | None = None
    """The folder that is uploaded."""
    takes_from: str | None = None
    """The run whose kept pod is to be tried first."""
    resumes_from: float | None = None
    """When the run began that this one resumes."""
    buckets: Buckets | None = None
    job: JobOfBatch | None = None
    retried_until: float | None = None
    """A schedule tries again after a failure until then, so that nobody need be told of it."""

    @property
    def is_of_this_folder(self) -> bool:
        """Whether it was asked for in the current folder, or one above."""
        with contextlib.suppress(FileNotFoundError):
            return Path.cwd().is_relative_to(self.request.folder)
        return False

    @property
    def has_a_timeout(self) -> bool:
        return self.timeout != NO_TIMEOUT

    @property
    def planned_time(self) -> float:
        """For how long a host and a key should last. What a budget buys is not known yet."""
        return self.timeout if self.has_a_timeout else USUAL_TIMEOUT

    @property
    def setup_timeout(self) -> float:
        """--boot-timeout, and the time that the inputs take at the slowest rate that will do."""
        rate = self.terms.min_download * 1e6 or USUAL_RATE
        inputs = self.buckets.inputs if self.buckets else ()
        fetching = sum(each.size / rate + each.files / _FILES_A_SECOND for each in inputs)
        return self.request.boot_timeout + fetching

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        """Every provider at which the run may rent."""
        return (self.endpoint, *self.other_endpoints)

    @property
    def may_start_over(self) -> bool:
        return bool(self.request.restartable or self.results.checkpoint_dir or self.terms.spot)

    @property
    def pools_its_pod(self) -> bool:
        """Whether the pod is to wait for another run: the project's next, or the batch's."""
        return bool(self.request.keep or self.job)

    @property
    def secrets(self) -> list[str | None]:
        access = (self.buckets and self.buckets.keys.access) or Access()
        return [*self.task.secrets.values(), self.request.notify, access.secret, access.token]

    def with_limits(self, limits: NewLimits) -> Plan:
        given = {name: value for name, value in asdict(limits).items() if value is not None}
        timeout = limits.timeout or self.timeout
        return replace(self, request=replace(self.request, **given), timeout=timeout)

    @safeguard("secrets are erased")
    def without_secrets(self) -> Plan:
        """Return the plan without what only a pod needs. The --notify URL is needed for longer."""
        task = replace(self.task, env={}, secrets={}, install=None, sources=(), fingerprints=None)
        buckets = self.buckets and replace(self.buckets, keys=BucketKeys())
        return replace(self, task=task, buckets=buckets)

    def without_notify(self) -> Plan:
        """Return the plan with an empty URL in place of any, since it is a secret."""
        return replace(self, request=replace(self.request, notify=self.request.notify and ""))
