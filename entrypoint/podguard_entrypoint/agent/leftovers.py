"""Takes away what an earlier job or setup has written, so that a kept pod is like a new one."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Container, Mapping, Sequence

from .. import storage
from . import results, uploads
from .buckets import journal
from .listing import folders_of, is_kind, is_within, scan
from .state import AgentState

JOB, SETUP = "job", "setup"
_SIGNS_OF_A_DOWNLOAD = (".git", ".cache/huggingface")


def note(
    state: AgentState, writer: str, before: Mapping[str, str], but: Container[str] = ()
) -> None:
    """Record what the job or setup has made or changed in the job's folder."""
    names = [name for name, stamp in results.stamps(state).items() if before.get(name) != stamp]
    storage.save(_path(state, writer), [name for name in names if name not in but])


def written_by(state: AgentState, writer: str) -> set[str]:
    return set(storage.load(_path(state, writer)) or ())


def undo_setup(state: AgentState) -> None:
    """Remove all that setup wrote, since a command such as `git clone` cannot be repeated."""
    for name in written_by(state, SETUP):
        with contextlib.suppress(uploads.BadArchiveError):
            _remove(uploads.inside(state.job_folder, name))
    _remove(_path(state, SETUP))


def undo_job(state: AgentState, *, is_of_a_batch: bool) -> list[str]:
    """Take the job's results away. Leave what looks like its downloads, and return their tops.

    What it wrote beside its inputs goes, since it may be made from ones that will be replaced.
    Jobs of a batch must not build on each other, so there nothing stays that was collected.
    """
    names, left = written_by(state, JOB), set()
    folders = [name for name in names if name.endswith("/")]
    fetched = tuple(name for name in folders if _was_fetched(os.path.join(state.job_folder, name)))
    of_inputs = folders_of(journal.read(journal.path_in(state.run_folder)))
    collected = results.named_for_collection(state) or ([state.job_folder] if is_of_a_batch else [])
    for name in sorted(names, reverse=True):
        is_a_download = name.startswith(fetched) or _is_named_like_a_download(name)
        is_a_result = any(is_within(os.path.join(state.job_folder, name), p) for p in collected)
        if is_a_download and not is_a_result and name.partition("/")[0] not in of_inputs:
            left.add("".join(name.partition("/")[:2]))
            continue
        with contextlib.suppress(uploads.BadArchiveError):
            path = uploads.inside(state.job_folder, name)
            _remove_if_empty(path) if name.endswith("/") else _set_aside(state, path)
    _remove(_path(state, JOB))
    return sorted(left)


def clear_checkpoint(state: AgentState) -> None:
    """Empty the checkpoint folder, unless it is on a network volume, where any pod would find it.

    Outside the job's folder it may hold other things too, so only what jobs wrote goes.
    """
    folder = results.checkpoint_folder(state)
    if folder is None or folder == state.job_folder:
        return
    if is_within(folder, state.job_folder):
        _set_aside(state, folder)
    elif not (_has_a_network_volume(state) and is_within(folder, state.volume)):
        ours = (state.run_folder, os.path.expanduser("~/.podguard-agent"))
        for entry in list(scan(folder, "", lambda path, _: path not in ours)):
            if state.first_baseline_time and entry.changed >= state.first_baseline_time:
                os.unlink(entry.path)
                _prune(os.path.dirname(entry.path), folder)


def remove_outdated(state: AgentState, names: Sequence[str]) -> None:
    """Remove files of the project. A name with a slash at its end is that of an empty folder."""
    for name in names:
        with contextlib.suppress(uploads.BadArchiveError):  # a job has put a link in its way
            path = uploads.inside(state.job_folder, name)
            if not name.endswith("/"):
                _remove(path)
            _prune(path if name.endswith("/") else os.path.dirname(path), state.job_folder)


def _is_named_like_a_download(name: str) -> bool:
    """Whether a file is in a folder for data, or is an archive.

    A model such as checkpoint.pth.tar is no download for being an archive.
    """
    is_in_such_a_folder = is_kind("downloads", name.rpartition("/")[0] + "/")
    return is_in_such_a_folder or (is_kind("downloads", name) and not is_kind("models", name))


def _was_fetched(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, sign)) for sign in _SIGNS_OF_A_DOWNLOAD)


def _has_a_network_volume(state: AgentState) -> bool:
    return bool(state.plan and state.plan.lasting_volume)


def _set_aside(state: AgentState, path: str) -> None:
    """Remove a file or folder. On a network volume, where it would outlast the pod, move it."""
    if _has_a_network_volume(state) and os.path.lexists(path):
        aside = os.path.join(state.folder, "earlier", f"{state.taken_by}-{state.revision}")
        place = os.path.join(aside, os.path.relpath(path, state.job_folder))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.rename(path, place)
    _remove(path)


def _prune(folder: str, top: str) -> None:
    while folder != top and _remove_if_empty(folder):
        folder = os.path.dirname(folder)


def _remove_if_empty(folder: str) -> bool:
    """Remove a folder if it is empty.

    Bytecode does not count, or Python would still import the folder as a package.
    """
    with contextlib.suppress(OSError):
        if set(os.listdir(folder)) <= {"__pycache__"}:
            shutil.rmtree(folder)
            return True
    return False


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _path(state: AgentState, writer: str) -> str:
    return os.path.join(state.folder, f"written-by-{writer}.json")
