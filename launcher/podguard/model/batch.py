"""A batch: one request, run once for each combination of some values. Each job is a run."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path

from ..system import home, trace
from .offer import Endpoint
from .outcome import Conclusion
from .plan import Plan
from .request import Request
from .run import RunState


@dataclass(frozen=True)
class Variations:
    """How the jobs of a batch differ. `{NAME}` in a text stands for one of the name's values."""

    values: dict[str, tuple[str, ...]]
    parallel: int
    arguments: tuple[str, ...]
    """The end of the command."""
    variables: dict[str, str] = field(default_factory=dict)
    """The variables whose value has a `{NAME}`. They are erased when the batch ends."""
    of_setup: tuple[str, ...] = ()
    """The names that setup depends on."""
    of_the_gate: tuple[str, ...] = ()
    """The names that the second gate depends on, including `of_setup`."""
    only: tuple[tuple[str, ...], ...] = ()
    """The combinations to run, if not all."""

    @property
    def count(self) -> int:
        return len(self.only) or math.prod(map(len, self.values.values()))

    def settings(self) -> list[dict[str, str]]:
        """Return each job's values, in the order of the jobs. The last name changes fastest."""
        combinations = self.only or itertools.product(*self.values.values())
        return [dict(zip(self.values, each, strict=True)) for each in combinations]

    def start_of(self, command: tuple[str, ...]) -> tuple[str, ...]:
        """Return the part of a job's command that all jobs share, which `arguments` follow."""
        return command[: len(command) - len(self.arguments)]


@dataclass
class Batch:
    id: str
    plan: Plan
    """The first job's, but with the batch's name, budget, report and notification."""
    variations: Variations
    created: float
    state: RunState = RunState.ACTIVE
    stopped: Conclusion | None = None
    """Why no more jobs are started."""
    conclusion: Conclusion | None = None
    ended: float | None = None
    announced: Conclusion | None = None
    warnings: list[str] = field(default_factory=list)
    release: str | None = None
    """Set while the batch is unfinished work of this earlier release."""

    @property
    def folder(self) -> Path:
        return home.folder("runs", self.id)

    @property
    def request(self) -> Request:
        return self.plan.request

    @property
    def log_path(self) -> Path:
        return self.folder / trace.FILE

    @property
    def endpoint(self) -> Endpoint:
        return self.plan.endpoint

    @property
    def command(self) -> tuple[str, ...]:
        """The command, with the names in place of their values."""
        return (*self.variations.start_of(self.plan.task.command), *self.variations.arguments)

    @property
    def results(self) -> str:
        """The folder or URL below which each job has its own."""
        return (self.plan.buckets and self.plan.buckets.output) or self.plan.results.folder

    def job_id(self, number: int) -> str:
        """Return the id of a job's run. As it is known beforehand, no job can get two runs."""
        return f"{self.id}-{number:0{len(str(self.variations.count))}}"
