"""Keeps the pod after its job, and makes it ready for another run of the same project."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil

from .. import storage
from . import clock, installing, leftovers, results
from .output import Output
from .protocol import TAKEN_MARKER, AgentPhase, Ending, checksum
from .state import AgentState
from .system_log import tell_provider


def keep(state: AgentState, seconds: float) -> bool:
    """Offer the pod to another run for so many seconds. Return False if it cannot be kept."""
    is_whole = state.has_project and state.ending != Ending.FAILED
    if state.phase != AgentPhase.ENDED or state.dismissed or not is_whole:
        return False
    if state.kept_until is None:
        results.record_baseline(state)  # if no job has run
        leftovers.note(state, leftovers.JOB, storage.load(results.baseline_path(state)))
    state.update(kept_until=clock.now() + seconds, holds_results=False)
    return True


def hand_over(state: AgentState, output: Output, run: str) -> bool:
    """Forget the last job, unless the pod's time is up. Return whether the pod is this run's."""
    with state.changed:
        is_on_offer = clock.now() < (state.kept_until or 0) and not state.dismissed
        if is_on_offer and state.taken_by != run:
            with contextlib.suppress(FileNotFoundError):
                os.replace(results.baseline_path(state), _earlier_baseline(state))
            for name in ("finished.json", "checkpoint.json"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(state.run_folder, name))
            shutil.rmtree(results.rescue_folder(state), ignore_errors=True)
            output.clear()
            tell_provider(f"{TAKEN_MARKER} {run}")
            state.begin_again(run)
        return state.taken_by == run


def undo_another_setup(state: AgentState, setup: str) -> list[str]:
    """Undo the last setup, unless it has this fingerprint and is intact.

    Return those of the files that the last job found which are now otherwise, or gone.
    """
    altered = _altered(state)
    is_the_same = state.last_setup and state.last_setup["fingerprint"] == setup
    if is_the_same and leftovers.written_by(state, leftovers.SETUP).isdisjoint(altered):
        return altered
    state.update(last_setup=None, last_pass=None)
    installing.remove_environments(state.job_folder)  # so that the first gate sees the image
    leftovers.undo_setup(state)
    return _altered(state)


def software_stamp(python: str | None) -> str:
    """Return a digest of the names of the packages that a Python has, which a job may change."""
    prefix = glob.escape(os.path.dirname(os.path.dirname(python or "")))
    roots = (prefix, f"{prefix}/local", glob.escape(os.path.expanduser("~/.local")))
    names = (path for root in roots for path in glob.glob(f"{root}/lib/python*/*-packages/*-info"))
    return checksum(ascii(sorted(names)).encode())


def _altered(state: AgentState) -> list[str]:
    before, now = storage.load(_earlier_baseline(state)) or {}, results.stamps(state)
    return [name for name, stamp in before.items() if now.get(name) != stamp]


def _earlier_baseline(state: AgentState) -> str:
    return os.path.join(state.folder, "earlier-baseline.json")
