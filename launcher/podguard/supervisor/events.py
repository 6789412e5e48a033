"""What can happen to an attempt. A phase reports it, and `transitions` decides what follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from podguard_entrypoint.gate.report import Blame, Finding, Report
from podguard_entrypoint.protocol.messages import Failure, Status, Taken, Usage
from podguard_entrypoint.versions import Version

from ..model.attempt import Reason, ResultState
from ..providers.errors import ProviderError

# While a pod is sought


@dataclass(frozen=True)
class CreateRefused:
    error: ProviderError


@dataclass(frozen=True)
class CreateUnanswered:
    """No pod was found after a create call that got no clear answer."""

    problem: str | None = None
    """Why the provider cannot be asked, so that there may be one after all."""


@dataclass(frozen=True)
class Overpriced:
    """The pod costs more than its offer said, and than is allowed."""


@dataclass(frozen=True)
class QueuedTooLong:
    seconds: float


@dataclass(frozen=True)
class NotNeeded:
    """The pod that it races has won, or has ended the run."""


@dataclass(frozen=True)
class AgentAnswered:
    """For the first time since the pod was created, or started again."""


# Faults


@dataclass(frozen=True)
class HostFailed:
    message: str


@dataclass(frozen=True)
class HostIsPoor:
    message: str
    error_id: str | None = None


@dataclass(frozen=True)
class Rejected:
    """By a gate, or by the provider's log. Without a blame, the fault is podguard's."""

    failures: tuple[Finding, ...]
    blame: Blame | None
    error_id: str | None = None
    needed_cuda: Version = ()


@dataclass(frozen=True)
class AgentFailed:
    failure: Failure


@dataclass(frozen=True)
class UploadFailed:
    message: str


@dataclass(frozen=True)
class SupervisorFailed:
    message: str


@dataclass(frozen=True)
class LimitReached:
    """A limit of the request, or a cancellation, ends the attempt without the agent's help."""

    reason: Reason
    is_unkillable: bool = False
    """Whether the job was told to end, and does not."""


@dataclass(frozen=True)
class PodGone:
    """The provider says that there is no such pod."""


@dataclass(frozen=True)
class PodFoundStopped:
    seen_running: bool = False
    """Whether the job was watched until then, so that it cannot have finished."""


@dataclass(frozen=True)
class PodSilent:
    """It holds results and its agent has not answered for too long."""

    seen_running: bool


# The job


@dataclass(frozen=True)
class GateReported:
    report: Report
    is_first: bool = False


@dataclass(frozen=True)
class TorchSwapped:
    torch: str | None


@dataclass(frozen=True)
class PackagesInstalled:
    versions: Mapping[str, str]


@dataclass(frozen=True)
class JobStarted:
    """The agent is about to be told to start it, or says that it runs."""

    started: float


@dataclass(frozen=True)
class JobNotStarted:
    """The agent says so, although the start was recorded."""


@dataclass(frozen=True)
class JobExited:
    """The rest of its output has yet to come."""

    code: int


@dataclass(frozen=True)
class JobForgotten:
    """The agent offers to start a job that has ended."""


@dataclass(frozen=True)
class UsageSampled:
    usage: Usage


@dataclass(frozen=True)
class Alerted:
    kind: str


@dataclass(frozen=True)
class LimitsChanged:
    """The pod has taken those of `podguard extend`."""


@dataclass(frozen=True)
class BucketChanged:
    is_failing: bool


@dataclass(frozen=True)
class ClockSet:
    """This machine's clock, by so many seconds."""

    jump: float


class Diagnosis(NamedTuple):
    """Why a job failed."""

    findings: tuple[Finding, ...] = ()
    blame: Blame | None = None
    """Set only if the machine is shown to be at fault, so that the job is to move."""
    error_id: str | None = None
    needed_cuda: Version = ()


@dataclass(frozen=True)
class WorkEnded:
    """The agent has come to its end, for the reason that its status gives."""

    status: Status
    diagnosis: Diagnosis = Diagnosis()
    is_from_a_receipt: bool = False
    """Whether the bucket has told this, with the results, so that the pod is needed no more."""


# Results


@dataclass(frozen=True)
class ResultsCollected:
    place: ResultState


@dataclass(frozen=True)
class ResultsLeft:
    """They cannot come home now."""


@dataclass(frozen=True)
class ResultsAboveLimit:
    """More lie outside the job's folder than come home unasked. The next try takes them all."""


@dataclass(frozen=True)
class ResultsDiscarded:
    """By `cancel --discard`."""


@dataclass(frozen=True)
class OpenedToExec:
    """After a failure, as --keep-on-failure asks."""

    since: float


@dataclass(frozen=True)
class ClosedToExec:
    """That time is over."""


@dataclass(frozen=True)
class NothingWritten:
    """The agent says that `exec` has left no more results."""


# A pod that holds results out of reach


@dataclass(frozen=True)
class PodStopped:
    may_start_again: bool


@dataclass(frozen=True)
class StopRefused:
    """The pod goes on billing, and its results may be given up."""


@dataclass(frozen=True)
class StartTried:
    was_cut_off: bool = False
    """Whether its log shows a job that had not finished, and whose work had reached the bucket."""


@dataclass(frozen=True)
class StartFailed:
    is_up: bool
    """Whether the provider shows it running, although its agent does not answer."""


@dataclass(frozen=True)
class Unstartable:
    logged_exit_code: int | None
    """Set if the pod's log shows that the job had finished."""


@dataclass(frozen=True)
class Attached:
    """The user has asked for the results again."""


# The pool


@dataclass(frozen=True)
class PodTaken:
    answer: Taken


@dataclass(frozen=True)
class PodEntered:
    """The run has taken its own kept pod back, to collect what `exec` or `cp` wrote there."""

    now: float


RentalEvent = (
    CreateRefused | CreateUnanswered | Overpriced | QueuedTooLong | NotNeeded | AgentAnswered
)
FaultEvent = (
    HostFailed
    | HostIsPoor
    | Rejected
    | AgentFailed
    | UploadFailed
    | SupervisorFailed
    | LimitReached
    | PodGone
    | PodFoundStopped
    | PodSilent
)
JobEvent = (
    GateReported
    | TorchSwapped
    | PackagesInstalled
    | JobStarted
    | JobNotStarted
    | JobExited
    | JobForgotten
    | UsageSampled
    | Alerted
    | LimitsChanged
    | BucketChanged
    | ClockSet
    | WorkEnded
)
ResultEvent = (
    ResultsCollected
    | ResultsLeft
    | ResultsAboveLimit
    | ResultsDiscarded
    | OpenedToExec
    | ClosedToExec
    | NothingWritten
)
PodEvent = (
    PodStopped
    | StopRefused
    | StartTried
    | StartFailed
    | Unstartable
    | Attached
    | PodTaken
    | PodEntered
)
Event = RentalEvent | FaultEvent | JobEvent | ResultEvent | PodEvent
