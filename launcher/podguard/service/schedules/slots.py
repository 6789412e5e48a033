"""Starts the slots that are due, and retries that could help. What fails becomes an ended run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ...model.plan import Plan
from ...model.request import Request
from ...model.run import Run, RunState, new_id
from ...model.store import Store
from ...supervisor.decisions import retry_could_help
from ...system import trace
from .. import launch
from .calendar import next_slot
from .schedule import Schedule, Schedules

RETRY_PAUSES = (300, 900, 2700)


@dataclass(frozen=True)
class Start:
    schedule: Schedule
    run_id: str
    earlier: list[Run]
    """The slot's tries so far. It inherits their cost and their checkpoint."""
    is_a_trial: bool = False
    """Whether the user asked for it now. It then belongs to no slot, and is not retried."""

    @classmethod
    def trial(cls, schedule: Schedule, run_id: str) -> Start:
        return cls(schedule, run_id, [], is_a_trial=True)

    @classmethod
    def due(cls, schedule: Schedule, store: Store) -> Start | None:
        """Return the schedule's latest try, if its run does not exist yet."""
        if not schedule.tries or store.get(schedule.tries[-1]):
            return None
        earlier = [*filter(None, map(store.get, schedule.tries[:-1]))]
        return cls(schedule, schedule.tries[-1], earlier)

    def apply_to(self, plan: Plan) -> Plan:
        """Say when a failure will be retried, and so need not be posted."""
        done = len(self.schedule.tries) - 1
        if self.is_a_trial or done >= len(RETRY_PAUSES):
            return plan
        deadline = _next_slot(self.schedule) - RETRY_PAUSES[done]
        return replace(plan, retried_until=deadline)


@dataclass(frozen=True)
class Ticked:
    schedule: str
    action: str
    """`started`, `retried` or `skipped`."""
    run: str


def tick(
    schedules: Schedules, store: Store, now: float, start: Callable[[Start], None]
) -> Iterator[Ticked]:
    """Start the runs that are due.

    A run's id is saved before it is started, so a tick that dies is finished by the next.
    """
    with schedules.exclusively():
        for schedule in schedules.all():
            action = _advance(schedule, store, now)
            if action:
                schedules.save(schedule)
            if order := Start.due(schedule, store):
                start(order)
                action = action or "started"
            if action:
                yield Ticked(schedule.name, action, schedule.tries[-1])


def retry_time(schedule: Schedule, last: Run | None) -> float | None:
    if not (last and last.ended and last.conclusion and retry_could_help(last.conclusion)):
        return None
    done = len(schedule.tries) - 1
    return last.ended + RETRY_PAUSES[done] if done < len(RETRY_PAUSES) else None


def _advance(schedule: Schedule, store: Store, now: float) -> str | None:
    last = store.get(schedule.tries[-1]) if schedule.tries else None
    if _next_slot(schedule) <= now:
        schedule.handled_until = now  # which folds every missed slot into this one
        if last and is_running(last):
            return "skipped"
        schedule.tries = [new_id()]
        return "started"
    if (retry_time(schedule, last) or float("inf")) <= now:
        schedule.tries.append(new_id())
        return "retried"
    return None


def _next_slot(schedule: Schedule) -> float:
    return next_slot(schedule.cron, schedule.timezone, schedule.handled_until).timestamp()


def is_running(run: Run) -> bool:
    """Whether a schedule's last run keeps the next from starting.

    A held run counts only while its pod bills.
    """
    return run.state is RunState.ACTIVE or any(a.lease.is_billing for a in run.open_attempts)


def start(order: Start, request: Request, store: Store) -> None:
    """Quote the run with what earlier tries have left of the budget, and start its supervisor."""
    if request.budget:
        spent = sum(earlier.cost(time.time()) for earlier in order.earlier)
        request = replace(request, budget=max(request.budget - spent, 0))
    if cut_off := [earlier for earlier in order.earlier if earlier.checkpoint]:
        request = replace(request, resume=cut_off[-1].id)
    with trace.recording():
        try:
            quote = launch.quote_for(request, store)
            quote.plan = order.apply_to(quote.plan)
            launch.launch(quote, store, order.run_id)
        except Exception as error:  # nobody is watching, so even a defect must be reported
            _record(order, error, store, request)


def record_unstarted(order: Start, error: Exception, store: Store) -> None:
    """Report a slot whose arguments could not even be read. A run that exists is left alone."""
    with trace.recording():
        _record(
            order, error, store, Request(notify=order.schedule.notify, schedule=order.schedule.name)
        )


def _record(order: Start, error: Exception, store: Store, request: Request) -> None:
    if store.get(order.run_id) is None:
        failed = launch.unplanned(order.run_id, request)
        failed.plan = order.apply_to(failed.plan)
        launch.record_failure(store, failed, error)
