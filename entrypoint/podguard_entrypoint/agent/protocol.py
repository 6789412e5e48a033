"""What the launcher and the agent say to each other.

Every call is `POST /v1/VERB`. Request and answer alike are one line of JSON followed by any bytes,
with the SHA-256 of the whole in a header. Each verb may be repeated without harm.

The launcher speaks only to the agent of its own release. But any release must be able to end any
pod without loss, so `status`, `dismiss` and the listing `moved-to-volume` never change.
"""

from __future__ import annotations

import errno
import hashlib
import json
import re
import struct
from typing import IO, Any, Iterator, Mapping, NamedTuple, Sequence, TypeVar

from ..files.manifests import Listing, is_of_the_checkpoint
from ..files.result_store import Update
from .buckets.orders import Transfer

VERSION = 1
PORT = 8723
CHECKSUM_HEADER = "X-Podguard-Sha256"
MAX_PIECE = 4 << 20
MAX_WAIT = 15.0

# Lines in the provider's log, which can be read when the port cannot
NO_PYTHON_MARKER = "podguard: this image has no Python 3.8 or later"
STARTED_MARKER = "podguard: the job has started"
TAKEN_MARKER = "podguard: the pod is taken by run"
FINISHED_MARKER = "podguard: the job has finished with exit code"
BUCKET_FAILS_MARKER = "podguard: the bucket fails"
BUCKET_WORKS_MARKER = "podguard: the bucket works again"

# What a job wrote outside its folder comes home under this name, up to so many bytes.
ELSEWHERE, MOST_FROM_ELSEWHERE = "_elsewhere", 5 * 10**9
# The trees that are written to in a pod. The last has a copy's manifest and files on their way.
PROJECT, INPUTS, LIBRARY, RESTORED = "project", "inputs", "library", "restored"
MANIFEST = "manifest.json"
PENDING = "pending"
"""Stands in the status for the report of a gate that is still running."""

# The loader's answers
AGENT_WANTED, AGENT_ACCEPTED = 428, 202

# Output is a log of frames: stream, length, bytes. Setup's output is kept apart from the job's.
STDOUT, STDERR, SETUP = 1, 2, 3
FRAME = struct.Struct("<BI")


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
    instead_of_the_images: Sequence[str] = ()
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
    command: list[str]
    env: dict[str, str]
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


class Status(NamedTuple):
    """The answer to `status`."""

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
    first_gate: dict[str, Any] | None = None
    second_gate: dict[str, Any] | None = None
    last_gate: dict[str, Any] | str | None = None
    failure: dict[str, Any] | None = None
    disk_full: bool = False
    out_of_memory: bool = False
    left_running: Sequence[str] = ()
    """The commands of the processes that outlived the job."""
    installed: Mapping[str, str] | None = None
    """The version or commit of each package that an `Install` added."""
    usage: Mapping[str, Any] | None = None
    """The fields of a `Usage`: of setup until the job starts, and then of the job."""
    transfer: Mapping[str, Any] | None = None
    """The fields of a `Transfer`, if the run names a bucket."""
    delivered: Mapping[str, Any] | None = None
    """The fields of a `Collected`, once all has been verified in the bucket."""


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


_Message = TypeVar("_Message", Status, Listing, Collected, Usage, Transfer)


def updated(message: _Message, fields: Mapping[str, Any]) -> _Message:
    """Return a message with those of the fields that it knows."""
    return message._replace(**{key: fields[key] for key in message._fields if key in fields})


def pack(fields: Mapping[str, Any], data: bytes = b"") -> bytes:
    return json.dumps(fields).encode() + b"\n" + data


def unpack(message: bytes) -> tuple[dict[str, Any], bytes]:
    head, _, data = message.partition(b"\n")
    return json.loads(head), data


def failure(error: Exception) -> dict[str, Any]:
    """Describe an error in the agent. The name of its errno tells a bad disk from a defect."""
    number = error.errno if isinstance(error, OSError) else None
    return {"error": f"{type(error).__name__}: {error}", "errno": errno.errorcode.get(number or 0)}


def checksum(message: bytes) -> str:
    return hashlib.sha256(message).hexdigest()


def stored_name(version: str) -> str:
    """Return the name under which a version of a file waits in the pod."""
    return checksum(ascii(version).encode())[:32]


def logged_exit_code(log: str) -> int | None:
    finished = re.search(rf"{FINISHED_MARKER} (\d+)", log)
    return int(finished[1]) if finished else None


def frames(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield whole frames, and leave the file at the start of the first that is not whole yet."""
    while True:
        start = file.tell()
        header = file.read(FRAME.size)
        stream, length = FRAME.unpack(header) if len(header) == FRAME.size else (0, 0)
        data = file.read(length) if length <= MAX_PIECE else b""
        if not stream or len(data) < length:
            file.seek(start)
            return
        yield stream, data
