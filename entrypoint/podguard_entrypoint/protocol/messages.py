"""What the launcher's calls and the agent's answers carry."""

from __future__ import annotations

import errno
import re
from typing import Mapping, NamedTuple, Sequence

from ..files.manifests import Listing, is_of_the_checkpoint
from ..files.result_store import Update
from ..files.tree import Entry
from ..gate.facts import DownloadSource
from ..gate.report import Report
from .buckets import Transfer
from .wire import checksum

MAX_WAIT = 15.0
TUNNEL_PIECE = 1 << 16
GRACE = 30.0
"""The seconds that a job has to end, once it is told to."""

# Lines in the provider's log, which can be read when the port cannot
NO_PYTHON_MARKER = "podguard: this image has no Python 3.8 or later"
IN_USE_MARKER = "podguard: the pod has been given a job"
STARTED_MARKER = "podguard: the job has started"
TAKEN_MARKER = "podguard: the pod is taken by run"
FINISHED_MARKER = "podguard: the job has finished with exit code"
BUCKET_FAILS_MARKER = "podguard: the bucket fails"
BUCKET_WORKS_MARKER = "podguard: the bucket works again"

GUEST = "PODGUARD_GUEST"
"""On a user's own machine, this variable names the pod's folder and so marks its processes."""
EXIT_NOTHING_LEFT = 64
"""An agent that has no provider to ask exits so if its pod may be deleted."""

# What a job wrote outside its folder comes home under this name, up to so many bytes.
ELSEWHERE, MOST_FROM_ELSEWHERE = "_elsewhere", 5 * 10**9
# The trees that are written to in a pod. The last has a copy's manifest and files on their way.
PROJECT, INPUTS, LIBRARY, RESTORED = "project", "inputs", "library", "restored"
MANIFEST = "manifest.json"
CHANGES = "changes"
"""The tree in which the changes at home wait, until they are merged into a dev pod's project."""
WANTED = "wanted"
"""The tree whose one file, a manifest, holds a `WantedContent`."""


class AgentPhase:
    NEW = "new"
    GATING = "gating"
    GATED = "gated"
    SETUP = "setup"
    GATING_AGAIN = "gating-again"
    READY = "ready"
    """The job waits for the launcher's word, so the launcher knows whether it may have run."""
    RUNNING = "running"
    ENDED = "ended"


class Ending:
    """Why the agent's work came to an end."""

    FINISHED = "finished"
    REJECTED = "rejected"
    SETUP_FAILED = "setup-failed"
    SETUP_TIMEOUT = "setup-timeout"
    FETCH_FAILED = "fetch-failed"
    """An input or the checkpoint did not come from its bucket, and the status says why."""
    TIMEOUT = "timeout"
    IDLE = "idle"
    BUDGET = "budget"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    """The agent could not go on, and the status says why."""


class Install(NamedTuple):
    """Packages to install before the job's own setup runs."""

    arguments: Sequence[str] = ()
    """For `uv pip install`."""
    uv: str = "uv"
    """The requirement for the uv to install with."""
    without_uv: str = ""
    """The shell command that installs the same with pip."""
    has_own_index: bool = False
    """Whether these name an index in place of the pod's."""
    has_own_sources: bool = False
    """Whether the project takes packages from places that only uv follows."""
    without_the_project: Sequence[str] | None = None
    """The arguments to turn to if the project itself cannot be built."""
    lock: Sequence[str] | None = None
    """The arguments for `uv sync`, if the project has a lock file."""
    python: str | None = None
    """The version of Python to use in place of the image's."""
    spare_python: str | None = None
    """The version to turn to if the image's will not do, which the plan could not tell."""
    inherited_packages: Sequence[str] = ()
    """The packages that the job takes from the image, and that another Python must be given."""
    judged: Mapping[str, str] = {}
    """The versions that the plan resolved."""
    earlier: Mapping[str, str] = {}
    """The versions or commits that an earlier attempt installed."""
    lines_with_urls: Sequence[str] = ()
    """Those of the requirements files, with variables such as `${TOKEN}` not yet filled in."""
    keeps_torch: bool = False
    """Whether the image's torch is the very build that the lock file names."""
    torch: Sequence[str] = ()
    """The requirement for another torch in place of the job's own."""
    torch_links: Sequence[str] = ()
    """The pages that list it and its companions, in case the pod's indexes lack them."""
    companions: Sequence[str] = ()
    """The torchvision and torchaudio for that torch, wanted only where there was one before."""
    built_with_torch: Sequence[str] = ()
    """The packages whose build is known to import torch. Others show that by failing."""
    imported: Sequence[str] = ()
    """The modules that the job may import."""
    is_optional: bool = False
    """Whether the job is worth starting even if this fails."""


class JobOrder(NamedTuple):
    """Held in the agent's memory only, since `env` may carry secrets."""

    run: str
    attempt: int
    command: Sequence[str]
    """Empty for a dev pod."""
    env: Mapping[str, str]
    python: str | None = None
    setup: str | None = None
    require: tuple[str, ...] = ()
    smoke: str | None = None
    gpus: int = 1
    vram_gb: float = 0
    superseded: int = 0
    """The last attempt whose job ended in a way that calls for running it again."""
    resume_args: Sequence[str] = ()
    resumes: float | None = None
    """When the run began that this one resumes, by the clock that the project's files have."""
    allow: tuple[str, ...] = ()
    is_on_own_machine: bool = False
    nodes: int = 1


class Fingerprints(NamedTuple):
    """Digests of all that setup and the gate depend on. A kept pod repeats only what differs."""

    setup: str
    gate: str


class PodSettings(NamedTuple):
    """What the agent must remember across restarts. Times are in seconds."""

    timeout: float
    setup_timeout: float
    linger: float
    keep_on_failure: float = 0
    idle_timeout: float | None = None
    lifetime: float | None = None
    """How long the budget lasts from now."""
    lasting_volume: bool = False
    collect: tuple[str, ...] = ()
    checkpoint_dir: str | None = None
    cache: tuple[str, ...] = ()
    workdir: str = "."
    project: str = ""
    """What tells this project's caches from others' on a network volume."""
    seconds_a_gb_in: float = 0
    """By how much traffic shortens the lifetime, where it is billed. So does the next."""
    seconds_a_gb_out: float = 0


class WantedContent(NamedTuple):
    """Those of the project's files whose content the pod may have already."""

    entries: Sequence[Entry] = ()
    digests: Sequence[str] = ()
    """The SHA-256 of each."""
    ended: Sequence[str] = ()
    """The folders on the volume in which no job will run again."""


class Software(NamedTuple):
    """What the job ran with."""

    python: str
    packages: Mapping[str, str]


class Downloads(NamedTuple):
    """The sources whose rates a new pod measures."""

    sources: Sequence[DownloadSource]
    floor: float
    """In bytes a second. A source is watched until it is known to be above or below."""


class Failure(NamedTuple):
    """An error in the agent."""

    error: str
    errno: str | None = None
    """Such as ENOSPC, if a system call failed. It tells a bad disk from a defect."""

    @classmethod
    def of(cls, error: Exception) -> Failure:
        number = error.errno if isinstance(error, OSError) else None
        return cls(f"{type(error).__name__}: {error}", errno.errorcode.get(number or 0))


class Usage(NamedTuple):
    """What setup or the job uses now, and has used so far. None is for what cannot be read."""

    seconds: float = 0
    gpu_percent: float | None = None
    """The mean of the GPUs."""
    gpu_memory: float | None = None
    """In bytes, of the fullest GPU."""
    watts: float | None = None
    cpus: float | None = None
    ram: float | None = None
    disk_free: int | None = None
    """In bytes, of the disk that is nearest to being full."""
    disk_size: int | None = None
    bytes_per_second: float = 0
    """Downloaded or written, whichever is more."""
    connections: int = 0
    """Counted only during setup."""

    mean_gpu_percent: float | None = None
    mean_watts: float | None = None
    mean_cpus: float | None = None
    peak_gpu_memory: float | None = None
    peak_ram: float | None = None
    gpus_used: int | None = None
    new_ecc_errors: int = 0
    gpu_idle_for: float = 0
    still_for: float = 0
    """For how long GPU, CPU, output, files and network have all been still."""
    spinning_for: float = 0
    """For how long the same holds, but for GPUs and CPUs that are busy only with waiting."""
    is_collective: bool = False

    @property
    def hung_for(self) -> float:
        """Outside a collective, a kernel that spins may be one that computes in its registers."""
        return max(self.still_for, self.spinning_for if self.is_collective else 0)


_SENT_ONCE = ("first_gate", "second_gate", "recheck", "installed", "software")


class Status(NamedTuple):
    """How the agent and its job are getting on."""

    revision: int = 0
    """Grows with each change. The gates' reports are sent only to a caller who has another."""
    phase: str = AgentPhase.NEW
    boots: int = 0
    ending: str | None = None
    exit_code: int | None = None
    holds_results: bool = False
    has_run_here: bool = False
    """Whether the volume has the job's folder from an earlier attempt."""
    sessions: int = 0
    """The commands of `exec` that somebody is waiting for."""
    output_size: int = 0
    clock: float = 0
    job_age: float | None = None
    """The two machines' clocks may differ, so moments travel as ages."""
    stop_age: float | None = None
    downloaded: int = 0
    uploaded: int = 0
    first_gate: Report | None = None
    second_gate: Report | None = None
    recheck: Report | None = None
    """The report of the gate that `CheckAgain` has started."""
    is_rechecking: bool = False
    failure: Failure | None = None
    disk_full: bool = False
    out_of_memory: bool = False
    left_running: Sequence[str] = ()
    """The commands of the processes that outlived the job."""
    failed_node: str | None = None
    """Of a job on several nodes, the one whose failure ended it."""
    installed: Mapping[str, str] | None = None
    """The version or commit of each package that an `Install` added."""
    software: Software | None = None
    usage: Usage | None = None
    """Of setup until the job starts, and then of the job."""
    transfer: Transfer | None = None
    """None unless the run names a bucket."""
    delivered: Collected | None = None
    """Set once all has been verified in the bucket."""
    output: bytes = b""
    """The job's output from the offset that was asked for."""

    def completed_from(self, earlier: Status) -> Status:
        """Add what the agent leaves out for a caller who has this revision already."""
        if self.revision != earlier.revision:
            return self
        return self._replace(**{name: getattr(earlier, name) for name in _SENT_ONCE})

    def without_what_is_known(self, revision: int) -> Status:
        return self.completed_from(Status(revision))


class Tried(NamedTuple):
    report: Report | None = None
    """None while the gate runs."""


class Collected(NamedTuple):
    """What the user is told of results that have arrived, at home or in a bucket."""

    files: int = 0
    size: int = 0
    has_checkpoint: bool = False
    is_from_elsewhere: bool = False
    """Whether the job wrote some of them outside its folder."""
    missing: Sequence[str] = ()
    left: Mapping[str, int] = {}
    caches: Mapping[str, int] = {}
    changing: Sequence[str] = ()
    """The files that are taken as they are, since something keeps writing to them."""
    renamed: Sequence[Sequence[str]] = ()
    set_aside: bool = False
    started_over: bool = False


class Page(NamedTuple):
    """A part of a listing."""

    entries: Sequence[Entry] = ()
    total: int = 0
    notes: Listing | None = None
    """All of the listing but its entries. It comes with the last page."""
    pending: bool = False
    """Whether the listing is still being made."""
    expired: bool = False
    """Whether the agent was restarted since the first page."""


class FileContents(NamedTuple):
    fresh: Sequence[bool]
    """For each piece, whether its file is as it was listed. Only those are in `data`."""
    data: bytes = b""


class Digested(NamedTuple):
    digest: str | None


class Sizes(NamedTuple):
    sizes: Sequence[int]


class Written(NamedTuple):
    is_taken: bool
    """False if a piece came long before its turn."""


class Kept(NamedTuple):
    obstacle: str | None
    """Why the pod cannot be kept."""
    is_entered: bool
    """Whether `exec` or `cp` may have written to it since it was collected."""


class Taken(NamedTuple):
    is_taken: bool
    cleared: Mapping[str, int] = {}
    """The bytes of what the last job had left, by path."""
    has_setup: bool = False
    commands: int = 0
    """The sessions of `exec` and `ssh` that still run."""


class Merged(NamedTuple):
    conflicts: Sequence[str]
    """The files that were changed on both sides, and stay as the pod has them."""


class Accepted(NamedTuple):
    is_in_time: bool


class CommandOutput(NamedTuple):
    exit_code: int | None
    """Set once the command has ended and all its output has been read."""
    data: bytes = b""


class SshHost(NamedTuple):
    """Without a key or a problem, the pod is still fetching its sshd."""

    key: str | None = None
    user: str = ""
    folder: str = ""
    problem: str | None = None


class Received(NamedTuple):
    has_ended: bool
    data: bytes = b""


class Sent(NamedTuple):
    written: int
    """The offset up to which the pod's server has taken the bytes."""


def summary_of(listing: Listing, update: Update, changing: Sequence[str]) -> Collected:
    named = [entry for entry in listing.entries if entry.name and (entry.is_file or entry.link)]
    return Collected(
        files=len(named),
        size=sum(entry.size for entry in named),
        has_checkpoint=any(map(is_of_the_checkpoint, named)),
        is_from_elsewhere=any(entry.name.startswith(f"{ELSEWHERE}/") for entry in named),
        missing=listing.missing,
        left=listing.left,
        caches=listing.caches,
        changing=changing,
        renamed=update.renamed,
        set_aside=update.set_aside,
        started_over=listing.started_over,
    )


def warning_time(limit: float) -> float:
    """Return how long before a limit of so many seconds its user is told."""
    return min(max(limit / 10, 600), limit / 3)


def stored_name(version: str) -> str:
    """Return the name under which a version of a file waits in the pod."""
    return checksum(ascii(version).encode())[:32]


def logged_exit_code(log: str) -> int | None:
    finished = re.search(rf"{FINISHED_MARKER} (\d+)", log)
    return int(finished[1]) if finished else None
