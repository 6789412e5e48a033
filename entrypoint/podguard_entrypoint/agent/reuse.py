"""Keeps the pod after its job, and makes it like a new one with warm caches for the next run."""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Sequence

from .. import storage
from ..files.local import remove_path
from ..files.tree import folders_of, is_within
from ..gate.probes.files import read_text
from ..protocol.messages import CHANGES, INPUTS, TAKEN_MARKER, AgentPhase, Ending
from . import baseline, caches, clock, content, guest, installing, software
from .output import Output, tell_provider
from .places import Places, below, statuses_under
from .results import largest_first
from .state import AgentState


def before_setup(state: AgentState) -> None:
    """Note the files as they are now, so that those which setup writes can be told."""
    storage.save(_path(state, "before-setup"), baseline.stamps_of(Places(state).scan()))


def keep(state: AgentState, seconds: float) -> str | None:
    """Offer the pod to another run for so many seconds, or return why it cannot be."""
    is_whole = state.has_project and state.ending != Ending.FAILED
    if state.phase != AgentPhase.ENDED or state.dismissed or not is_whole:
        return "it is not fit for another run"
    found = baseline.load(state)
    _note_what_setup_wrote(state, found)
    if obstacle := _what_cannot_be_undone(state, found):
        return f"its job has changed {obstacle}, which a new pod would have as it was"
    state.update(kept_until=clock.now() + seconds)
    return None


def keep_longer(state: AgentState, seconds: float, lifetime: float | None) -> bool:
    """Return False if the pod no longer waits."""
    with state.changed:
        if is_waiting := clock.now() < (state.kept_until or 0) and not state.dismissed:
            state.set_lifetime(lifetime)
            state.update(kept_until=clock.now() + seconds)
        return is_waiting


def hand_over(state: AgentState, output: Output, run: str) -> bool:
    """Forget the last job, unless the pod's time is up. Return whether the pod is this run's."""
    with state.changed:
        is_on_offer = clock.now() < (state.kept_until or 0) and not state.dismissed
        if is_on_offer and state.taken_by != run:
            storage.save(_path(state, "last-baseline"), baseline.load(state))
            baseline.forget(state)
            for path in (
                state.finished_path,
                content.last_results(state),
                state.tree(CHANGES).root,
            ):
                remove_path(path)
            output.clear()
            tell_provider(f"{TAKEN_MARKER} {run}")
            state.begin_again(run)
        return state.taken_by == run


def clear(
    state: AgentState, setup: str, declared: Sequence[str], *, wants_results: bool
) -> dict[str, int]:
    """Remove all that the last job wrote, and what its setup did unless that still holds.

    The next run's caches stay. Return the bytes of what the job had left, by path.
    """
    places, found = Places(state), storage.load(_path(state, "last-baseline")) or {}
    staying = [places.resolve(path) for path in declared]
    scan = places.scan(staying)
    now = baseline.stamps_of(scan)
    born = state.born
    for cache in places.declared:  # the last run's, which are none to this one
        files = statuses_under(cache)
        scan.files.update((p, each) for p, each in files.items() if each.st_ctime > born)
        now.update(dict.fromkeys(folders_of(files) & folders_of(scan.files) - now.keys(), "new"))
        now.update(dict.fromkeys(files.keys() & scan.files.keys(), "new"))
    cached = (*staying, *(scan.caches - {*places.declared}))
    altered = {path for path in (*now, *found) if now.get(path) != found.get(path)}
    altered = {path for path in altered if not any(is_within(path, each) for each in cached)}
    altered = set(filter(guest.may_change, altered))
    of_setup, has_new_packages = set(written_by_setup(state)), _undo_installs(state)
    is_the_same = state.last_setup and state.last_setup.fingerprint == setup
    sizes = {
        p: s.st_size for p, s in scan.files.items() if p in altered and stat.S_ISREG(s.st_mode)
    }
    if has_new_packages or not (is_the_same and of_setup.isdisjoint(altered & found.keys())):
        state.update(last_setup=None, last_pass=None)
        installing.remove_environments(state.working_folder)  # so the first gate sees the image
        altered |= {path for path in of_setup if not any(is_within(path, c) for c in staying)}
        remove_path(_path(state, "written-by-setup"))
    caches.forget_the_hubs_login((state.ready_at or 0) if state.last_setup else 0)
    for path in sizes if wants_results else ():
        _keep_at_hand(state, path)
    for path in sorted(filter(guest.may_change, altered & now.keys()), reverse=True):
        _take_away(state, places, path, is_software=path in scan.software)
    os.makedirs(state.job_folder, exist_ok=True)
    return largest_first(places, sizes)


def written_by_setup(state: AgentState) -> list[str]:
    """Return the paths that the setup which still holds has made, changed or removed."""
    return storage.load(_path(state, "written-by-setup")) or []


def _is_set_up(state: AgentState, package: str) -> bool:
    """Whether a package lies in an environment that setup makes anew."""
    return is_within(package, guest.own_folder()) or is_within(package, state.job_folder)


def _undo_installs(state: AgentState) -> bool:
    """Remove the packages that the job has added. Return whether setup must run again."""
    before = state.inventory or {"python": None, "packages": []}
    now = software.inventory_of(before["python"]) if state.inventory else before
    for package in filter(guest.may_change, set(now["packages"]) - set(before["packages"])):
        if _is_set_up(state, package):
            continue
        for line in read_text(f"{package}/RECORD").splitlines():
            path = os.path.normpath(
                os.path.join(package, "..", line.rpartition(",")[0].rpartition(",")[0])
            )
            with contextlib.suppress(OSError):
                os.unlink(path)
                remove_path(os.path.join(os.path.dirname(path), "__pycache__"))
                os.removedirs(os.path.dirname(path))
    changed = set(now["packages"]) ^ set(before["packages"])
    return any(_is_set_up(state, package) for package in changed)


def _note_what_setup_wrote(state: AgentState, found: dict[str, str]) -> None:
    """Outside the job's folder only new files count, since the image's cannot be put back."""
    if (before := storage.load(_path(state, "before-setup"))) is None:
        return
    inputs = [os.path.join(state.job_folder, name) for name in state.tree(INPUTS).names()]
    differing = {path for path in (*found, *before) if found.get(path) != before.get(path)}
    own = {path for path in differing if path not in before or is_within(path, state.job_folder)}
    written = own.difference(inputs, folders_of(inputs)).union(written_by_setup(state))
    storage.save(_path(state, "written-by-setup"), sorted(written))
    os.unlink(_path(state, "before-setup"))


def _what_cannot_be_undone(state: AgentState, found: dict[str, str]) -> str | None:
    """Return something of the image's that the job has changed or removed."""
    born, places = state.born * 1e9, Places(state)
    for path, stamp in found.items():
        is_from_the_image = stamp != baseline.FOLDER and int(stamp.rpartition("-")[2]) < born
        if is_from_the_image and not is_within(path, state.volume):
            with contextlib.suppress(OSError):
                if baseline.stamp(os.lstat(path)) == stamp:
                    continue
            return places.shown(path)
    before = state.inventory
    now = software.inventory_of(before["python"]) if before and not state.was_wiped else before
    if not (before and now):
        return None
    gone = (each for each in before["packages"] if each not in now["packages"])
    if package := next((each for each in gone if not _is_set_up(state, each)), None):
        return f"the package {os.path.basename(package).partition('-')[0]}"
    is_changed = state.has_own_container and now["system"] != before["system"]
    return "the system's packages" if is_changed else None


def _keep_at_hand(state: AgentState, path: str) -> None:
    if is_within(path, state.job_folder):
        place = os.path.join(content.last_results(state), below(path, state.job_folder))
        with contextlib.suppress(OSError):  # then it travels
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.link(path, place)


def _take_away(state: AgentState, places: Places, path: str, *, is_software: bool) -> None:
    """Remove a file, or a folder that is empty. On a network volume a file is only moved."""
    if os.path.isdir(path) and not os.path.islink(path) and not is_software:
        with contextlib.suppress(OSError):  # it holds a cache
            os.rmdir(path)
    elif places.outlasts_the_pod(path) and os.path.lexists(path) and not is_software:
        aside = os.path.join(state.folder, "earlier", f"{state.taken_by}-{state.revision}")
        os.makedirs(
            os.path.dirname(place := f"{aside}/{below(path, state.run_folder)}"), exist_ok=True
        )
        os.rename(path, place)
    else:
        remove_path(path)


def _path(state: AgentState, name: str) -> str:
    return os.path.join(state.folder, f"{name}.json")
