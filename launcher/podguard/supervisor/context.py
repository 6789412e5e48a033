"""What every step of a run has at hand, and the one way in which a phase reports an event."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from podguard_entrypoint.gate.report import Finding

from ..model import secrets
from ..model.attempt import Attempt, Reason
from ..model.lease import Lease, LeaseState
from ..model.notice import Level, Notice
from ..model.offer import Endpoint
from ..model.outcome import Conclusion
from ..model.plan import ExpectedSoftware, Plan
from ..model.request import Request
from ..model.run import Run
from ..model.store import Cancellation, Store
from ..planning.constraints import Constraints, for_each_provider
from ..pods.channel import Channel
from ..pods.pod import Accounts, LeasedPod
from ..providers.provider import Pod, Provider
from ..system import trace
from ..system.clock import Clock, Timeouts
from ..system.database import StoreError
from ..system.safeguards import safeguard
from ..system.trace import passing_over
from . import events, permissions
from .group import Group
from .permissions import Reach
from .transitions import transition

_ACTIVITY_EVERY = 0.25


class HoldError(Exception):
    """The run cannot go on for now, and a pod remains."""

    def __init__(self, conclusion: Conclusion) -> None:
        super().__init__(conclusion.message)
        self.conclusion = conclusion


@dataclass
class Memory:
    """What a run's owner remembers and does not store."""

    saves: int = 0
    next_search_for_late_pods: float = 0
    deletes_put_off: dict[int, float] = field(default_factory=dict)
    """When to try again, by the number of an attempt that has lost a race."""
    activity: tuple[str, str, float] = ("", "", 0)
    said: set[str] = field(default_factory=set)
    accepted: set[Endpoint] = field(default_factory=set)


@dataclass
class RunContext:
    """A run in the hands of its owner, who is also the holder of its leases."""

    run: Run
    store: Store
    accounts: Accounts
    group: Group = field(default_factory=Group)
    memory: Memory = field(default_factory=Memory)

    @property
    def plan(self) -> Plan:
        return self.run.plan

    @property
    def request(self) -> Request:
        return self.run.request

    @property
    def clock(self) -> Clock:
        return self.accounts.clock

    @property
    def timeouts(self) -> Timeouts:
        return self.accounts.timeouts

    @property
    def cancellation(self) -> Cancellation | None:
        return self.store.cancellation(self.run.id)

    @property
    def may_discard(self) -> bool:
        return self.store.may_discard(self.run.id)

    def of(self, attempt: Attempt) -> AttemptContext:
        index = next(i for i, each in enumerate(self.run.attempts) if each.number == attempt.number)
        return AttemptContext(self.run, self.store, self.accounts, self.group, self.memory, index)

    def to_rent_from(self, endpoint: Endpoint) -> Provider:
        """One of several providers may have been down during planning, and has to agree now."""
        provider = self.accounts.to(endpoint)
        if endpoint in self.plan.other_endpoints and endpoint not in self.memory.accepted:
            provider.accept(self.plan.terms)
            self.memory.accepted.add(endpoint)
        return provider

    def constraints(self, run: Run | None = None) -> list[Constraints]:
        others = self.group.attempts_for(self.run)
        return for_each_provider(run or self.run, self.store, self.clock.now(), others)

    def save(self) -> None:
        self.store.save(self.run)
        self.group.note(self.run)
        self.memory.saves += 1

    def adopt_limits(self) -> None:
        """Take over what `extend` has asked for. It is stored with the next save."""
        run = self.run
        for number, limits in self.store.limit_changes(run, after=run.limits_adopted):
            run.plan, run.limits_adopted = run.plan.with_limits(limits), number

    def say(
        self, event: str, text: str, level: Level = "info", findings: Iterable[Finding] = ()
    ) -> None:
        """Tell whoever watches."""
        run, findings = self.run, tuple(findings)
        text = secrets.masked(text, run.plan.task.secrets)
        trace.note(event, text=text, findings=[finding.to_json() for finding in findings])
        printing = [each for each in run.attempts if run.output_path(each).exists()]
        place = (
            (printing[-1].number, run.output_path(printing[-1]).stat().st_size) if printing else ()
        )
        with passing_over(StoreError):  # only what decides the next step must be stored
            self.store.add_notice(
                run.id, Notice(event, text, level, findings, self.clock.now(), *place)
            )

    def say_once(self, event: str, warning: str) -> None:
        if warning not in self.memory.said:
            self.memory.said.add(warning)
            self.say(event, warning, "warning")

    def warn_at_the_end(self, text: str) -> None:
        """Put a warning into the closing lines and the report, with the next save."""
        if text not in self.run.warnings:
            self.run.warnings.append(text)

    def doing(self, topic: str, detail: str = "") -> None:
        """Show what is being waited for. A detail that keeps changing is stored now and then."""
        last_topic, last_detail, at = self.memory.activity
        is_due = detail != last_detail and self.clock.awake() - at >= _ACTIVITY_EVERY
        if topic != last_topic or is_due:
            self.memory.activity = (topic, detail, self.clock.awake())
            with passing_over(StoreError):
                self.store.set_activity(self.run.id, f"{topic}: {detail}" if detail else topic)


@dataclass
class AttemptContext(RunContext):
    """The same, for one of the run's attempts."""

    index: int = -1

    @property
    def attempt(self) -> Attempt:
        """As it is now. An attempt is a value, which each event replaces."""
        return self.run.attempts[self.index]

    @property
    def lease(self) -> Lease:
        return self.attempt.lease

    @property
    def software(self) -> ExpectedSoftware:
        return self.plan.software.at(self.lease.endpoint)

    @property
    def rival(self) -> Attempt | None:
        """The run's other pod that is starting, if there is one."""
        others = (each for each in self.run.open_attempts if each is not self.attempt)
        return next((each for each in others if each.phase is LeaseState.BOOTING), None)

    @property
    def pod(self) -> LeasedPod:
        return self.accounts.pod(self.lease, self)

    @property
    def output_path(self) -> Path:
        return self.run.output_path(self.attempt)

    def channel(self) -> Channel:
        return Channel(self.lease, self.run.agent_path)

    def report(self, event: events.Event, *, save: bool = True) -> None:
        """Apply the rule for an event, store what follows from it, and tell whoever watches."""
        before, rival = self.attempt.phase, self.rival
        self.adopt_limits()
        attempt, state, notice = transition(
            self.attempt, event, self.plan, self.cancellation, rival.number if rival else None
        )
        is_decided = attempt.reason or state is LeaseState.READY
        if rival and is_decided and not attempt.outlived_by:  # in the same save, or both would act
            self.of(rival).report(events.NotNeeded(), save=False)
        attempt.lease.move(state or attempt.lease.state)
        self.run.attempts[self.index] = attempt
        if attempt.phase is not before:
            name = type(event).__name__
            trace.note("phase", attempt=attempt.number, after=name, was=before, now=attempt.phase)
        if save:
            self.save()
        if notice:
            self.say(notice.event, notice.text, notice.level, notice.findings)

    def follows_a_cancellation(self, pod: Pod) -> bool:
        """Cancel the run if somebody has cancelled its pod, or it would only get another."""
        if pod.was_cancelled and not self.cancellation:
            self.store.request_cancel(self.run.id, signal.SIGTERM)
        return pod.was_cancelled

    def may_delete(self, reach: Reach = Reach.POSSIBLE) -> bool:
        return permissions.may_delete(self.attempt, self.plan, self.cancellation, reach)

    def other_attempts(self) -> list[Attempt]:
        """Return the run's other attempts, and then those that its batch has learnt from."""
        own = (other for other in self.run.attempts if other is not self.attempt)
        return [*own, *self.group.attempts_for(self.run)]

    def failed_before(self, error_id: str) -> bool:
        """Whether another host was blamed for this very error, which then is not the hosts'.

        Those of other jobs do not count: among a batch's many hosts, two may well be alike.
        """
        others = (other for other in self.run.attempts if other is not self.attempt)
        return any(other.blame == "host" and other.error_id == error_id for other in others)

    @safeguard("a pod knows its budget")
    def affordable_seconds(self, dollars: float | None = None) -> float | None:
        """Return how much longer the budget, or so much in its place, pays for this pod."""
        dollars = self.run.spendable if dollars is None else dollars
        if dollars is None or not self.lease.price:
            return None
        return (dollars - self.run.cost(self.clock.now())) * 3600 / self.lease.price

    def is_over_budget(self) -> bool:
        left = self.affordable_seconds()
        return left is not None and left <= 0

    def limit_reached(self) -> Reason | None:
        """Return why this attempt may not go on, whatever its pod is doing."""
        started = self.attempt.job_started
        self.adopt_limits()
        if self.cancellation:
            return Reason.CANCELLED
        if self.is_over_budget():
            return Reason.BUDGET
        is_late = started and self.clock.now() - started >= self.plan.timeout
        return Reason.TIMEOUT if is_late else None
