"""Copies a file or folder between this machine and a run's pod, by the rules of `docker cp`."""

from __future__ import annotations

import contextlib
import os
import posixpath
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.local import LocalTree, PathInfo, walk
from podguard_entrypoint.files.names import fitted
from podguard_entrypoint.files.tree import BadPathError, Entry, Progress, sync
from podguard_entrypoint.protocol import calls

from ..model.run import Run
from ..pods.channel import AgentError, PodGoneError, RetryingChannel, UnreachableError
from ..pods.pod_tree import PodTree, listing_of
from ..providers import keys
from ..system import room
from .runs import agent_of

_AS_IS = (False, False, True)  # a log may never stand still


class Copied(NamedTuple):
    files: int
    size: int
    place: str
    renamed: tuple[tuple[str, str], ...] = ()
    """Each name that this disk cannot hold, and the one that it has here."""


class _Place(NamedTuple):
    """One end of a copy."""

    given: str
    path: str
    kind: str | None
    has_parent: bool
    where: str = ""


def from_pod(run: Run, source: str, target: str, progress: Progress) -> Copied:
    with _talking_to(run) as channel:
        there = _in_the_pod(channel, source)
        place = Path(os.path.realpath(_destination(there, _at_home(target))))
        if place.exists() and place.is_dir() != (there.kind == "folder"):
            raise UsageError(f"{place} is in the way; a file and a folder never replace each other")
        root = place if there.kind == "folder" else place.parent
        root.mkdir(exist_ok=True)
        scratch = str(root / f".podguard-{secrets.token_hex(8)}")
        tree = LocalTree(str(root), scratch, require_room=lambda needed: room.require(root, needed))
        try:
            for as_is in _AS_IS:
                listed = listing_of(channel, "path", progress, path=there.path, as_is=as_is).entries
                if there.kind == "file":
                    listed = [entry._replace(name=place.name) for entry in listed]
                pairs = fitted(listed, tree, reserved=())
                entries = [entry for _, entry in pairs]
                _refuse_clashes(root, [entry.name for entry in entries if _is_counted(entry)])
                if not sync(entries, tree, progress, source=PodTree(channel)):
                    renamed = tuple((name, e.name) for name, e in pairs if name != e.name)
                    return _copied(entries, str(place))._replace(renamed=renamed)
        finally:
            tree.clear_scratch()
    raise UsageError(f"{there.path} keeps changing in the pod")


def to_pod(run: Run, source: str, target: str, progress: Progress) -> Copied:
    here = _at_home(source)
    with _talking_to(run, to_write=True) as channel:
        place = _destination(here, _in_the_pod(channel, target))
        folder, top = (place, "") if here.kind == "folder" else posixpath.split(place)
        entries = list(walk(os.path.realpath(here.path), top))
        if here.kind == "folder" and not entries:
            folder, top = posixpath.split(place)
            entries = list(walk(os.path.realpath(here.path), top))
        if holders := keys.files_with_one({e.path: e.path for e in entries if e.is_file}):
            raise UsageError(f"{holders[0]} holds your account key, which must not enter a pod")
        if changed := sync(entries, PodTree(channel, folder), progress):
            raise UsageError(f"{min(changed)} changed while it was copied")
    return _copied(entries, place)


def _is_counted(entry: Entry) -> bool:
    return entry.is_file or entry.link is not None


def _copied(entries: list[Entry], place: str) -> Copied:
    return Copied(sum(map(_is_counted, entries)), sum(entry.size for entry in entries), place)


@contextlib.contextmanager
def _talking_to(run: Run, *, to_write: bool = False) -> Iterator[RetryingChannel]:
    channel = agent_of(run, to_write=to_write)
    try:
        yield channel
    except (AgentError, BadPathError) as error:
        raise UsageError(f"the copy failed in the pod: {error}") from None
    except UnreachableError as error:
        raise PodGoneError(f"the copy was broken off: {error}") from None


def _at_home(given: str) -> _Place:
    return _Place(given, *PathInfo.of(given, "."))


def _in_the_pod(channel: RetryingChannel, given: str) -> _Place:
    return _Place(given, *channel.call(calls.Describe(given)), where=" in the pod")


def _destination(source: _Place, target: _Place) -> str:
    """Return the path that the copy gets. Of `folder/.`, only the contents are copied."""
    if source.kind not in ("file", "folder"):
        problem = "a broken link or a special file" if source.kind else "not there"
        raise UsageError(f"{source.path} is {problem}{source.where}")
    if target.kind == "folder":
        is_contents = posixpath.basename(source.given) in (".", "..") or not source.given
        inside = posixpath.join(target.path, posixpath.basename(source.path))
        return target.path if is_contents else inside
    if target.kind == "other" or (target.kind and source.kind == "folder"):
        raise UsageError(f"{target.path}{target.where} is in the way, and is no folder")
    if not target.has_parent or (target.given.endswith("/") and source.kind == "file"):
        missing = target.path if target.has_parent else posixpath.dirname(target.path)
        raise UsageError(f"there is no folder {missing}{target.where}")
    return target.path


def _refuse_clashes(root: Path, names: list[str]) -> None:
    """Refuse to put a file where a folder is, or the reverse, which would destroy what is here."""
    folders = {root / folder for name in names for folder in Path(name).parents[:-1]}
    clashes = [path for path in folders if path.is_symlink() or path.is_file()]
    clashes += [p for p in map(root.joinpath, names) if p.is_dir() and not p.is_symlink()]
    if clashes:
        raise UsageError(
            f"{clashes[0]} is in the way; a file and a folder never replace each other"
        )
