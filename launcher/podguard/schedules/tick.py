"""Starts the slots that are due and the retries that could help."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..records.run import Run, RunState, new_id
from ..records.spec import ResultOptions
from ..records.store import Store
from ..runs.next_step import retry_could_help
from .calendar import next_slot
from .store import Schedule, Schedules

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

    def apply_to(self, results: ResultOptions) -> ResultOptions:
        """Say when a failure will be retried, and so need not be posted."""
        done = len(self.schedule.tries) - 1
        if self.is_a_trial or done >= len(RETRY_PAUSES):
            return results
        deadline = _next_slot(self.schedule) - RETRY_PAUSES[done]
        return replace(results, retry_follows=True, retry_if_ended_by=deadline)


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

    A held run counts only while its pod's meter runs.
    """
    return run.state is RunState.ACTIVE or bool(
        run.current and run.current.lease.meter.running_since
    )
