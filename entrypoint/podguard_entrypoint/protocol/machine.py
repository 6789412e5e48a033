"""What the launcher can ask of its steward on a user's own machine, over one pair of pipes.

A frame is a line with a number and a length, then a call or its answer, and then a newline, at
which Slurm passes output on. Answers come in any order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO, Mapping, NamedTuple, Sequence

from ..gate.facts import Build, Driver, Gpu
from .calls import Call

ANSWER, REFUSAL = "answer", "refusal"
"""What stands in an answer's frame in the place of a call's verb."""
QUIET_AT_MOST = 600.0
"""After so many seconds without a call, a steward takes its connection for dead."""


class Frame(NamedTuple):
    number: int
    verb: str
    message: bytes

    def packed(self) -> bytes:
        return b"%d %s %d\n%s\n" % (
            self.number,
            self.verb.encode(),
            len(self.message),
            self.message,
        )

    @classmethod
    def read(cls, stream: IO[bytes]) -> Frame | None:
        """Return None once the stream has ended, or holds anything else."""
        try:
            number, verb, size = stream.readline(100).decode().split()
            frame = cls(int(number), verb, stream.read(int(size)))
        except (OSError, ValueError):
            return None
        return frame if stream.read(1) == b"\n" else None


class Refusal(NamedTuple):
    reason: str
    is_for_now: bool = False


class MachineGpu(NamedTuple):
    gpu: Gpu
    number: str
    """What stands for it in CUDA_VISIBLE_DEVICES."""
    is_free: bool

    @property
    def lock(self) -> str:
        return self.gpu.uuid if self.gpu.uuid and not self.gpu.mig else self.number


class Hardware(NamedTuple):
    gpus: Sequence[MachineGpu] = ()
    driver: Driver = Driver()
    problem: str = ""
    """Why there are no GPUs."""
    cpu: str = ""
    ram: int | None = None
    cpus: float | None = None


class OwnSoftware(NamedTuple):
    """What a job finds on a machine, in the place of an image."""

    build: Build
    glibc: str
    variables: Mapping[str, str]
    """Those that tell of indexes and logins, the latter without their values."""


class PodOrder(NamedTuple):
    name: str
    folder: str
    """What to call its folder, if no other pod's has that name."""
    command: Sequence[str]
    env: Mapping[str, str]
    volume_path: str
    gpus: Sequence[MachineGpu] | None = None
    """None where a scheduler hands them out."""
    image: str = ""


class PodSighting(NamedTuple):
    name: str
    has_begun: bool
    """If not, there is only a scheduler's log of it."""
    kept_on: str | None = None
    """The host name of the machine where its keeper runs, as far as can be told here."""
    runs_here: bool = False


class Sightings(NamedTuple):
    pods: Sequence[PodSighting]


class Claim(NamedTuple):
    is_taken: bool
    """False if another pod has one of its GPUs."""


class Existence(NamedTuple):
    existed: bool


class Printed(NamedTuple):
    output: str
    errors: str = ""
    exit_code: int = 0


class Relayed(NamedTuple):
    status: int
    checksum: str
    data: bytes = b""


@dataclass
class FindHardware(Call[Hardware]):
    pass


@dataclass
class FindSoftware(Call[OwnSoftware]):
    python: str | None


@dataclass
class CheckDocker(Call[None]):
    pass


@dataclass
class CreatePod(Call[Claim]):
    order: PodOrder


@dataclass
class ListPods(Call[Sightings]):
    pass


@dataclass
class ReadPodLog(Call[Printed]):
    pod: str


@dataclass
class StopPod(Call[None]):
    pod: str


@dataclass
class StartPod(Call[None]):
    """Start it here and without GPUs, to serve what it holds."""

    pod: str


@dataclass
class DeletePod(Call[Existence]):
    pod: str


@dataclass
class RunProgram(Call[Printed]):
    """Run one of a scheduler's programs in the folder of all runs."""

    command: Sequence[str]
    input: str = ""


@dataclass
class PassOn(Call[Relayed]):
    """Pass a request on to a pod's agent."""

    pod: str
    path: str
    headers: Mapping[str, str]
    timeout: float
    body: bytes = b""
