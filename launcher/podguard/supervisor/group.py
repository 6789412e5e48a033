"""What the runs of one supervisor have in common: a budget, what their pods show, and spare pods.

A request gives a group of one run, or of a batch's jobs. Each is driven by a thread of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator

from podguard_entrypoint.gate.rules.fatal_error import MACHINE_BLAMES

from ..model.attempt import Attempt, Reason
from ..model.run import Run, RunState
from .budget import SharedBudget


class Group:
    def __init__(self, budget: SharedBudget | None = None) -> None:
        self.budget = budget
        self.spare: list[str] = []
        """The runs whose kept pods any of the others may take, the latest first."""
        self.turn_to_choose = threading.Lock()
        self._open: dict[str, Run] = {}
        self._spent = 0.0
        self._past_attempts: list[tuple[tuple[str, ...], Attempt]] = []

    @property
    def open(self) -> list[Run]:
        """The jobs that have a pod or may get one, each as its owner has it at this moment."""
        return list(self._open.values())

    def admit(self, run: Run) -> None:
        self._open[run.id] = run
        if self.budget:
            self.budget.note(run)

    def note(self, run: Run) -> None:
        """Take the record of an open job that its owner works on from now on."""
        if run.id in self._open and run.state is RunState.ACTIVE:
            self.admit(run)

    def settle(self, run: Run) -> None:
        """Keep of a job that is over only what it has cost and shown."""
        self._past_attempts += [
            (_software(run), each) for each in run.attempts if _shows_something_new(each)
        ]
        self._open.pop(run.id, None)
        self._spent += run.cost(0)
        if self.budget:
            self.budget.settle(run)

    def limit_to(self, dollars: float, parallel: int) -> None:
        """Change the budget, or begin to have one."""
        budget = self.budget or SharedBudget(dollars, parallel, self._spent)
        budget.dollars = dollars
        for run in () if self.budget else self.open:
            budget.note(run)
        self.budget = budget

    def attempts_for(self, run: Run) -> list[Attempt]:
        """Return the other jobs' attempts that hold for this one.

        One with other software shows only what its host is like.
        """
        others = (other for other in self.open if other.id != run.id)
        live = [
            (_software(o), each)
            for o in others
            for each in o.attempts
            if _shows_something_new(each)
        ]
        return [
            attempt
            for software, attempt in (*self._past_attempts, *live)
            if software == _software(run) or (attempt.blame == "host" and not attempt.installed)
        ]

    def have_a_pod(self) -> bool:
        return any(map(_has_a_pod, self.open))

    def may_pass_a_pod_to(self, run: Run) -> bool:
        """Whether another job has a pod, or is getting one and has not been turned away."""
        return any(
            _has_a_pod(other) or (other.state is RunState.ACTIVE and other.waiting_since is None)
            for other in self.open
            if other.id != run.id
        )

    def release_money(self, keepers: list[str]) -> None:
        if self.budget:
            self.budget.release(keepers)

    def spare_for(self, run: Run) -> list[str]:
        return self.spare if can_take_a_pod(run) else []

    def to_try_for(self, run: Run) -> Iterator[str]:
        """Yield each spare pod once, also one that comes free while other jobs take the rest."""
        tried: set[str] = set()
        while untried := [keeper for keeper in self.spare_for(run) if keeper not in tried]:
            tried.add(untried[0])
            yield untried[0]


def can_take_a_pod(run: Run) -> bool:
    """Whether a run wants any pod, as it does until the provider has granted it one.

    One that has begun on a network volume needs its own folder.
    """
    is_tied = run.started is not None and run.plan.terms.volume is not None
    return run.state is RunState.ACTIVE and not (_has_a_pod(run) or is_tied)


def _has_a_pod(run: Run) -> bool:
    attempt = run.current or run.kept
    return run.state is not RunState.HELD and bool(attempt and attempt.lease.pod_id)


def _software(run: Run) -> tuple[str, ...]:
    return run.plan.job.software if run.plan.job else ()


def _shows_something_new(attempt: Attempt) -> bool:
    """Whether other jobs can learn from an attempt. On a pod that has worked, few fail."""
    is_new = attempt.lease.pod_id and not attempt.taken_from
    return bool(is_new or attempt.blame in MACHINE_BLAMES or attempt.reason is Reason.OUTBID)
