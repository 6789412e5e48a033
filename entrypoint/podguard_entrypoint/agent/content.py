"""Gives the project files whose content is at hand, so that they need not travel.

It may lie on the network volume, under its SHA-256, or among the files of a kept pod's last job.
A job gets a copy of its own, which it may change.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from typing import Mapping

from .. import storage
from ..files.local import digest_of_piece, entry_at, remove_path
from ..protocol import wire
from ..protocol.messages import MANIFEST, PROJECT, WANTED, WantedContent
from . import baseline
from .state import AgentState

_BLOCK = 4 << 20


def last_results(state: AgentState) -> str:
    """Return the folder in which the last job's files wait under their names."""
    return os.path.join(state.folder, "last-results")


def supply(state: AgentState, versions: Mapping[str, str]) -> None:
    """Add what is at hand to the project, which has these versions."""
    wanted, project = _wanted(state.run_folder), state.tree(PROJECT)
    on_the_volume, part = _stored(state), os.path.join(state.folder, "supplied")
    for folder in wanted.ended:
        _share_with(state, os.path.join(os.path.dirname(state.run_folder), folder), on_the_volume)
    for entry, digest in zip(wanted.entries, wanted.digests):
        if versions.get(entry.name) == entry.version:
            continue
        if _take(os.path.join(last_results(state), entry.name), entry.size, digest, part):
            project.adopt(entry, part)
        elif digest in on_the_volume:
            if _copy(stored := os.path.join(_store(state), digest), part, digest, entry.mode):
                project.adopt(entry, part)
            else:
                remove_path(stored)


def store(state: AgentState) -> list[str]:
    """Put the project's content on the volume. Return the digests that are not there."""
    wanted, have, added = _wanted(state.run_folder), _stored(state), []
    part = os.path.join(state.folder, "stored")
    os.makedirs(_store(state), exist_ok=True)
    new = sum(
        entry.size for entry, digest in zip(wanted.entries, wanted.digests) if digest not in have
    )
    if new > shutil.disk_usage(state.folder).free / 4:  # the job needs the room more
        return sorted(set(wanted.digests) - have)
    try:
        for entry, digest in zip(wanted.entries, wanted.digests):
            source = os.path.join(state.job_folder, entry.name)
            if digest not in have and _copy(source, part, digest, entry.mode):
                os.replace(part, os.path.join(_store(state), digest))
                have.add(digest)
                added.append(digest)
    except OSError:  # a volume that is over its quota still reports free space
        for path in (part, *(os.path.join(_store(state), digest) for digest in added)):
            remove_path(path)
        have.difference_update(added)
    return sorted(set(wanted.digests) - have)


def _take(path: str, size: int, digest: str, target: str) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) != size:
        return False
    if os.stat(path).st_nlink > 1:  # a volume keeps it for the last run
        return _copy(path, target, digest, os.stat(path).st_mode)
    if is_same := digest_of_piece(entry_at(path, ""), 0, size) == digest:
        os.replace(path, target)
    return is_same


def _copy(source: str, target: str, digest: str, mode: int) -> bool:
    """Copy a file, and return whether it had this digest."""
    found = hashlib.sha256()
    remove_path(target)
    flags = os.O_WRONLY | os.O_CREAT
    if os.path.isfile(source):
        with open(source, "rb") as file, open(os.open(target, flags, mode & 0o777), "wb") as copy:
            while block := file.read(_BLOCK):
                found.update(block)
                copy.write(block)
    if not (is_same := found.hexdigest() == digest):
        remove_path(target)
    return is_same


def _share_with(state: AgentState, run_folder: str, on_the_volume: set[str]) -> None:
    """Let an ended job's unchanged files be links to the stored ones, which frees their room."""
    wanted, link = _wanted(run_folder), os.path.join(state.folder, "shared")
    found = storage.load(os.path.join(run_folder, baseline.FILE)) or {}
    for entry, digest in zip(wanted.entries, wanted.digests):
        path = os.path.join(run_folder, "job", entry.name)
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            is_as_sent = (status.st_size, status.st_mtime_ns) == (entry.size, entry.modified)
            if is_as_sent and digest in on_the_volume and found.get(path) == baseline.stamp(status):
                remove_path(link)
                os.link(os.path.join(_store(state), digest), link)
                os.replace(link, path)
    remove_path(link)


def _wanted(run_folder: str) -> WantedContent:
    noted = storage.load(os.path.join(run_folder, ".podguard", WANTED, MANIFEST))
    return wire.decode(WantedContent, noted or {})


def _store(state: AgentState) -> str:
    return os.path.join(os.path.dirname(state.run_folder), "content")


def _stored(state: AgentState) -> set[str]:
    return set(os.listdir(_store(state))) if os.path.isdir(_store(state)) else set()
