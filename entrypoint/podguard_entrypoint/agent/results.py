"""Which files count as a job's results."""

from __future__ import annotations

import glob
import os

from .. import storage
from .listing import Entry, being_written, walk
from .state import State


def record_baseline(state: State) -> None:
    """Note the files that the job finds. A checkpoint is a result, whichever attempt wrote it."""
    if not os.path.exists(_baseline_path(state)):
        files = _without_checkpoint(state, list(walk(state.job_folder, skip_caches=True)))
        storage.save(_baseline_path(state), {entry.name: entry.version for entry in files})


def final(state: State) -> tuple[list[Entry], list[str]]:
    """Return the results, and the `--collect` paths that name nothing."""
    found: dict[str, Entry] = {}
    missing = []
    patterns = state.plan.collect if state.plan else ()
    for pattern in patterns:
        exact = os.path.join(state.job_folder, pattern)
        wild = os.path.join(glob.escape(state.job_folder), pattern)
        paths = [exact] if os.path.exists(exact) else glob.glob(wild, recursive=True)
        found.update((e.name, e) for path in paths for e in walk(path, _name_for(state, path)))
        missing += [] if paths else [pattern]
    if folder := checkpoint_folder(state):
        given = os.path.join(state.job_folder, str(state["plan"]["checkpoint_dir"]))
        found.update((entry.name, entry) for entry in walk(folder, _name_for(state, given)))
    if missing or not patterns:  # a typo in --collect must not cost the results
        baseline = storage.load(_baseline_path(state)) or {}
        files = walk(state.job_folder, skip_caches=True)
        found.update((e.name, e) for e in files if baseline.get(e.name) != e.version)
    return list(found.values()), missing


def so_far(state: State) -> list[Entry]:
    """Return the results that the running job has closed. Its checkpoint travels separately."""
    files = _without_checkpoint(state, final(state)[0])
    busy = being_written()
    return [entry for entry in files if entry.path not in busy]


def checkpoint_folder(state: State) -> str | None:
    folder = state.plan.checkpoint_dir if state.plan else None
    return os.path.realpath(os.path.join(state.job_folder, folder)) if folder else None


def _without_checkpoint(state: State, files: list[Entry]) -> list[Entry]:
    folder = checkpoint_folder(state)
    return [entry for entry in files if not (folder and entry.path.startswith(folder + os.sep))]


def _name_for(state: State, path: str) -> str:
    name = os.path.relpath(path, state.job_folder)
    if name.split(os.sep)[0] == "..":
        return os.path.abspath(path).lstrip(os.sep)
    return "" if name == "." else name


def _baseline_path(state: State) -> str:
    return os.path.join(state.run_folder, "baseline.json")
