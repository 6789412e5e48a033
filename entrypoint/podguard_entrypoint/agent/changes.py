"""Merges what has changed at home into a dev pod's project, but never over a change made here."""

from __future__ import annotations

import filecmp
import os
import stat
from typing import Sequence

from ..files.local import LocalTree, entry_at
from ..files.tree import Entry, folders_of, silent
from ..protocol.messages import CHANGES, PROJECT
from . import baseline
from .state import AgentState


def versions_from_home(state: AgentState) -> dict[str, str]:
    """Return the last version of each file that has been sent, whatever has become of it."""
    project, waiting = state.tree(PROJECT), state.tree(CHANGES).list()
    given = {name: project.version_given(name) for name in project.names()}
    return {**given, **{name: entry.version for name, entry in waiting.items()}}


def merge(state: AgentState, removed: Sequence[str]) -> list[str]:
    """Return the names that are left alone. Their changes go on waiting."""
    project, changes = state.tree(PROJECT), state.tree(CHANGES)
    unchanged, done, conflicts = project.list().keys(), [], []
    changes.remove(removed)
    for name in sorted(set(removed).intersection(project.names())):
        if name in unchanged or not os.path.lexists(project.path_of(name)):
            project.remove([name])
            done.append(name)
        else:
            conflicts.append(name)
    for name, waiting in sorted(changes.list().items()):
        entry = entry_at(waiting.path, name)._replace(version=waiting.version)
        if not _has_room(project, entry, is_unchanged=name in unchanged):
            conflicts.append(name)
            continue
        if entry.is_file:
            project.adopt(entry, entry.path)
        else:
            project.write([entry], silent)
        changes.remove([name])
        done.append(name)
    baseline.amend(state, [project.path_of(name) for name in {*done, *folders_of(done)}])
    return conflicts


def _has_room(project: LocalTree, entry: Entry, *, is_unchanged: bool) -> bool:
    """Whether an entry can take its place without destroying anything that was made here."""
    above = map(project.path_of, folders_of([entry.name]))
    if any(os.path.islink(path) or os.path.isfile(path) for path in above):
        return False
    if not os.path.lexists(path := project.path_of(entry.name)):
        return True
    there = entry_at(path, entry.name)
    if stat.S_ISDIR(there.mode):
        return stat.S_ISDIR(entry.mode)
    if is_unchanged:
        return True
    if there.is_file and entry.is_file:
        return filecmp.cmp(path, entry.path, shallow=False)
    return there.link is not None and there.link == entry.link
