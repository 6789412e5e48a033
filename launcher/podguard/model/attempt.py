"""One execution of a job on a lease: how far the job has come, and where its results are."""

# Annotations are not postponed here: cattrs tells the job's states apart by the type of `kind`.
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from podguard_entrypoint.gate.facts import Survey
from podguard_entrypoint.gate.report import Blame, Report
from podguard_entrypoint.protocol.messages import Usage
from podguard_entrypoint.versions import Version

from .lease import Lease, LeaseState


@dataclass(frozen=True)
class NotStarted:
    kind: Literal["not-started"] = "not-started"


@dataclass(frozen=True)
class Running:
    """The agent has been told to start the job, or says that it runs."""

    started: float
    kind: Literal["running"] = "running"


@dataclass(frozen=True)
class Unknown:
    """The pod is out of sight, and the job may have finished on it."""

    started: float
    kind: Literal["unknown"] = "unknown"


@dataclass(frozen=True)
class Interrupted:
    """We were watching the job run when its pod stopped or fell silent."""

    started: float
    kind: Literal["interrupted"] = "interrupted"


@dataclass(frozen=True)
class Exited:
    """The job came to an end by itself."""

    started: float
    code: int
    kind: Literal["exited"] = "exited"


@dataclass(frozen=True)
class Killed:
    """The agent says that something else ended the job. The attempt's reason says what."""

    started: float
    code: int | None
    kind: Literal["killed"] = "killed"


Unfinished = Running | Unknown | Interrupted
JobState = NotStarted | Unfinished | Exited | Killed


class ResultState(StrEnum):
    NONE = "none"
    """Nothing has run that could write any."""
    PENDING = "pending"
    """The pod may hold some that are nowhere else."""
    HOME = "home"
    BUCKET = "bucket"
    """The pod has verified them in the run's bucket."""
    REOPENED = "reopened"
    """The job's are collected, but the pod is kept open to `exec`, which may write more."""
    DURABLE = "durable"
    """They were not copied, and outlive the pod on a network volume."""
    DISCARDED = "discarded"
    """They were given up: by the user, or because the job runs again."""
    LOST = "lost"
    """The pod was gone before they were copied."""


class Stage(StrEnum):
    """What an attempt does while its lease is ready."""

    TAKING = "taking"
    """Having the agent of a kept pod forget the last run."""
    WORKING = "working"
    COLLECTING = "collecting"
    OPEN_TO_EXEC = "keeping"
    """Waiting for `exec` after a failure, as --keep-on-failure asks."""
    OFFERING = "offering"
    """Having the agent wait for the next run, as --keep asks."""


class Reason(StrEnum):
    """Why an attempt ended."""

    NO_CAPACITY = "no-capacity"
    DECLINED = "declined"
    """The provider turned the offer down in words that may also mean a wrong request or key."""
    UNANSWERED = "unanswered"
    CUT_OFF = "cut-off"
    REFUSED = "refused"
    OVERPRICED = "overpriced"
    REJECTED = "rejected"
    """By a gate, the provider's log or the job's last output; the blame says whose fault it is."""
    POOR_HOST = "poor-host"
    """The host works, but is too slow or too small, and another is to be had."""
    SETUP_FAILED = "setup-failed"
    LOST = "lost"
    OUTBID = "outbid"
    INTERRUPTED = "interrupted"
    """A scheduler took its machines back, from a job that has a checkpoint to go on from."""
    FINISHED = "finished"
    TIMEOUT = "timeout"
    IDLE = "idle"
    BUDGET = "budget"
    CANCELLED = "cancelled"
    QUEUED_TOO_LONG = "queued-too-long"
    NOT_NEEDED = "not-needed"
    """The run had two pods in a race, which the other has decided."""
    DEFECT = "defect"
    """podguard itself failed, at home or in the pod."""


@dataclass(frozen=True)
class Attempt:
    """It changes only through `supervisor.transitions`, which has the rule for each event."""

    run: str
    number: int
    lease: Lease
    stage: Stage = Stage.WORKING
    job: JobState = NotStarted()
    results: ResultState = ResultState.NONE
    collected_to: ResultState = ResultState.HOME
    """Where the results went when they were last collected, if they were."""
    bucket_was_failing: bool = False
    """Whether its work was coming home, when last seen, for want of a bucket that works."""
    takes_any_size: bool = False
    """Whether the pod was stopped with results above the limit, which `attach` then fetches."""
    open_since: float | None = None
    """When the pod was opened to `exec` and `ssh` after its job, if it was."""
    starts_left: int = 1
    """How often the pod may still be started if it is found stopped. `attach` allows one more."""
    taken_from: str | None = None
    """The run that had kept the pod, if it was not rented anew."""
    pod_folder: str | None = None
    """The run whose folder on a network volume is used, if that is an earlier one."""

    first_gate: Report | None = None
    gate: Report | None = None
    """The report of the latest gate."""
    swapped_torch: str | None = None
    """The build, such as `2.7.1+cu128`, that was put in place of the job's own."""
    installed: Mapping[str, str] | None = None
    usage: Usage | None = None
    alerts: tuple[str, ...] = ()
    """The kinds of alert that the user has had about this job."""

    reason: Reason | None = None
    blame: Blame | None = None
    message: str = ""
    error_id: str | None = None
    """The known error that ended the job or kept the container from starting."""
    needed_cuda: Version = ()
    """The driver level that this error asks for."""
    blamed_nodes: tuple[str, ...] = ()
    """Of several, those on which the gate or the job has failed."""
    outlived_by: int | None = None
    """The attempt that it raced, if that one went on and so decides about the run."""

    @property
    def job_started(self) -> float | None:
        return None if isinstance(self.job, NotStarted) else self.job.started

    @property
    def job_exit_code(self) -> int | None:
        return self.job.code if isinstance(self.job, Exited | Killed) else None

    @property
    def found_a_faulty_host(self) -> bool:
        return self.blame == "host" and self.reason is not Reason.POOR_HOST

    @property
    def was_interrupted(self) -> bool:
        """Whether it ended as its kind of pod is meant to, which uses up no attempt."""
        return self.reason in (Reason.OUTBID, Reason.INTERRUPTED)

    @property
    def is_diagnosed(self) -> bool:
        """Whether the job's exit has been judged."""
        return self.reason is Reason.FINISHED or self.error_id is not None

    @property
    def holds_results(self) -> bool:
        return self.results in (ResultState.PENDING, ResultState.REOPENED)

    @property
    def is_collected(self) -> bool:
        return self.results in (ResultState.HOME, ResultState.BUCKET)

    @property
    def survey(self) -> Survey:
        """The machine and the software, as the latest gate found them."""
        return self.gate.survey if self.gate else Survey()

    @property
    def is_open(self) -> bool:
        """Whether its run still has work to do on the pod, or about it."""
        return self.lease.holder == self.run and self.lease.state is not LeaseState.GONE

    @property
    def phase(self) -> LeaseState | Stage:
        """The lease's state or, while that is ready, what is being done on it."""
        if self.lease.payer != self.run:
            return LeaseState.KEPT  # as this attempt left it
        return self.stage if self.lease.state is LeaseState.READY else self.lease.state

    @property
    def began(self) -> float:
        """When its pod was asked for, or taken from the pool."""
        return self.lease.charges_of(self.run)[0].since if self.taken_from else self.lease.began

    def billed_seconds(self, now: float) -> float:
        return sum(charge.seconds(now) for charge in self.lease.charges_of(self.run))

    def idle_seconds(self, now: float) -> float:
        """Return for how long the pod has waited for another run after this one."""
        return sum(each.seconds(now) for each in self.lease.charges_of(self.run) if each.is_idle)

    def rent(self, now: float) -> float:
        return self.billed_seconds(now) * self.lease.price / 3600

    @property
    def traffic_cost(self) -> float:
        offer, charges = self.lease.offer, self.lease.charges_of(self.run)
        of_the_image = offer.traffic_cost if self.lease.pod_id and not self.taken_from else 0
        inwards = sum(charge.downloaded_gb for charge in charges) * offer.traffic_price
        outwards = sum(charge.uploaded_gb for charge in charges) * offer.upload_price
        return of_the_image + inwards + outwards

    def cost(self, now: float) -> float:
        return self.rent(now) + self.traffic_cost
