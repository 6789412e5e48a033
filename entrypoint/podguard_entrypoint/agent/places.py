"""The places in a pod where a job can write, and which of them are caches or installed software."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Callable, Dict, Iterable, NamedTuple

from ..files.manifests import CHECKPOINT
from ..files.software import is_environment
from ..files.tree import is_within
from ..gate.tables import load
from . import guest
from .state import AgentState

_AGENTS_FILES = re.compile(r"attempt-([0-9a-z-]+-)?\d+|(baseline|finished)\.json.*|\.podguard")

Statuses = Dict[str, os.stat_result]


class Root(NamedTuple):
    name: str
    path: str
    shown: str
    """How people write its path."""


class Scan(NamedTuple):
    files: Statuses
    """With links and special files."""
    folders: set[str]
    software: set[str]
    """The folders that were passed over, as are the next."""
    caches: set[str]


class Places:
    def __init__(self, state: AgentState) -> None:
        settings, job = state.settings, state.job_folder
        self._state = state
        self.home = os.path.realpath(os.path.expanduser("~"))
        temporary = os.environ.get("TMPDIR") or "/tmp"
        self.roots = [
            Root("job", job, ""),
            Root("parent", state.run_folder, ".."),
            Root("home", self.home, "~"),
            Root("tmp", os.path.realpath(temporary), "/tmp"),
            Root("volume", state.volume, state.volume),
            Root("disk", "/", "/"),
        ]
        self.checkpoint = (
            self.resolve(settings.checkpoint_dir) if settings and settings.checkpoint_dir else None
        )
        self.declared = [self.resolve(path) for path in (settings.cache if settings else ())]
        self.caches = caches_among(
            [*map(self.resolve, state.tool_caches), *self.declared],
            [root.path for root in self.roots],
        )

    def resolve(self, path: str) -> str:
        return os.path.realpath(os.path.join(self._state.job_folder, os.path.expanduser(path)))

    def root_of(self, path: str) -> Root:
        return max((r for r in self.roots if is_within(path, r.path)), key=lambda r: len(r.path))

    def place_of(self, path: str, *, may_be_the_checkpoint: bool = True) -> str:
        if may_be_the_checkpoint and self.checkpoint and is_within(path, self.checkpoint):
            return f"{CHECKPOINT}:{below(path, self.checkpoint)}"
        root = self.root_of(path)
        return f"{root.name}:{below(path, root.path)}"

    def path_of(self, place: str) -> str:
        name, _, rest = place.partition(":")
        tops = {CHECKPOINT: self.checkpoint, **{root.name: root.path for root in self.roots}}
        return os.path.normpath(os.path.join(tops[name] or self._state.job_folder, rest))

    def shown(self, path: str) -> str:
        root = self.root_of(path)
        return os.path.join(root.shown, below(path, root.path))

    def outlasts_the_pod(self, path: str) -> bool:
        settings = self._state.settings
        return bool(settings and settings.lasting_volume) and is_within(path, self._state.volume)

    def scan(self, more_caches: Iterable[str] = ()) -> Scan:
        """Return all that is not a cache or installed software.

        Other runs write to a network volume, so only this run's folder counts there. A machine
        that is not the pod's own is searched only where the pod has its folders.
        """
        state = self._state
        tops = [root.path for root in self.roots if root.name != "disk" or state.has_own_container]
        tops = [*filter(guest.may_change, tops)]
        if (own := self.checkpoint) and not any(is_within(own, top) for top in tops):
            tops += filter(os.path.isdir, [own])
        tops = [
            top
            for top in tops
            if is_within(top, state.run_folder) or not self.outlasts_the_pod(top)
        ]
        apart = {state.volume, os.path.realpath(guest.own_folder())}
        apart.add(os.path.join(os.path.dirname(state.run_folder), "caches"))

        def is_internal(folder: str, name: str) -> bool:
            return folder == state.run_folder and bool(_AGENTS_FILES.fullmatch(name))

        return search(tops, apart, {*self.caches, *more_caches}, state.job_folder, is_internal)


def caches_among(named: list[str], roots: list[str]) -> set[str]:
    """Return these caches and the tools' usual ones, less any that would hide one of the roots."""
    usual = (f"~/{path}" for path in load("files")["caches_in_the_home_folder"])
    paths = (os.path.realpath(os.path.expanduser(path)) for path in (*usual, *named))
    return {path for path in paths if not any(is_within(root, path) for root in roots)}


def search(
    tops: list[str],
    apart: set[str],
    caches: set[str],
    must_read: str | None,
    is_internal: Callable[[str, str], bool],
) -> Scan:
    """Return all under the tops that is not set apart, a cache or installed software."""
    home = os.path.realpath(os.path.expanduser("~"))
    kinds = ("software_in_the_home_folder", "editors_in_the_home_folder")
    in_home = (f"{home}/{path}" for kind in kinds for path in load("files")[kind])
    apart = {*apart, *tops, *in_home}
    system = re.compile("|".join(load("files")["system"]))
    software = frozenset(load("files")["software_anywhere"])
    found = Scan({}, set(), set(), set())
    pending = [(top, True) for top in dict.fromkeys(tops)][::-1]
    while pending:
        folder, is_top = pending.pop()
        children = _children_of(
            folder, must_be_read=bool(must_read and is_within(folder, must_read))
        )
        if not is_top and is_environment(folder, children):
            found.software.add(folder)
            continue
        if not is_top and "CACHEDIR.TAG" in children and "pyvenv.cfg" not in children:
            found.caches.add(folder)
            continue
        found.folders.add(folder)
        is_near_the_top = folder.count("/") < 3
        for name, child in children.items():
            is_system_path = is_near_the_top and system.fullmatch(child.path)
            if not (child.path in apart or is_system_path or is_internal(folder, name)):
                _sort(found, pending, child, caches, software)
    return found


def statuses_under(top: str) -> Statuses:
    """Return every file and link at or under a path."""
    found, pending = {}, [top]
    while pending:
        for child in _children_of(pending.pop(), must_be_read=False).values():
            with contextlib.suppress(OSError):
                if child.is_dir(follow_symlinks=False):
                    pending.append(child.path)
                else:
                    found[child.path] = child.stat(follow_symlinks=False)
    with contextlib.suppress(OSError):
        if os.path.isfile(top):
            found[top] = os.stat(top)
    return found


def below(path: str, folder: str) -> str:
    return path[len(folder) :].lstrip("/")


def _sort(
    found: Scan,
    pending: list[tuple[str, bool]],
    child: os.DirEntry[str],
    caches: set[str],
    software: frozenset[str],
) -> None:
    try:
        if child.path in caches:
            found.caches.add(child.path)
        elif not child.is_dir(follow_symlinks=False):
            found.files[child.path] = child.stat(follow_symlinks=False)
        elif child.name in software:
            found.software.add(child.path)
        else:
            pending.append((child.path, False))
    except (FileNotFoundError, PermissionError):  # the job goes on working
        pass


def _children_of(folder: str, *, must_be_read: bool) -> dict[str, os.DirEntry[str]]:
    """A folder of the job's that cannot be read must not pass for an empty one."""
    try:
        with os.scandir(folder) as children:
            return {child.name: child for child in children}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except PermissionError:
        if must_be_read:
            raise
        return {}
