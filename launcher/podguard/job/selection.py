"""Chooses the files to upload, and accounts for those that stay at home."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import posixpath
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.names import OWN_FOLDER
from podguard_entrypoint.files.software import is_environment
from podguard_entrypoint.files.tree import folders_of
from podguard_entrypoint.gate.facts import NOTHING
from podguard_entrypoint.gate.tables import load

from ..system import home
from ..system.text import MAX_DEPTH
from . import credentials
from .listing import GitListing, list_project
from .volume_contents import VolumeContents

MAX_BYTES = 5 * 10**9
MAX_FILES = 100_000
_NOT_WORTH_A_WORD = (".git", "__pycache__")
_COARSEST_TICK = 3
_LARGE = 10 * 10**6
_ENOUGH_TO_ESTIMATE = 20_000


class Stays(StrEnum):
    """Why something stays at home, the most telling first."""

    SECRET = "secret"
    LEADS_OUT = "link out of the project"
    IGNORED = "ignored"
    SOFTWARE = "installed software"
    RESULTS = "results"
    REPLACED = "replaced by --input"


@dataclass
class Selection:
    root: Path
    files: dict[str, str] = field(default_factory=dict)
    """By their names in the pod. Empty folders are among them."""
    statuses: dict[str, os.stat_result] = field(default_factory=dict)
    """Of each of them but the folders."""
    folders: set[str] = field(default_factory=set)
    """Those that hold any of them."""
    links: dict[str, str] = field(default_factory=dict)
    generated: dict[str, str] = field(default_factory=dict)
    """The text of files that podguard adds."""
    left_out: dict[str, Stays] = field(default_factory=dict)
    """A folder stands for all that it holds."""
    named: set[str] = field(default_factory=set)
    """The files that go along only because the user has named them."""
    inherited: set[str] = field(default_factory=set)
    """Those that --from has added."""
    on_the_volume: dict[str, str] = field(default_factory=dict)
    """The digest of each file whose content need not travel."""
    warnings: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.size_of(self.statuses)

    def size_of(self, names: Iterable[str]) -> int:
        return sum(self.statuses[name].st_size for name in names if name in self.statuses)

    @cached_property
    def stamps(self) -> dict[str, str]:
        """For each file, a text that changes whenever the file does."""
        stamps = {name: _stamp(status) for name, status in self.statuses.items()}
        # One that was named may be a secret, which the next selection must not trust.
        return stamps | {name: f"{stamps[name]}-named" for name in self.named & stamps.keys()}

    @cached_property
    def stems(self) -> set[str]:
        """The names of all files and folders, up to their first dot."""
        names = (*self.files, *self.folders)
        return {name.rpartition("/")[2].partition(".")[0] for name in names}

    def large(self) -> dict[str, int]:
        """Return what is ignored and big enough to be missed, with its size at least."""
        ignored = (name for name, why in self.left_out.items() if why is Stays.IGNORED)
        sizes = {name: _estimate(f"{self.root}/{name}") for name in ignored}
        return {name: size for name, size in sizes.items() if size >= _LARGE}

    def path_of(self, name: str) -> Path:
        return Path(self.files[self.behind_links(name)])

    def has(self, name: str) -> bool:
        """Whether the pod will have this file or folder, or a link that leads to it."""
        name = self.behind_links(name)
        return name in self.files or name in self.folders or name == "."

    def has_file(self, name: str) -> bool:
        return self.behind_links(name) in self.files

    def behind_links(self, name: str) -> str:
        if name in self.files or not any(f"{name}/".startswith(f"{n}/") for n in self.links):
            return name
        return os.path.relpath(os.path.realpath(self.root / name), self.root)

    def add(self, name: str, path: str, status: os.stat_result) -> None:
        self.files[name], self.statuses[name] = path, status
        self.stamps[name] = _stamp(status)
        self.folders.update(folders_of([name]))

    def drop(self, name: str) -> None:
        for table in (self.files, self.stamps, self.statuses, self.links, self.on_the_volume):
            table.pop(name, None)

    def withhold(self, name: str) -> None:
        self.drop(name)
        self.left_out[name] = Stays.SECRET

    def find_on(self, volume: VolumeContents, names: Iterable[str]) -> None:
        for name in filter(self.statuses.__contains__, names):
            size = self.statuses[name].st_size
            if digest := volume.digest_if_there(self.files[name], self.stamps[name], size):
                self.on_the_volume[name] = digest


def select(
    root: Path,
    includes: Sequence[str],
    never: Mapping[Path, Stays] | None = None,
    here: Path = Path(),
    checked: Mapping[str, str] = NOTHING,
    volume: VolumeContents | None = None,
) -> Selection:
    """Choose what git would commit. What `includes` names, seen from `here`, goes along too.

    Of a folder that is `never` to go for its results, only those of runs stay.
    `checked` has the stamps of files that are known to hold no secret, and need not be read.
    """
    selection = Selection(root)
    by_path = {str(path.resolve()): why for path, why in (never or {}).items()}
    walker = _Walker(selection, by_path, checked)
    if root in (Path.home().resolve(), Path(root.anchor)):
        selection.warnings.append(
            f"{root} is no project folder, so only the script and --include paths are uploaded."
        )
    else:
        walker.repository(str(root), "")
    for pattern in includes:
        walker.include(pattern, here.resolve())
    if volume:
        selection.find_on(volume, selection.statuses)
    walker.check_limits()
    selection.warnings += [
        f"The link {name} leads out of the project; see --include."
        for name, why in selection.left_out.items()
        if why is Stays.LEADS_OUT
    ]
    return selection


class _Child(NamedTuple):
    name: str
    path: str
    status: os.stat_result


class _Listed:
    """A repository's listing, by the names that its files have in the project."""

    def __init__(self, listing: GitListing, prefix: str) -> None:
        def in_project(names: set[str]) -> set[str]:
            return {prefix + name for name in names} if prefix else names

        self.tracked = in_project(listing.tracked)
        self.untracked = in_project(listing.untracked)
        self.with_tracked = in_project(listing.with_tracked)
        self.with_untracked = in_project(listing.with_untracked)


class _Walker:
    """Walks the folders that have listed files. Paths are plain text, as `Path` is slow."""

    def __init__(
        self, selection: Selection, never: Mapping[str, Stays], checked: Mapping[str, str]
    ) -> None:
        self._selection = selection
        self._for_results = {path for path, why in never.items() if why is Stays.RESULTS}
        self._never = {path: never[path] for path in never.keys() - self._for_results}
        self._folders_with_such = {*map(os.path.dirname, self._never), *self._for_results}
        self._checked = checked

    def repository(self, path: str, prefix: str) -> None:
        listing = list_project(Path(path), self._selection.root)
        if listing.problem:
            self._selection.warnings.append(
                f"git cannot read the checkout at {path} ({listing.problem}), so committed files "
                "that are also ignored stay at home."
            )
        self._folder(path, prefix, _Listed(listing, prefix))

    def include(self, pattern: str, here: Path) -> None:
        selection = self._selection
        named = os.path.expanduser(pattern)
        is_literal = named and os.path.exists(here / named)
        found = [named] if is_literal else glob.glob(named, root_dir=here, recursive=True)
        matches = [name for name in found if os.path.exists(here / name)]  # a link may be broken
        if not matches:
            raise UsageError(f"--include {pattern}: no such file or folder")
        for path in (Path(os.path.normpath(here / match)) for match in matches):
            inside = path.is_relative_to(selection.root)
            name = path.relative_to(selection.root).as_posix() if inside else path.name
            is_in_the_way = selection.files.get(name, str(path)) != str(path)
            if is_in_the_way and not inside:
                raise UsageError(f"--include {pattern}: the project has a {name} too; rename one")
            selection.links.pop(name, None)
            selection.left_out.pop(name, None)
            if path.is_dir():
                self._folder(str(path), "" if name == "." else f"{name}/", None)
            elif name not in selection.files:
                selection.named.add(name)
                self._add(name, str(path), path.stat())

    def check_limits(self) -> None:
        selection = self._selection
        to_send = selection.size - selection.size_of(selection.on_the_volume)
        if to_send > MAX_BYTES or len(selection.statuses) > MAX_FILES:
            shares: dict[str, float] = {}
            for name, status in selection.statuses.items():
                size = 0 if name in selection.on_the_volume else status.st_size
                top, share = name.partition("/")[0], size / MAX_BYTES + 1 / MAX_FILES
                shares[top] = shares.get(top, 0) + share
            raise UsageError(
                f"the upload passes the limit of {MAX_BYTES // 10**9} GB or {MAX_FILES:,} files, "
                f"most of all by {max(shares, key=shares.__getitem__)}; list big folders in "
                ".podguardignore, and fetch data with --input"
            )

    def _folder(self, path: str, prefix: str, listed: _Listed | None) -> None:
        """Take what is listed or, without a listing, all but secrets and software."""
        if prefix.count("/") > MAX_DEPTH:
            top = prefix.partition("/")[0]
            raise UsageError(f"{top} is nested deeper than the limit of {MAX_DEPTH} folders")
        files, statuses = self._selection.files, self._selection.statuses
        before, (children, found) = len(files), _statuses_in(path)
        names = [prefix + base for base in children]
        tracked = listed.tracked if listed and path not in self._folders_with_such else set()
        if tracked.issuperset(names) and _are_plain(children, found):  # as most are: be quick
            files.update(zip(names, [f"{path}/{base}" for base in children], strict=True))
            statuses.update(zip(names, found, strict=True))
        else:
            for base, name, status in zip(children, names, found, strict=True):
                if base not in _NOT_WORTH_A_WORD and name not in files:
                    self._selection.left_out.pop(name, None)
                    if why := self._take(_Child(base, f"{path}/{base}", status), name, listed):
                        self._selection.left_out[name] = why
        if prefix and not children:
            files[prefix.rstrip("/")] = path
        if len(files) > before:
            self._selection.folders.update(folders_of([prefix if children else prefix[:-1]]))
        if len(statuses) > MAX_FILES:
            self.check_limits()

    def _take(self, entry: _Child, name: str, listed: _Listed | None) -> Stays | None:
        """Add a file, link or folder, or return why it stays."""
        if entry.path in self._never:
            return self._never[entry.path]
        is_among_results = self._for_results and os.path.dirname(entry.path) in self._for_results
        if is_among_results and _is_of_a_run(entry, name, listed):
            return Stays.RESULTS
        if stat.S_ISDIR(entry.status.st_mode):
            return self._take_folder(entry, name, listed)
        is_tracked = listed is not None and name in listed.tracked
        if listed and not is_tracked and name not in listed.untracked:
            return Stays.IGNORED
        if stat.S_ISLNK(entry.status.st_mode):
            return self._take_link(entry, name, is_tracked=is_tracked)
        if stat.S_ISREG(entry.status.st_mode):
            is_checked = self._checked and self._checked.get(name) == _stamp(entry.status)
            if not is_checked and _is_secret(entry.path, is_tracked=is_tracked):
                return Stays.SECRET
            self._add(name, entry.path, entry.status)
        return None

    def _take_folder(self, entry: _Child, name: str, listed: _Listed | None) -> Stays | None:
        is_tracked = listed is not None and name in listed.with_tracked
        if not is_tracked and _is_software(entry):
            return Stays.SOFTWARE
        is_a_repository = listed and (name in listed.tracked or name in listed.untracked)
        if listed and not (is_tracked or is_a_repository or name in listed.with_untracked):
            if any(names for _, _, names in os.walk(entry.path)):
                return Stays.IGNORED
            listed = None  # git knows no empty folders, but a job may write into one
        if entry.name in credentials.NEVER_FOR_SHARING or (
            not is_tracked and credentials.is_named_like_one(entry.name, is_folder=True)
        ):
            return Stays.SECRET
        if is_a_repository:
            self.repository(entry.path, f"{name}/")
        else:
            self._folder(entry.path, f"{name}/", listed)
        return None

    def _take_link(self, entry: _Child, name: str, *, is_tracked: bool) -> Stays | None:
        """Judge a link by what it leads to. One to a file outside travels as that file."""
        root, target = self._selection.root, Path(os.path.realpath(entry.path))
        is_inside = target.is_relative_to(root)
        *folders, _ = os.path.relpath(target, root).split("/")
        if self._never.get(str(target)) is Stays.SECRET or any(
            credentials.is_named_like_one(folder, is_folder=True) for folder in folders
        ):
            return Stays.SECRET
        if target.is_file() and (
            _is_secret(str(target), is_tracked=is_tracked and is_inside)
            or (not is_inside and credentials.is_named_like_one(entry.name))
        ):
            return Stays.SECRET
        if is_inside:
            self._selection.links[name] = os.path.relpath(target, (root / name).parent)
            self._selection.folders.update(folders_of([name]))
        elif target.is_file():
            self._add(name, entry.path, target.stat())
        else:
            return Stays.LEADS_OUT
        return None

    def _add(self, name: str, path: str, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode):
            self._selection.files[name], self._selection.statuses[name] = path, status
            if posixpath.dirname(name) not in self._selection.folders:
                self._selection.folders.update(folders_of([name]))


def _statuses_in(path: str) -> tuple[list[str], list[os.stat_result]]:
    """Return a folder's names, and their own statuses."""
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            names = os.listdir(folder)
            with contextlib.suppress(FileNotFoundError):  # one has just gone
                return names, [os.lstat(name, dir_fd=folder) for name in names]
            found = {}
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    found[name] = os.lstat(name, dir_fd=folder)
            return list(found), list(found.values())
        finally:
            os.close(folder)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _are_plain(names: list[str], statuses: list[os.stat_result]) -> bool:
    are_files = all(map(stat.S_ISREG, {status.st_mode for status in statuses}))
    return are_files and not credentials.may_be_among(names)


def _is_of_a_run(folder: _Child, name: str, listed: _Listed | None) -> bool:
    """Of a run that this machine does not know, results go along only if they are committed."""
    if (home.home() / "runs" / folder.name).is_dir():  # another run may just have made it
        return True
    is_tracked = listed is not None and name in listed.with_tracked
    return not is_tracked and os.path.isdir(f"{folder.path}/{OWN_FOLDER}")


def _is_software(folder: _Child) -> bool:
    is_a_cache = os.path.exists(f"{folder.path}/CACHEDIR.TAG")
    is_known = folder.name in load("files")["software_anywhere"]
    return is_a_cache or is_known or is_environment(folder.path)


def _is_secret(path: str, *, is_tracked: bool) -> bool:
    name = os.path.basename(path)
    if is_tracked:
        return credentials.stays_although_committed(path, name)
    return credentials.is_named_like_one(name) or credentials.holds_one(path, name)


def _stamp(status: os.stat_result) -> str:
    """Where times are whole seconds, a file that has just changed may do so again unnoticed."""
    is_in_doubt = not status.st_ctime % 1 and time.time() - status.st_ctime < _COARSEST_TICK
    changed = time.time_ns() if is_in_doubt else status.st_ctime_ns
    return f"{status.st_size}-{status.st_mtime_ns}-{changed}-{status.st_ino}"


def _estimate(path: str) -> int:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    files = itertools.islice(itertools.chain([path], below), _ENOUGH_TO_ESTIMATE)
    return sum(os.path.getsize(file) for file in files if os.path.isfile(file))
