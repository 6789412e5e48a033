"""Which files count as a job's results."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import shutil
import time
from typing import Callable, Container, NamedTuple

from .. import storage
from ..probes.files import entries
from ..probes.processes import being_written
from . import elsewhere
from .listing import CACHES, Entry, Listing, is_environment, is_kind, is_within, scan, stamp_of
from .protocol import ELSEWHERE, MOST_FROM_ELSEWHERE, Notes
from .state import AgentState

# A file that is written twice within one tick of its file system's clock keeps its version.
_TICK, _TICK_OF_WHOLE_SECONDS = 0.02, 2.0
_LARGEST_OPEN_LOG = 16 << 20
_LAST_MOMENTS = 60
_TINY = 1000
"""A tokenizer or a pickle is at least so many times smaller than the weights."""


class Results(NamedTuple):
    files: list[Entry] | None
    notes: Notes = Notes()


def record_baseline(state: AgentState) -> None:
    """Note the files that the job finds, unless an earlier attempt on this volume has."""
    if not has_baseline(state):
        storage.save(baseline_path(state), stamps(state))
    now = time.time()
    state.update(baseline_time=now, first_baseline_time=state.first_baseline_time or now)


def stamps(state: AgentState) -> dict[str, str]:
    """Return the stamp of each file in the job's folder, and its folders with a slash."""
    found, pending = {}, [(state.job_folder, "")]
    while pending:  # `scan` would take three times as long, and the job waits for this
        path, prefix = pending.pop()
        for entry in entries(path):
            name = prefix + entry.name
            try:
                if entry.is_symlink():
                    found[name] = os.readlink(entry.path)
                elif not entry.is_dir():
                    found[name] = stamp_of(entry.stat())
                elif not (entry.name in CACHES or is_environment(entry.path)):
                    found[f"{name}/"] = ""
                    pending.append((entry.path, f"{name}/"))
            except FileNotFoundError:
                continue
    return found


def final(state: AgentState, were_results: Container[str], *, any_size: bool = False) -> Results:
    """Return the results with the models from elsewhere, and say what stays behind.

    `were_results` holds the stamps of files that were copied earlier, and may have moved since.
    """
    is_made = _made_by_the_job(state)
    listing, missing = _list(state, is_made)
    files = {entry.name: entry for entry in listing.finish()}
    found = elsewhere.search(state, is_made, listing.names, were_results)
    renamed = (e._replace(name=f"{e.name}~") if e.name in files else e for e in found.models)
    models = {entry.name: entry for entry in renamed}
    for entry in scan(rescue_folder(state), "", _anywhere):
        (models if is_within(entry.name, ELSEWHERE) else files).setdefault(entry.name, entry)
    is_narrowed = state.plan and state.plan.collect and not missing
    limit = 0 if is_narrowed else math.inf if any_size else MOST_FROM_ELSEWHERE
    fitting, too_large = elsewhere.within(limit, list(models.values()))
    coming = [*files.values(), *fitting]
    left = elsewhere.sizes(state, too_large + found.others)
    notes = Notes(
        missing=missing,
        left={**(state.wiped or {}), **left} if state.stopped else left,
        unsearched=listing.unsearched + found.unsearched,
        only_results_left=not is_narrowed and _are_the_main_results(too_large, coming, state),
    )
    return Results(coming, notes)


def so_far(state: AgentState) -> Results:
    """Return the results that the running job has closed, and its small logs as they stand.

    Its checkpoint travels separately.
    """
    folder = checkpoint_folder(state)
    listing, _ = _list(state, _made_by_the_job(state))
    busy, now = being_written(), time.time()
    settled, unsettled = [], []
    for entry in listing.finish():
        if folder and is_within(entry.path, folder):
            continue
        if entry.path not in busy and abs(now - entry.changed) >= _tick(entry):
            settled.append(entry)
        elif is_kind("growing", entry.name) and entry.size <= _LARGEST_OPEN_LOG:
            settled.append(entry._replace(version=f"{entry.version}-open", expected=""))
        else:
            unsettled.append(entry.name)
    return Results(settled, Notes(unsettled=sorted(unsettled)))


def move_to_volume(state: AgentState, were_results: Container[str] = ()) -> None:
    """Copy the results that lie on the container's own disk to the volume: a stop wipes it."""
    files, notes = final(state, were_results, any_size=True)
    failure, wiped = None, dict(notes.left)
    for entry in files or ():
        if entry.link is None and not is_within(entry.path, state.volume):
            try:
                _copy(entry.path, os.path.join(rescue_folder(state), entry.name), state.folder)
            except OSError as error:
                failure, wiped[entry.path] = error, entry.size
    state.update(wiped=wiped)
    if failure:
        raise failure


def named_for_collection(state: AgentState) -> list[str]:
    """Return the paths that --collect names, and that exist."""
    patterns = state.plan.collect if state.plan else ()
    return [os.path.normpath(path) for pattern in patterns for path in _matches(state, pattern)]


def checkpoint_folder(state: AgentState) -> str | None:
    folder = state.plan.checkpoint_dir if state.plan else None
    return os.path.realpath(os.path.join(state.job_folder, folder)) if folder else None


def _are_the_main_results(too_large: list[Entry], coming: list[Entry], state: AgentState) -> bool:
    """Whether deleting the pod would destroy what the job was for.

    A model that the job wrote early on was most likely downloaded, and any other result outweighs
    it. One that it wrote late is outweighed only by another model, and not by a tiny one.
    """
    is_lasting = state.plan and state.plan.lasting_volume
    at_risk = [e for e in too_large if not (is_lasting and is_within(e.path, state.volume))]
    ended = state.since
    late = min((ended + (state.job_started or ended)) / 2, ended - _LAST_MOMENTS)
    trained = max((entry.size for entry in at_risk if entry.changed >= late), default=0)
    if trained:
        return not any(is_kind("models", e.name) and e.size * _TINY >= trained for e in coming)
    others = (e for e in coming if is_kind("models", e.name) or not is_within(e.name, ELSEWHERE))
    return bool(at_risk) and all(not e.size or is_kind("logs", e.name) for e in others)


def _list(state: AgentState, is_made: Callable[[Entry], bool]) -> tuple[Listing, list[str]]:
    """List what is named and, unless that narrows the results, all that the job made."""

    def holds_a_result(path: str) -> bool:
        return any(map(is_made, scan(os.path.realpath(path), _name_for(state, path), _anywhere)))

    patterns = state.plan.collect if state.plan else ()
    matches = {pattern: _matches(state, pattern) for pattern in patterns}
    missing = [pattern for pattern, paths in matches.items() if not any(map(holds_a_result, paths))]
    paths = [path for paths in matches.values() for path in paths]
    if state.plan and state.plan.checkpoint_dir:  # a result, whichever attempt wrote it
        paths.append(os.path.join(state.job_folder, state.plan.checkpoint_dir))
    named = {_name_for(state, path): path for path in paths if os.path.exists(path)}
    roots = {*named, *map(os.path.realpath, named.values())}
    is_narrowed = patterns and not missing  # a typo in --collect must not cost the results
    checkpoint = checkpoint_folder(state)

    def is_wanted(entry: Entry) -> bool:
        is_named = _is_below(entry.name, roots) or _is_below(entry.path, roots)
        may_be_old = state.taken_by and not (checkpoint and is_within(entry.path, checkpoint))
        if is_named and not may_be_old:  # on a kept pod, a named folder may hold an earlier run's
            return True
        return bool(is_named or not is_narrowed) and is_made(entry)

    listing = Listing(is_wanted)
    if not is_narrowed:
        listing.add(state.job_folder, "", skip_caches=True)
        listing.finish()
    for name in sorted(named):
        if not _is_behind_a_link(name, listing):
            listing.add(named[name], name)
    return listing, missing


def _is_behind_a_link(name: str, listing: Listing) -> bool:
    return any(listing.is_link(name[:end]) for end in range(len(name)) if name[end] == "/")


def _made_by_the_job(state: AgentState) -> Callable[[Entry], bool]:
    """Return a test of whether the job wrote a file.

    In the job's folder the baseline tells. Elsewhere, only a file's age can.
    """
    baseline, path = storage.load(baseline_path(state)) or {}, baseline_path(state)
    on_this_pod = state.baseline_time or math.inf
    # By the volume's own clock, and since the first attempt on it.
    on_the_volume = os.path.getmtime(path) if os.path.exists(path) else on_this_pod

    def is_made(entry: Entry) -> bool:
        if entry.path == os.path.join(state.job_folder, entry.name):
            return bool(baseline.get(entry.name) != entry.stamp)
        since = on_the_volume if is_within(entry.path, state.volume) else on_this_pod
        return bool(entry.changed >= since)

    return is_made


def _matches(state: AgentState, pattern: str) -> list[str]:
    exact = os.path.join(state.job_folder, pattern)
    wild = os.path.join(glob.escape(state.job_folder), pattern)
    return [exact] if os.path.exists(exact) else glob.glob(wild, recursive=True)


def _anywhere(_path: str, _name: str) -> bool:
    return True


def _is_below(path: str, roots: set[str]) -> bool:
    while roots and path not in roots and path not in ("", "/"):
        path = os.path.dirname(path)
    return path in roots


def _name_for(state: AgentState, path: str) -> str:
    name = os.path.relpath(path, state.job_folder)
    if name.split(os.sep)[0] == "..":
        return os.path.abspath(path).lstrip(os.sep)
    return "" if name == "." else name


def _tick(entry: Entry) -> float:
    return _TICK if entry.changed % 1 else _TICK_OF_WHOLE_SECONDS


def _copy(source: str, target: str, scratch: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        old, new = os.stat(target), os.stat(source)
        if old.st_size == new.st_size and old.st_mtime >= new.st_mtime:
            return
    partial = os.path.join(scratch, "partial")
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        try:
            os.link(source, partial)  # which takes no room, where both are on one disk
        except OSError:
            shutil.copyfile(source, partial)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def has_baseline(state: AgentState) -> bool:
    """Whether a job has been made ready on this volume, by this attempt or an earlier one."""
    return os.path.exists(baseline_path(state))


def baseline_path(state: AgentState) -> str:
    return os.path.join(state.run_folder, "baseline.json")


def rescue_folder(state: AgentState) -> str:
    return os.path.join(state.folder, "rescued")
