"""The files that a job found, against which its results and a used pod's leftovers are told."""

from __future__ import annotations

import os
import stat
from typing import Iterable

from .. import storage
from ..files.tree import is_within
from .guest import own_folder
from .places import Places, Scan
from .state import AgentState

FOLDER, FILE = "folder", "baseline.json"


def stamp(status: os.stat_result) -> str:
    """Return what changes with a file, and is the same on every pod that has its volume."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def stamps_of(scan: Scan) -> dict[str, str]:
    folders = dict.fromkeys((*scan.folders, *scan.software), FOLDER)
    return {**folders, **{path: stamp(status) for path, status in scan.files.items()}}


def exists(state: AgentState) -> bool:
    """Whether a job has been made ready on this volume, by this attempt or an earlier one."""
    return os.path.exists(path_on_the_volume(state))


def record(state: AgentState, stamps: dict[str, str] | None = None) -> None:
    """Note what the job finds. Each part lies on the disk that it tells of, and goes with it.

    What an earlier attempt has noted of this volume stands.
    """
    stamps = stamps_of(Places(state).scan()) if stamps is None else stamps
    on_the_volume = {path: each for path, each in stamps.items() if is_within(path, state.volume)}
    others = {path: each for path, each in stamps.items() if path not in on_the_volume}
    storage.save(_path_in_the_container(state), others)
    if not exists(state):
        storage.save(path_on_the_volume(state), on_the_volume)


def amend(state: AgentState, paths: Iterable[str]) -> None:
    """Count these paths in the job's folder as found, just as they are now."""
    if not (found := storage.load(record_path := path_on_the_volume(state))):
        return
    for path in paths:
        if os.path.lexists(path):
            status = os.lstat(path)
            found[path] = FOLDER if stat.S_ISDIR(status.st_mode) else stamp(status)
        else:
            found.pop(path, None)
    taken = os.stat(record_path)
    storage.save(record_path, found)
    os.utime(record_path, ns=(taken.st_atime_ns, taken.st_mtime_ns))


def load(state: AgentState) -> dict[str, str]:
    if not os.path.exists(_path_in_the_container(state)):
        state.update(was_wiped=exists(state))
        record(state)
    return {
        **storage.load(_path_in_the_container(state)),
        **storage.load(path_on_the_volume(state)),
    }


def forget(state: AgentState) -> None:
    for path in filter(os.path.exists, (path_on_the_volume(state), _path_in_the_container(state))):
        os.unlink(path)


def path_on_the_volume(state: AgentState) -> str:
    return os.path.join(state.run_folder, FILE)


def _path_in_the_container(state: AgentState) -> str:
    return os.path.join(own_folder(), f"baseline-{os.path.basename(state.folder)}.json")
