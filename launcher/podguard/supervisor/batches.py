"""The batch's own part of the supervisor: it starts the jobs, and in the end ends or holds it."""

from __future__ import annotations

import json
import signal
from dataclasses import replace
from pathlib import Path

from ..model.batch import Batch
from ..model.outcome import Conclusion, Outcome
from ..model.run import Run, RunState
from ..model.store import Store
from ..pods.release import not_confirmed_gone
from ..system import trace
from ..system.clock import Clock, Timeouts
from ..system.units import counted
from . import checkpoints, pending_jobs
from .budget import SharedBudget
from .ending import clear_up
from .group import Group
from .reports import conclusion_of, post_report_of_batch, report_of_batch
from .results import describe


class BatchProgress:
    def __init__(
        self, batch: Batch, runs: list[Run], store: Store, clock: Clock, timeouts: Timeouts
    ) -> None:
        self._batch, self._store, self._clock, self._timeouts = batch, store, clock, timeouts
        self._parallel = min(batch.variations.parallel, batch.variations.count)
        self._queue = pending_jobs.BatchJobs(
            batch.variations, pending_jobs.without_a_run(batch, runs)
        )
        self._unfinished = {run.id for run in runs}
        self._limits_adopted = 0
        dollars = batch.request.budget
        self.group = Group(SharedBudget(dollars, self._parallel) if dollars else None)

    @property
    def is_active(self) -> bool:
        return self._batch.state is RunState.ACTIVE

    def note_running(self, run: Run) -> None:
        self._queue.has_started_a_job |= run.started is not None

    def note_end(self, run: Run) -> None:
        if run.id in self._unfinished:
            self._queue.note_end(run)
            self._unfinished.remove(run.id)
            outcome = run.conclusion and run.conclusion.outcome
            trace.note("job-ended", job=run.id, outcome=outcome, log=run.log_path)

    def start_jobs(self) -> int:
        """Store a run for each job that can start. Return how many more spare pods are wanted."""
        batch, group, now = self._batch, self.group, self._clock.now()
        batch.state = self._store.status(batch.id)[0]
        if batch.state is RunState.ENDED:
            return self._pods_to_keep()
        self._pass_on_cancellation()
        self._adopt_limits()
        pace = pending_jobs.pace(
            batch, self._queue, self._open, group, now, self._timeouts.head_start
        )
        if pace.stop:
            self._stop(pace.stop)
        for run in self._open if batch.stopped else ():
            if run.started is None and not self._store.cancellation(run.id):
                self._store.request_cancel(run.id, signal.SIGTERM)
        if group.budget:
            group.budget.places = max(pace.places, 1)
        group.release_money(group.spare[: pace.to_start])
        for started in range(pace.to_start):
            if not self._start_a_job():
                return pace.to_start - started
        return self._parallel if pace.is_in_doubt else self._pods_to_keep()

    def hold_or_end(self, deleting: list[tuple[Run, float]]) -> None:
        """`deleting` has the jobs whose kept pods are being deleted, and for how many seconds."""
        batch, store, now, runs = self._batch, self._store, self._clock.now(), self._open
        if batch.state is RunState.ENDED:
            pass
        elif any(run.state is not RunState.HELD for run in runs):
            if batch.state is RunState.HELD:
                store.move_batch(batch.id, RunState.HELD, RunState.ACTIVE)
                batch.state = RunState.ACTIVE
        elif any(seconds < self._timeouts.delete for _, seconds in deleting):
            pass
        elif runs or deleting:
            if batch.state is RunState.ACTIVE:
                _hold(batch, store, runs, [keeper for keeper, _ in deleting], now)
        elif batch.stopped or not self._queue.pending:
            self._batch = _end(batch, store, now)
        _announce(self._batch, store, now)

    @property
    def _open(self) -> list[Run]:
        return [run for run in self.group.open if run.id in self._unfinished]

    def _pass_on_cancellation(self) -> None:
        if (asked := self._store.cancellation(self._batch.id)) is None:
            return
        self._stop(Conclusion.of(Outcome.CANCELLED, "The batch was cancelled.", 128 + asked.signal))
        for run in self._open:
            has = self._store.cancellation(run.id)
            if not has or has.times < asked.times or has.discard < asked.discard:
                self._store.request_cancel(run.id, asked.signal, discard=asked.discard)

    def _adopt_limits(self) -> None:
        batch, before = self._batch, self._batch.plan
        for number, limits in self._store.limit_changes(batch, after=self._limits_adopted):
            batch.plan, self._limits_adopted = batch.plan.with_limits(limits), number
        if batch.plan is not before:
            if dollars := batch.request.budget:
                self.group.limit_to(dollars, self._parallel)
            self._store.save_batch(batch)

    def _start_a_job(self) -> bool:
        budget, now = self.group.budget, self._clock.now()
        run = pending_jobs.run_of(self._batch, self._queue.pending[0], now)
        if budget and not budget.admits(run, now):
            return False
        run.limits_adopted = run.limits_in_the_pod = self._limits_adopted
        try:
            if run.request.resume:
                checkpoints.go_on_from(run, self._store.find(run.request.resume))
        except OSError as error:
            text = (
                f"The checkpoint of job {run.request.resume} cannot be copied: {describe(error)}."
            )
            self._stop(Conclusion.of(Outcome.ERROR, text))
            self.group.settle(run)
            return False
        pending_jobs.give_files(self._batch, run)
        self._store.save(run)
        del self._queue.pending[0]
        self._unfinished.add(run.id)
        self.group.admit(run)
        return True

    def _stop(self, why: Conclusion) -> None:
        if not self._batch.stopped:
            self._store.save_batch(replace(self._batch, stopped=why))
            self._batch.stopped = why
            trace.note("batch-stopped", text=why.message)

    def _pods_to_keep(self) -> int:
        """Return 1 if --keep asks for a pod to outlast the batch, and no later one is in sight."""
        asked = self._store.cancellation(self._batch.id)
        is_wanted = self._batch.request.keep and not (asked and asked.signal != signal.SIGINT)
        return 1 if is_wanted and not any(map(pending_jobs.has_begun, self._open)) else 0


def _end(batch: Batch, store: Store, now: float) -> Batch:
    """Store the batch as ended, without its secrets, and return it so."""
    ended = replace(
        batch,
        plan=batch.plan.without_secrets(),
        variations=replace(batch.variations, variables={}),
        state=RunState.ENDED,
        conclusion=conclusion_of(batch, store.jobs_of(batch.id)),
        ended=now,
    )
    _write_report(ended, store, now)
    store.save_batch(ended)
    return ended


def _hold(batch: Batch, store: Store, held: list[Run], undeleted: list[Run], now: float) -> None:
    """Let the batch rest, since pods remain about which nothing can be done for now."""
    causes = [
        Conclusion.of(
            Outcome.POD_NOT_GONE,
            f"Pod {lease.pod_id} {not_confirmed_gone(lease)}; run `podguard sweep`.",
        )
        for lease in (run.main_attempts[-1].lease for run in undeleted)
    ]
    causes += [run.conclusion for run in held if run.conclusion]
    worst = max(causes, key=lambda cause: cause.outcome is Outcome.POD_NOT_GONE)
    waits = f"The batch waits with {counted(len(causes), 'pod')}."
    advice = f"`podguard attach {batch.id}` goes on with it."
    batch.conclusion = replace(worst, message=f"{waits} {worst.message} {advice}")
    _write_report(replace(batch, state=RunState.HELD), store, now)
    store.save_batch(batch)
    store.move_batch(batch.id, RunState.ACTIVE, RunState.HELD)
    batch.state = store.status(batch.id)[0]


def _announce(batch: Batch, store: Store, now: float) -> None:
    """Post the report when the batch is first held, and clear up too when it has ended."""
    conclusion = batch.conclusion
    if batch.state is RunState.ACTIVE or not conclusion or conclusion == batch.announced:
        return
    if batch.state is RunState.HELD and batch.announced:
        return
    if batch.state is RunState.ENDED:
        clear_up(batch)
    if not post_report_of_batch(batch, store.jobs_of(batch.id), now):
        _warn(batch, "The --notify URL did not accept the report.")
    batch.announced = conclusion
    if batch.state is RunState.ENDED:
        batch.plan = batch.plan.without_notify()
    batch.state = store.status(batch.id)[0]  # it may have been taken up again meanwhile
    store.save_batch(batch)


def _write_report(batch: Batch, store: Store, now: float) -> None:
    if path := batch.plan.results.report:
        report = report_of_batch(batch, store.jobs_of(batch.id), now)
        try:
            Path(path).write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            _warn(batch, f"Cannot write the report: {error}.")


def _warn(batch: Batch, text: str) -> None:
    if text not in batch.warnings:
        batch.warnings.append(text)
