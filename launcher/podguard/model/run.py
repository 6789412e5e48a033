"""A run: a request, and the attempts to carry it out."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from ..system import home, trace
from .attempt import Attempt, Reason, ResultState
from .lease import Lease
from .offer import Endpoint
from .outcome import Conclusion
from .plan import Plan
from .request import Request

AGENT_FILE, LIBRARY_FILE = "agent.pyz", "library.tar.gz"


class RunState(StrEnum):
    ACTIVE = "active"
    HELD = "held"
    """Nothing drives it, but a pod remains: stopped with results, or not confirmed gone."""
    ENDED = "ended"


@dataclass
class Run:
    id: str
    plan: Plan
    created: float
    state: RunState = RunState.ACTIVE
    attempts: list[Attempt] = field(default_factory=list)
    conclusion: Conclusion | None = None
    ended: float | None = None
    waiting_since: float | None = None
    offers_valid_from: float = 0
    """Refusals for want of capacity before this time are forgotten, as stock changes."""
    rents_no_more: bool = False
    announced: Conclusion | None = None
    checkpoint: str | None = None
    """Where the last whole checkpoint of a job that did not finish is: a folder, or a run's URL."""
    warnings: list[str] = field(default_factory=list)
    """What the user must not miss, for the closing lines and the report."""
    advice: str = ""
    """How the next run could cost less."""
    left_behind: dict[str, int] = field(default_factory=dict)
    """The bytes of what the job made and was deleted with its pod, by path."""
    caches: dict[str, int] = field(default_factory=dict)
    """The bytes of each cache that stayed in the pod."""
    release: str | None = None
    """Set while the run is unfinished work of this earlier release."""
    share: float | None = None
    """The dollars of its batch's budget that may go on this run's booting and running."""
    limits_adopted: int = 0
    """The number of the last change of limits that is in the plan."""
    limits_in_the_pod: int = 0
    """That of the last which its pod has confirmed."""

    @property
    def folder(self) -> Path:
        return home.folder("runs", self.id)

    @property
    def batch(self) -> str | None:
        return self.plan.job.batch if self.plan.job else None

    @property
    def request(self) -> Request:
        return self.plan.request

    @property
    def log_path(self) -> Path:
        return self.folder / trace.FILE

    @property
    def results_folder(self) -> Path:
        return Path(self.plan.results.folder, self.id)

    @property
    def bucket_folder(self) -> str | None:
        """The URL under which the run's pods put its results."""
        output = self.plan.buckets and self.plan.buckets.output
        return f"{output}/{self.id}" if output else None

    @property
    def results(self) -> str | None:
        """Where the results are, if there are any: a folder here, or a URL."""
        is_at_home = self.results_folder.is_dir()
        states = [each.collected_to for each in self.attempts if each.job_started]
        came_home = is_at_home and states[-1:] != [ResultState.BUCKET]
        if self.bucket_folder and states and not came_home:
            return self.bucket_folder
        return str(self.results_folder) if is_at_home else None

    @property
    def library_path(self) -> Path:
        return self.folder / LIBRARY_FILE

    @property
    def agent_path(self) -> Path:
        return self.folder / AGENT_FILE

    @property
    def leases(self) -> list[Lease]:
        return [attempt.lease for attempt in self.attempts]

    @property
    def rented(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.lease.pod_id]

    @property
    def main_attempts(self) -> list[Attempt]:
        """All but those that have dropped out of a race."""
        return [attempt for attempt in self.attempts if attempt.outlived_by is None]

    @property
    def last_attempt(self) -> Attempt | None:
        """The attempt that decides how the run goes on."""
        return next(reversed(self.main_attempts), None)

    @property
    def last_rented(self) -> Attempt | None:
        return next((each for each in reversed(self.main_attempts) if each.lease.pod_id), None)

    @property
    def open_attempts(self) -> list[Attempt]:
        """Those that have a pod or may get one. Several may wait at once, and one does the work."""
        return [attempt for attempt in self.attempts if attempt.is_open]

    @property
    def current(self) -> Attempt | None:
        in_order = sorted(self.open_attempts, key=lambda each: each.outlived_by is None)
        return in_order[-1] if in_order else None

    @property
    def kept(self) -> Attempt | None:
        """The attempt whose pod waits in the pool, at this run's cost."""
        last = self.last_attempt
        return last if last and last.lease.is_idle and last.lease.payer == self.id else None

    @property
    def started(self) -> float | None:
        """When the job first started."""
        return next(filter(None, (attempt.job_started for attempt in self.attempts)), None)

    @property
    def endpoint(self) -> Endpoint:
        """The provider of the run's pod, or of its latest one, or else the first that it names."""
        latest = self.current or self.last_rented
        return latest.lease.endpoint if latest else self.plan.endpoint

    @property
    def attempts_used(self) -> int:
        """The pods that count towards --max-attempts. A kept one does only once it runs the job.

        One that was interrupted does not, and neither does one that it has beaten in a race.
        """
        used = (each for each in self.rented if each.job_started or not each.taken_from)
        free = {each.number for each in self.attempts if each.was_interrupted}
        beaten = {each.number for each in self.attempts if each.reason is Reason.NOT_NEEDED}
        return sum(
            not (each.number in free or (each.number in beaten and each.outlived_by in free))
            for each in used
        )

    @property
    def interruptions(self) -> int:
        return sum(attempt.was_interrupted for attempt in self.rented)

    @property
    def budget(self) -> float | None:
        return self.plan.request.budget if self.share is None else self.share

    @property
    def spendable(self) -> float | None:
        """What may go on booting and running."""
        budget = self.plan.request.budget
        if budget is None or self.share is not None:
            return self.share
        return budget - for_ending(budget)

    def cost(self, now: float) -> float:
        return sum(attempt.cost(now) for attempt in self.attempts)

    def output_path(self, attempt: Attempt) -> Path:
        return self.folder / f"output-{attempt.number}"


def for_ending(budget: float) -> float:
    """Return the part of a budget that is set aside to collect from a pod and delete it."""
    return min(budget * 0.05, 0.25)


def new_id() -> str:
    return secrets.token_hex(4)
