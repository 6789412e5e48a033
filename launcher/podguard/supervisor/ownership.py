"""A run or batch has one owner at a time: whoever holds its lock."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from podguard_entrypoint.errors import PodguardError

from .. import providers
from ..model.attempt import Attempt
from ..model.batch import Batch
from ..model.run import Run, RunState
from ..model.store import Store
from ..system import home, locks, processes, trace
from ..system.database import StoreError
from . import events
from .transitions import transition

_TIME_TO_TAKE_OVER = 2
_RESTARTS_IN_A_ROW = 5


def lock_path(run_id: str) -> Path:
    return home.folder("runs", run_id) / "owner.lock"


def has_owner(run_id: str) -> bool:
    return locks.is_held(lock_path(run_id))


def start_supervisor(run: Run | Batch) -> subprocess.Popen[bytes]:
    """Start a process that drives the run, or its whole batch.

    Starting one too many is harmless, since only one gets the lock.
    """
    providers.connect(run.endpoint)  # here, a missing key can still be told to the user
    return processes.spawn("podguard.supervisor", run.id, log=run.log_path)


class OwnerCheck:
    """Starts a supervisor whenever an active run or batch has none, unless they keep dying."""

    def __init__(self, store: Store, run: Run | Batch) -> None:
        self._store = store
        self._run = run
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._started = (0, 0.0)

    def ensure(self) -> None:
        run = self._run
        is_starting = self._supervisor is not None and self._supervisor.poll() is None
        if is_starting or has_owner(run.id) or run.release:
            return
        if self._store.status(run.id)[0] is not RunState.ACTIVE:
            return
        self._store.prove_writable()
        count, at = self._started
        count = count + 1 if time.monotonic() - at < 30 else 1
        if count > _RESTARTS_IN_A_ROW:
            if self._supervisor and self._supervisor.returncode == StoreError.exit_code:
                raise StoreError("the store cannot be written; is its disk full?")
            raise PodguardError(f"the supervisor of run {run.id} keeps dying; see {run.log_path}")
        self._started = (count, time.monotonic())
        self._supervisor = start_supervisor(run)


@contextlib.contextmanager
def supervisor_on_standby(run_id: str) -> Iterator[None]:
    """Start the supervisor of a run that the block is to store, so that it is ready by then."""
    folder = home.folder("runs", run_id)
    log, pipe = folder / trace.FILE, subprocess.PIPE
    process = processes.spawn("podguard.supervisor", run_id, "--standby", log=log, stdin=pipe)
    with cast(IO[bytes], process.stdin):
        try:
            yield
        except BaseException:
            if not (Store().get(run_id) or Store().batch(run_id)):
                process.kill()
                shutil.rmtree(folder, ignore_errors=True)
            raise
    deadline = time.monotonic() + _TIME_TO_TAKE_OVER  # or a watcher would start a second one
    while process.poll() is None and not has_owner(run_id) and time.monotonic() < deadline:
        time.sleep(0.01)


def reopen(store: Store, run_id: str, *, may_start_pod: bool = True) -> bool:
    """Make a held run active again. Returns False if its last owner has not let go yet."""
    with locks.held_if_free(lock_path(run_id)) as mine:
        run = store.get(run_id)
        if mine and run and run.state is RunState.HELD:
            run.state, run.conclusion = RunState.ACTIVE, None
            if may_start_pod:
                run.attempts = [
                    _attached(each, run) if each.is_open else each for each in run.attempts
                ]
            store.save(run)
        return mine


def _attached(attempt: Attempt, run: Run) -> Attempt:
    return transition(attempt, events.Attached(), run.plan).attempt
