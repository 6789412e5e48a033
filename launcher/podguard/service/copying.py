"""Copies a file or folder between this machine and a run's pod, by the rules of `docker cp`."""

from __future__ import annotations

import contextlib
import os
import posixpath
import secrets
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.agent.copying import describe
from podguard_entrypoint.errors import UsageError

from ..agent_client.channel import AgentError, Progress, UnreachableError
from ..agent_client.local_tree import LocalTree
from ..agent_client.mirror import Mirror, listing_of
from ..agent_client.retrying_channel import PodGoneError, RetryingChannel
from ..project import packing
from ..providers import keys
from ..records.run import Run
from .runs import agent_of

_LISTINGS = ("settled", "settled", "as-is")  # a log may never stand still


class Copied(NamedTuple):
    files: int
    size: int
    place: str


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
        with tempfile.TemporaryDirectory() as scratch:
            tree = LocalTree(root, Path(scratch, "journal"))
            mirror = Mirror(channel, tree, partial=f".podguard-{secrets.token_hex(8)}")
            for what in _LISTINGS:
                listing = listing_of(channel, what, progress, path=there.path)
                entries = listing.entries or []
                if there.kind == "file":
                    entries = [entry._replace(name=place.name, link=None) for entry in entries[:1]]
                _refuse_clashes(root, [entry.name for entry in entries])
                try:
                    if mirror.fetch(listing._replace(entries=entries), progress).whole:
                        return Copied(len(entries), sum(e.size for e in entries), str(place))
                except BaseException:
                    shutil.rmtree(mirror.partial, ignore_errors=True)
                    raise
    raise UsageError(f"{there.path} keeps changing in the pod")


def to_pod(run: Run, source: str, target: str, progress: Progress) -> Copied:
    here, name = _at_home(source), f"copy-{secrets.token_hex(8)}"
    with _talking_to(run) as channel, tempfile.NamedTemporaryFile(dir=run.folder) as archive:
        place = _destination(here, _in_the_pod(channel, target))
        folder, top = (place, "") if here.kind == "folder" else posixpath.split(place)
        files, count = _pack(Path(here.path).resolve(), top, archive.name)
        digest = channel.upload(name, Path(archive.name), progress)
        order = {"name": name, "digest": digest, "folder": folder}
        while not channel.call("unpack_copy", b"", **order)[0]["is_done"]:
            progress(count, count)
    return Copied(files, count, place)


@contextlib.contextmanager
def _talking_to(run: Run) -> Iterator[RetryingChannel]:
    channel = agent_of(run)
    try:
        channel.require("describe")
        yield channel
    except AgentError as error:
        raise UsageError(f"the copy failed in the pod: {error}") from None
    except UnreachableError as error:
        raise PodGoneError(f"the copy was broken off: {error}") from None


def _at_home(given: str) -> _Place:
    return _Place(given, **describe(given, "."))


def _in_the_pod(channel: RetryingChannel, given: str) -> _Place:
    return _Place(given, **channel.call("describe", path=given)[0], where=" in the pod")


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


def _pack(source: Path, top: str, archive: str) -> tuple[int, int]:
    """Pack a file as `top`, or a folder's contents. Return the number of files and their bytes."""
    below = () if top else sorted(source.rglob("*"))
    paths = {top: source} if top else {path.relative_to(source).as_posix(): path for path in below}
    files = {name: path for name, path in paths.items() if path.is_file() and not path.is_symlink()}
    if holders := packing.holding_a_key(files, keys.all_known()):
        raise UsageError(f"{files[holders[0]]} holds your account key, which must not enter a pod")
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for name, path in paths.items():
            tar.dereference = name in files  # or a second name of one file would go as a link
            if name in files or path.is_dir() or path.is_symlink():
                tar.add(path, name, recursive=False)
    links = sum(path.is_symlink() for path in paths.values())
    return len(files) + links, sum(path.stat().st_size for path in files.values())
