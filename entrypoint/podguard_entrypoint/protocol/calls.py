"""What the launcher can ask of the agent. A call is `POST /v1/VERB`, and may be repeated.

The launcher speaks only to the agent of its own release. But any release must be able to end any
pod without loss, so `GetStatus`, `Dismiss` and the listing `moved-to-volume` never change.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Generic, Literal, Sequence, TypeVar, get_args

from ..files.local import PathInfo
from ..files.tree import Entry, Piece
from . import wire
from .buckets import BucketOrder
from .messages import (
    Accepted,
    CommandOutput,
    Digested,
    Downloads,
    FileContents,
    Fingerprints,
    Install,
    JobOrder,
    Kept,
    Merged,
    Page,
    PodSettings,
    Received,
    Sent,
    Sizes,
    SshHost,
    Status,
    Taken,
    Tried,
    Written,
)

Answer = TypeVar("Answer")
Listed = Literal[
    "tree", "path", "results-so-far", "results", "moved-to-volume", "supplied", "stored"
]
BY_VERB: dict[str, type[Call[Any]]] = {}
_VERBS: dict[type, str] = {}


class Call(Generic[Answer]):
    """A request, whose type says what the answer is."""

    def __init_subclass__(cls, verb: str = "") -> None:
        super().__init_subclass__()
        _VERBS[cls] = verb or re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        BY_VERB[_VERBS[cls]] = cls

    @property
    def verb(self) -> str:
        return _VERBS[type(self)]

    def read_answer(self, packed: bytes) -> Answer:
        """Raises ValueError."""
        (kind,) = get_args(vars(type(self))["__orig_bases__"][0])
        answer: Any = None if kind is type(None) else wire.unpack(kind, packed)
        return answer  # type: ignore[no-any-return]


# The job


@dataclass
class GetStatus(Call[Status], verb="status"):
    """Wait so long for another revision, or for output from `offset` on."""

    revision: int
    wait: float
    offset: int | None


@dataclass
class TryTheGate(Call[Tried]):
    """Begin the first gate for a job that holds nothing of the user's, or ask for its report."""

    job: JobOrder


@dataclass
class Configure(Call[None]):
    """Take the job on, and run the first gate."""

    job: JobOrder
    settings: PodSettings
    downloads: Downloads | None = None
    fingerprints: Fingerprints | None = None


@dataclass
class Prepare(Call[None]):
    """Set up, and run the second gate."""

    install: Install | None = None


@dataclass
class Go(Call[None]):
    """Start the job."""


@dataclass
class SetLimits(Call[Accepted]):
    """Change these of the `PodSettings`, unless a limit has ended the job already."""

    timeout: float
    lifetime: float | None
    keep_on_failure: float


@dataclass
class CheckAgain(Call[None]):
    """Run the second gate once more, now that the job has died."""


@dataclass
class Cancel(Call[None]):
    signal: int
    ending: str


@dataclass
class UseBuckets(Call[None]):
    """Take an order, or a later one with fresh keys."""

    order: BucketOrder


@dataclass
class Deliver(Call[None]):
    """Put what there is into the bucket now."""


# The pod


@dataclass
class MarkCollected(Call[None]):
    """Let the pod delete itself, since the results are home, unless there may be more."""


@dataclass
class Keep(Call[Kept]):
    """Wait so long for the next run."""

    seconds: float


@dataclass
class KeepLonger(Call[Accepted]):
    """Wait so long from now, with this much of the budget."""

    seconds: float
    lifetime: float | None


@dataclass
class Take(Call[Taken]):
    """Clear a kept pod for a run, whose setup has this fingerprint."""

    run: str
    setup: str
    cache: Sequence[str]
    lifetime: float | None
    wants_results: bool = False
    """Whether the last job's files are to stay at hand, until the next one starts."""


@dataclass
class Dismiss(Call[None]):
    """Have the pod delete itself now, for a launcher whose key no longer works."""


# Files. A tree is one that `messages` names, or the path of a folder.


@dataclass
class ListFiles(Call[Page], verb="listing"):
    """Ask for a listing's page. The listing is made once for each token."""

    what: Listed
    token: str
    start: int
    path: str = ""
    """For `tree` and `path`."""
    any_size: bool = False
    as_is: bool = False
    """Whether files are taken although they keep changing."""


@dataclass
class Describe(Call[PathInfo]):
    path: str


@dataclass
class Read(Call[FileContents]):
    pieces: Sequence[Piece]


@dataclass
class Digest(Call[Digested]):
    piece: Piece


@dataclass
class Arrived(Call[Sizes]):
    """Ask how much of each file an earlier try has brought."""

    tree: str
    entries: Sequence[Entry]


@dataclass
class Write(Call[Written]):
    tree: str
    pieces: Sequence[Piece]
    is_packed: bool
    data: bytes = b""


@dataclass
class Remove(Call[None]):
    tree: str
    names: Sequence[str]


@dataclass
class MergeChanges(Call[Merged]):
    """Move the tree of changes into the project, and remove these files from that."""

    removed: Sequence[str]


# Commands beside the job. A terminal is its columns and lines.


@dataclass
class ExecStart(Call[None]):
    session: str
    job: JobOrder
    interactive: bool
    terminal: Sequence[int] | None


@dataclass
class ExecRead(Call[CommandOutput]):
    session: str
    offset: int


@dataclass
class ExecWrite(Call[None]):
    """Pass input on. No bytes means its end."""

    session: str
    offset: int
    data: bytes = b""


@dataclass
class ExecSignal(Call[None]):
    session: str
    signal: int


@dataclass
class ExecResize(Call[None]):
    session: str
    terminal: Sequence[int]


# Connections to the pod's own ports, and to its sshd


@dataclass
class TunnelOpen(Call[None]):
    tunnel: str
    port: int


@dataclass
class SshPrepare(Call[SshHost]):
    public_key: str


@dataclass
class SshOpen(Call[None]):
    tunnel: str
    job: JobOrder


@dataclass
class TunnelRead(Call[Received]):
    """Ask for a piece by its number. Those before `confirmed` have arrived."""

    tunnel: str
    number: int
    confirmed: int


@dataclass
class TunnelWrite(Call[Sent]):
    """Pass bytes on. No bytes means that no more will come."""

    tunnel: str
    offset: int
    data: bytes = b""


@dataclass
class TunnelClose(Call[None]):
    tunnel: str
