"""The supervisor's one loop, for a group of runs: a single one, or the jobs of a batch.

It starts the jobs that are due, gives each run a thread that drives it, and deletes the kept pods
that nobody wants. All that it knows can be worked out again from the store, so it may be killed at
any point.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from ..model.batch import Batch
from ..model.outcome import Outcome
from ..model.run import Run, RunState
from ..model.store import Store
from ..pods.pod import Accounts
from ..system import locks, trace
from ..system.clock import Clock, Timeouts
from . import ending, kept_pods, late_pods, ownership
from .batches import BatchProgress
from .context import RunContext
from .driver import drive
from .group import Group, can_take_a_pod

_TICK_OF_A_BATCH = 0.1
_FAILURES_IN_A_ROW = 3


def supervise(name: str, clock: Clock, timeouts: Timeouts) -> None:
    """Drive a run, or the batch that is named or that it belongs to, unless it has an owner."""
    store = Store()
    run = store.get(name)
    batch = store.batch(run.batch if run else name)
    if batch and not (run and batch.state is RunState.ENDED):
        with (
            locks.held_if_free(ownership.lock_path(batch.id)) as mine,
            trace.recording(batch.log_path),
        ):
            if mine and (batch := store.batch(batch.id)):
                _Supervisor(batch, store.jobs_of(batch.id), store, clock, timeouts).loop()
    elif run:
        with trace.recording(run.log_path):
            _Supervisor(None, [run], store, clock, timeouts).loop()


def own(run_id: str, accounts: Accounts, group: Group) -> RunContext | None:
    """Drive a run until it has ended or is held. Return None if it is not ours to drive."""
    store = Store()
    with locks.held_if_free(ownership.lock_path(run_id)) as mine:
        run = store.get(run_id)
        if not mine or run is None or run.release:
            return None
        with trace.recording(run.log_path):
            context = RunContext(run, store, accounts, group)
            group.note(run)
            accounts.to(run.endpoint)  # without a key, fail before anything is changed
            drive(context, kept_pods.take)
            ending.announce(context)
        return context


class _Supervisor:
    def __init__(
        self, batch: Batch | None, runs: list[Run], store: Store, clock: Clock, timeouts: Timeouts
    ) -> None:
        self._store, self._clock, self._timeouts = store, clock, timeouts
        self._threads = _Threads(clock, timeouts)
        self._batch = BatchProgress(batch, runs, store, clock, timeouts) if batch else None
        self._group = self._batch.group if self._batch else Group()
        self._keepers: list[Run] = []
        """The ended runs that have a kept pod, as the store had them at this step's start."""
        self._kept_since: dict[str, float] = {}
        self._deleting_since: dict[str, float] = {}
        for run in sorted(runs, key=lambda run: run.ended or math.inf):
            self._group.admit(run)
            if not batch or (run.state is RunState.ENDED and _needs_clearing_up(run)):
                self._threads.ensure(run.id, self._see_through)

    def loop(self) -> None:
        """Go on for as long as there is work. Whatever fails here, the runs' threads go on."""
        failures, threads = 0, self._threads
        while True:
            was_busy = threads.any_running
            try:
                self._step()
                failures = 0
            except Exception as error:
                trace.note_crash(error)
                failures += 1
                if failures >= _FAILURES_IN_A_ROW and not threads.any_running:
                    raise
                threads.wait(self._timeouts.pause_after(failures))
            if was_busy and not threads.any_running:
                continue  # a thread has ended during the step, which may have missed its last save
            is_idle = not threads.any_running
            if is_idle and len(threads.errors) >= (_FAILURES_IN_A_ROW if self._batch else 1):
                raise threads.errors[-1]
            is_active = self._batch and self._batch.is_active
            if is_idle and not (failures or is_active or self._waiting_pods()):
                return
            threads.wait(_TICK_OF_A_BATCH if is_active else self._timeouts.retry)

    def _step(self) -> None:
        self._note_progress()
        batch, wanted = self._batch, 0
        try:
            wanted = batch.start_jobs() if batch else 1
        finally:
            self._tend_the_pool(wanted)
            for run in self._group.open if batch else ():
                if run.state is RunState.ACTIVE:
                    self._threads.ensure(run.id, self._see_through)
        if batch:
            now, keepers = self._clock.awake(), {run.id: run for run in self._keepers}
            deleting = self._deleting_since.items()
            batch.hold_or_end(
                [(keepers[name], now - at) for name, at in deleting if name in keepers]
            )

    def _note_progress(self) -> None:
        """Note how far each run has come. Only the store can say that one has ended."""
        keepers = []
        for run in self._group.open:
            is_driven = self._threads.is_running(run.id)
            if not (is_driven and self._store.status(run.id)[0] is RunState.ACTIVE):
                run = self._store.find(run.id)
                self._group.admit(run)
                if run.state is RunState.ENDED and not run.kept:
                    self._group.settle(run)
                elif run.state is RunState.ENDED and not run.release:
                    keepers.append(run)
                if self._batch and run.state is RunState.ENDED:
                    self._batch.note_end(run)
            if self._batch:
                self._batch.note_running(run)
        self._keepers = keepers
        spare = (run for run in self._waiting_pods() if not self._is_due(run))
        self._group.spare = [run.id for run in sorted(spare, key=lambda run: -(run.ended or 0))]

    def _waiting_pods(self) -> list[Run]:
        """Return the runs whose kept pods have yet to be taken or deleted."""
        return [run for run in self._keepers if run.id not in self._deleting_since]

    def _is_due(self, keeper: Run) -> bool:
        waited = self._clock.awake() - self._kept_since.setdefault(keeper.id, self._clock.awake())
        is_overdue = waited >= (keeper.request.keep or self._timeouts.hand_over)  # by any clock
        return is_overdue or not keeper.main_attempts[-1].lease.can_be_taken(self._clock.now())

    def _tend_the_pool(self, wanted: int) -> None:
        """Leave a pod for each run that needs one, and so many more. Have the others deleted."""
        group, runs = self._group, self._group.open
        needed = sum(map(can_take_a_pod, runs))
        taken = {attempt.taken_from for run in runs for attempt in run.attempts}  # just now, too
        group.spare = [keeper for keeper in group.spare if keeper not in taken][: needed + wanted]
        unwanted = [run.id for run in self._waiting_pods() if run.id not in {*group.spare, *taken}]
        group.release_money([*group.spare[:needed], *unwanted])
        for run_id in unwanted:
            self._deleting_since[run_id] = self._clock.awake()
        is_active = self._batch and self._batch.is_active
        for run in self._keepers:
            if run.id in unwanted or (is_active and run.id in self._deleting_since):
                self._threads.ensure(f"{run.id} pod", self._delete_kept_pod)

    def _see_through(self, run_id: str) -> None:
        """Drive a run, and come back for as long as its pod may be billing."""
        clock, timeouts, give_up_at = self._clock, self._timeouts, math.inf
        while context := own(run_id, Accounts(clock, timeouts), self._group):
            self._threads.wake()
            if context.run.state is RunState.ENDED and late_pods.are_awaited(context.run):
                with trace.recording(context.run.log_path):
                    late_pods.delete_until_overdue(context)
            give_up_at = min(give_up_at, clock.awake() + timeouts.offline)
            again_at = clock.awake() + 4 * timeouts.provider_poll
            while clock.awake() < again_at and _may_be_billing(context.store.find(run_id)):
                clock.sleep(timeouts.retry)
            if clock.awake() >= give_up_at or not _may_be_billing(context.store.find(run_id)):
                return
            ownership.reopen(context.store, run_id, may_start_pod=False)

    def _delete_kept_pod(self, name: str) -> None:
        accounts = Accounts(self._clock, self._timeouts)
        kept_pods.delete_when_unused(Store(), name.removesuffix(" pod"), accounts)


class _Threads:
    """Threads by name, of which none runs twice at a time."""

    def __init__(self, clock: Clock, timeouts: Timeouts) -> None:
        self.errors: list[BaseException] = []
        """The errors that have ended threads since one last finished normally."""
        self._clock = clock
        self._timeouts = timeouts
        self._running: set[str] = set()
        self._rests_until: dict[str, float] = {}
        self._news = threading.Event()

    @property
    def any_running(self) -> bool:
        return bool(self._running)

    def is_running(self, name: str) -> bool:
        return name in self._running

    def ensure(self, name: str, work: Callable[[str], None]) -> None:
        """Start a thread, unless it runs, or did a moment ago."""
        if name not in self._running and self._clock.awake() >= self._rests_until.get(name, 0):
            self._running.add(name)
            threading.Thread(target=trace.carried(self._run), args=(name, work), name=name).start()

    def wake(self) -> None:
        self._news.set()

    def wait(self, seconds: float) -> None:
        self._news.wait(seconds)
        self._news.clear()

    def _run(self, name: str, work: Callable[[str], None]) -> None:
        try:
            work(name)
            self.errors = []
        except BaseException as error:
            trace.note_crash(error)
            self.errors.append(error)
        pause = self._timeouts.pause_after(1 + len(self.errors))
        self._rests_until[name] = self._clock.awake() + pause
        self._running.remove(name)
        self.wake()


def _may_be_billing(run: Run) -> bool:
    outcome = run.conclusion and run.conclusion.outcome
    return run.state is RunState.HELD and outcome is Outcome.POD_NOT_GONE


def _needs_clearing_up(run: Run) -> bool:
    return bool(run.request.notify or late_pods.are_awaited(run))
