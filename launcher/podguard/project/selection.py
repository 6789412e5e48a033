"""Chooses the files to upload, and accounts for those that stay at home."""

from __future__ import annotations

import errno
import glob
import itertools
import os
import re
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from podguard_entrypoint.agent.places import is_environment
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.facts import NOTHING

from ..plumbing.text import MAX_DEPTH
from .ignores import Ignores

MAX_BYTES = 5 * 10**9
MAX_FILES = 100_000
_OF_TOOLS = frozenset(
    {"__pycache__", ".cache", ".git", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".triton"}
    | {".ipynb_checkpoints", "node_modules"}
)
_LEADS_OUT = "The link {} leads out of the project; see --include."
_COARSEST_TICK = 3
_LARGE = 10 * 10**6
_ENOUGH_TO_ESTIMATE = 20_000
_SECRET_NAMES = re.compile(
    r"\.env(rc|\.(?!example$|sample$|template$).+)?|.+\.env|id_(rsa|dsa|ecdsa|ed25519)"
    r"|\.(netrc|pypirc|git-credentials|ssh|aws|gnupg|kube|runpod)|.+\.(p12|pfx|ppk)"
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[\w+/:, -]{20}")


@dataclass
class Selection:
    root: Path
    files: dict[str, str] = field(default_factory=dict)
    """By their names in the pod. Empty folders are among them."""
    stamps: dict[str, str] = field(default_factory=dict)
    """For each of them but the folders, a text that changes whenever the file does."""
    folders: set[str] = field(default_factory=set)
    """Those that hold any of them."""
    links: dict[str, str] = field(default_factory=dict)
    generated: dict[str, str] = field(default_factory=dict)
    """The text of files that podguard adds."""
    size: int = 0
    large: dict[str, int] = field(default_factory=dict)
    """What is ignored and big enough to be missed, with its size at least."""
    secrets: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def stems(self) -> set[str]:
        """The names of all files and folders, up to their first dot."""
        names = (*self.files, *self.folders)
        return {name.rpartition("/")[2].partition(".")[0] for name in names}

    def path_of(self, name: str) -> Path:
        return Path(self.files[name])

    def has(self, name: str) -> bool:
        """Whether the pod will have this file or folder, or a link that may lead to it."""
        linked = (f"{name}/".startswith(f"{link}/") for link in self.links)
        return name in self.files or any(linked) or name in self.folders


def select(
    root: Path,
    includes: Sequence[str],
    never: Iterable[Path] = (),
    here: Path = Path(),
    checked: Mapping[str, str] = NOTHING,
) -> Selection:
    """Walk the project. What `includes` names, seen from `here`, goes along in any case.

    `checked` has the stamps of files that are known to hold no secret, and need not be read.
    """
    walker = _Walker(Selection(root), {str(path.resolve()) for path in never}, checked)
    if root in (Path.home().resolve(), Path(root.anchor)):
        walker.selection.warnings.append(
            f"{root} is no project folder, so only the script and --include paths are uploaded."
        )
    else:
        walker.folder(root, "", Ignores.above(root))
    for pattern in includes:
        walker.include(pattern, here.resolve())
    return walker.selection


class _Walker:
    def __init__(self, selection: Selection, never: set[str], checked: Mapping[str, str]) -> None:
        self.selection = selection
        self._never = never
        self._checked = checked

    def include(self, pattern: str, here: Path) -> None:
        selection = self.selection
        named = os.path.expanduser(pattern)
        is_literal = named and os.path.exists(here / named)
        found = [named] if is_literal else glob.glob(named, root_dir=here, recursive=True)
        matches = [name for name in found if os.path.exists(here / name)]  # a link may be broken
        if not matches:
            raise UsageError(f"--include {pattern}: no such file or folder")
        for path in (Path(os.path.normpath(here / match)) for match in matches):
            inside = path.is_relative_to(selection.root)
            name = path.relative_to(selection.root).as_posix() if inside else path.name
            selection.links.pop(name, None)
            if path.is_dir():
                self.folder(path, "" if name == "." else f"{name}/", None)
            else:
                status = path.stat()  # it may be a secret, which the next walk must not trust
                self._add(name, str(path), status.st_size, f"{_stamp(status)}-named")
            selection.large.pop(name, None)
            selection.warnings = [w for w in selection.warnings if w != _LEADS_OUT.format(name)]
            selection.secrets = [secret for secret in selection.secrets if secret != name]

    def folder(self, path: Path, prefix: str, ignores: Ignores | None) -> None:
        if prefix.count("/") > MAX_DEPTH:
            top = prefix.partition("/")[0]
            raise UsageError(f"{top} is nested deeper than the limit of {MAX_DEPTH} folders")
        ignores = ignores and ignores.entering(path)
        try:
            with os.scandir(path) as entries:
                children = sorted(entries, key=lambda entry: entry.name)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if prefix and not children:
            self.selection.files[prefix.rstrip("/")] = str(path)
            self._note_folders_above(prefix.rstrip("/"))
        for child in children:
            if child.name not in _OF_TOOLS and child.path not in self._never:
                self._visit(child, prefix + child.name, ignores)

    def _visit(self, entry: os.DirEntry[str], name: str, ignores: Ignores | None) -> None:
        """Take or leave one entry. Paths are plain text here, as `Path` takes most of the time."""
        selection, status = self.selection, _status_of(entry)
        path, is_link = entry.path, entry.is_symlink()
        is_folder = status is not None and stat.S_ISDIR(status.st_mode)
        file = status if status and stat.S_ISREG(status.st_mode) else None
        if is_folder and is_environment(path):
            return
        if ignores and ignores.hide(path, is_folder=is_folder):
            if (size := _estimate(path)) >= _LARGE:
                selection.large[name] = size
        elif file and not is_link and self._checked.get(name) == (stamp := _stamp(file)):
            self._add(name, path, file.st_size, stamp)
        elif _is_secret(path, file):
            selection.secrets += [] if name in (*selection.files, *selection.secrets) else [name]
        elif is_link and (target := _target_of(path)).is_relative_to(selection.root):
            selection.links[name] = os.path.relpath(target, (selection.root / name).parent)
        elif is_link and not file:
            selection.warnings.append(_LEADS_OUT.format(name))
        elif is_folder:
            self.folder(Path(path), f"{name}/", ignores)
        elif file:
            self._add(name, path, file.st_size, _stamp(file))

    def _note_folders_above(self, name: str) -> None:
        while (name := name.rpartition("/")[0]) and name not in self.selection.folders:
            self.selection.folders.add(name)

    def _add(self, name: str, path: str, size: int, stamp: str) -> None:
        selection = self.selection
        if name not in selection.files:
            selection.files[name], selection.stamps[name] = path, stamp
            selection.size += size
            self._note_folders_above(name)
        if selection.size > MAX_BYTES or len(selection.files) > MAX_FILES:
            raise UsageError(
                f"the upload passes the limit of {MAX_BYTES // 10**9} GB or {MAX_FILES:,} files at "
                f"{name}; list big folders in .podguardignore, and fetch data with --input"
            )


def _status_of(entry: os.DirEntry[str]) -> os.stat_result | None:
    """Return what an entry leads to, or None if that is nothing."""
    try:
        return entry.stat()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None


def _stamp(status: os.stat_result) -> str:
    """Where times are whole seconds, a file that has just changed may do so again unnoticed."""
    is_in_doubt = not status.st_ctime % 1 and time.time() - status.st_ctime < _COARSEST_TICK
    changed = time.time_ns() if is_in_doubt else status.st_ctime_ns
    return f"{status.st_size}-{status.st_mtime_ns}-{changed}-{status.st_ino}"


def _is_secret(path: str, file: os.stat_result | None) -> bool:
    is_named_so = _SECRET_NAMES.fullmatch(os.path.basename(path))
    return bool(is_named_so or (file and _holds_a_private_key(path)))


def _holds_a_private_key(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return bool(_PRIVATE_KEY.search(file.read(1 << 14)))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _target_of(link: str) -> Path:
    return Path(os.path.realpath(link))  # Path.resolve raises on a loop


def _estimate(path: str) -> int:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    files = itertools.islice(itertools.chain([path], below), _ENOUGH_TO_ESTIMATE)
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
