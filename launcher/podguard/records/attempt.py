"""One execution of a job on a lease: how far the job has come, and where its results are."""

# Annotations are not postponed here: cattrs tells the job's states apart by the type of `kind`.
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Literal

from podguard_entrypoint.agent.protocol import Usage, updated
from podguard_entrypoint.report import Blame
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
    KEEPING = "keeping"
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
    FINISHED = "finished"
    TIMEOUT = "timeout"
    IDLE = "idle"
    BUDGET = "budget"
    CANCELLED = "cancelled"
    DEFECT = "defect"
    """podguard itself failed, at home or in the pod."""


@dataclass
class Attempt:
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
    keep_until: float | None = None
    """Set once the pod has been kept for `exec`."""
    pod_folder: str | None = None
    """The run whose folder on a network volume is used, if that is an earlier one."""

    first_gate: dict[str, Any] | None = None
    gate: dict[str, Any] | None = None
    """The report of the latest gate."""
    swapped_torch: str | None = None
    """The build, such as `2.7.1+cu128`, that was put in place of the job's own."""
    installed: dict[str, str] | None = None
    usage: dict[str, Any] | None = None
    """The fields of the job's latest `Usage`."""
    alerts: tuple[str, ...] = ()
    """The kinds of alert that the user has had about this job."""

    reason: Reason | None = None
    blame: Blame | None = None
    message: str = ""
    error_id: str | None = None
    """The known error that ended the job or kept the container from starting."""
    needed_cuda: Version = ()
    """The driver level that this error asks for."""

    @property
    def job_started(self) -> float | None:
        return None if isinstance(self.job, NotStarted) else self.job.started

    @property
    def job_exit_code(self) -> int | None:
        return self.job.code if isinstance(self.job, Exited | Killed) else None

    @property
    def used(self) -> Usage | None:
        return updated(Usage(), self.usage) if self.usage else None

    @property
    def found_a_faulty_host(self) -> bool:
        return self.blame == "host" and self.reason is not Reason.POOR_HOST

    @property
    def holds_results(self) -> bool:
        return self.results in (ResultState.PENDING, ResultState.REOPENED)

    @property
    def is_collected(self) -> bool:
        return self.results in (ResultState.HOME, ResultState.BUCKET)

    @property
    def phase(self) -> LeaseState | Stage:
        """The lease's state or, while that is ready, what is being done on it."""
        return self.stage if self.lease.state is LeaseState.READY else self.lease.state

    def note_start(self, started: float) -> None:
        self.job, self.results = Running(started), ResultState.PENDING

    def take_back_start(self) -> None:
        """Record the agent's word that the job has not started after all."""
        if isinstance(self.job, Unfinished):
            self.job, self.results = NotStarted(), ResultState.NONE

    def note_exit(self, code: int) -> None:
        if started := self.job_started:
            self.job = Exited(started, code)

    def note_kill(self, code: int | None) -> None:
        if isinstance(self.job, Unfinished):
            self.job = Killed(self.job.started, code)

    def lose_sight(self, *, seen_running: bool) -> None:
        """Record that the job can no longer be watched. A job that has ended stays as it is."""
        if isinstance(self.job, Unfinished):
            self.job = (Interrupted if seen_running else Unknown)(self.job.started)

    def open_to_exec(self, until: float) -> None:
        self.results = ResultState.REOPENED if self.is_collected else ResultState.PENDING
        self.keep_until = until

    def close_to_exec(self) -> None:
        """Record the agent's word that nothing was written while the pod was kept."""
        was_collected = self.results is ResultState.REOPENED
        self.results = self.collected_to if was_collected else ResultState.NONE

    def follow_clock(self, jump: float) -> None:
        """Move the times that limits count from by as much as this machine's clock was set."""
        if not isinstance(self.job, NotStarted):
            self.job = replace(self.job, started=self.job.started + jump)
        meter = self.lease.meter
        meter.running_since = meter.running_since and meter.running_since + jump
