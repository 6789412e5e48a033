"""A tree of files in any place, and `sync`, which is how every file of podguard travels."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from abc import ABC, abstractmethod
from typing import Callable, Collection, Iterable, NamedTuple, Protocol, Sequence

Progress = Callable[[int, int], None]
"""Is told the bytes that are done and their total. It may raise, to break a transfer off."""
FOLDER_VERSION = "folder"
"""An empty folder has no content, and so always the same version."""


class BadPathError(Exception):
    """A name or link would lead outside its tree."""


class Entry(NamedTuple):
    """A file, a link or an empty folder."""

    name: str
    size: int = 0
    modified: int = 0
    """In nanoseconds."""
    mode: int = stat.S_IFREG | 0o644
    link: str | None = None
    version: str = ""
    """Is the same in every copy, and differs whenever the content may."""
    place: str = ""
    """Where it lay in the pod, in words that hold for any pod."""
    path: str = ""
    """Where its source has the content."""
    offset: int = 0
    expected: str = ""
    """The stamp that the file at `path` must have while it is read. Empty for any."""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


class Piece(NamedTuple):
    """A part of a file."""

    entry: Entry
    offset: int
    length: int


class Destination(Protocol):
    """A folder of this machine, as far as another tree needs it to bring files there."""

    scratch: str

    def list(self) -> dict[str, Entry]: ...

    def write(self, entries: Sequence[Entry], progress: Progress) -> set[str]: ...

    def arrived(self, entry: Entry) -> int: ...

    def receive(self, entry: Entry, offset: int, data: memoryview) -> bool: ...

    def begin_with(self, entry: Entry, known: Entry) -> None: ...

    def adopt(self, entry: Entry, path: str) -> None: ...

    def clear_scratch(self) -> None: ...


class Tree(ABC):
    """Entries by name, with the version of each. Every call may be repeated."""

    holds_links = True
    """Whether it has links and empty folders, or only files."""
    longest_name = 3000

    @abstractmethod
    def list(self) -> dict[str, Entry]:
        """Return what was written here and has not changed since."""

    @abstractmethod
    def read(self, entries: Sequence[Entry], target: Destination, progress: Progress) -> set[str]:
        """Write entries whose paths lie here to this machine. Return those that had changed."""

    @abstractmethod
    def write(self, entries: Sequence[Entry], progress: Progress) -> set[str]:
        """Take entries whose paths lie on this machine. Return those that had changed.

        A file gets its name only once it is whole, with its time and mode.
        """

    @abstractmethod
    def remove(self, names: Collection[str]) -> None: ...

    def refuses(self, character: str) -> bool:
        """Whether no name here can hold this character."""
        return False

    def fold(self, name: str) -> str:
        """Return what is equal for two names that cannot both exist here."""
        return name


class StoringTree(Tree):
    """A tree that can keep a run's results, with their manifests."""

    @abstractmethod
    def refresh(self) -> None:
        """Have `list` look again. Otherwise it follows only what is done through this object."""

    @abstractmethod
    def link(self, entries: Sequence[Entry]) -> set[str]:
        """Give the files that are called `path` here a second name. Return those that failed."""

    @abstractmethod
    def load(self, name: str) -> bytes: ...

    @abstractmethod
    def save(self, name: str, content: bytes) -> None: ...


class Journal:
    """The version of each entry that a tree has been given, and the stamp that it then had."""

    def __init__(self, path: str | None) -> None:
        """Without a path, it lasts as long as this object."""
        self._path = path
        self.rows: dict[str, Sequence[str]] = {}
        with contextlib.suppress(FileNotFoundError), open(path or "") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a kill may have torn a line
                    self._remember(*json.loads(line))

    def note(self, name: str, version: str, stamp: str) -> None:
        self._append(name, version, stamp)

    def forget(self, name: str) -> None:
        if name in self.rows:
            self._append(name)

    def _append(self, *row: str) -> None:
        if self._path:
            with open(self._path, "a") as file:
                file.write("\n" + json.dumps(row))
        self._remember(*row)

    def _remember(self, name: str, *row: str) -> None:
        if row:
            self.rows[name] = row
        else:
            self.rows.pop(name, None)


def silent(_done: int, _total: int) -> None:
    """Progress that nobody watches."""


def sync(
    entries: Sequence[Entry],
    target: Tree,
    progress: Progress = silent,
    *,
    source: Tree | None = None,
    prune: bool = False,
) -> set[str]:
    """Give the target those of the entries that it lacks, from a source or from this machine.

    With `prune`, it loses all else that it was given. Return the names of the entries that did not
    arrive, because they changed at the source. One of the two ends must be on this machine.
    """
    have = target.list()
    if prune and (others := have.keys() - {entry.name for entry in entries}):
        target.remove(others)
    wanted = lacking(entries, have)
    if not wanted:
        return set()
    if source is None:
        return target.write(wanted, progress)
    return source.read(wanted, target, progress)  # type: ignore[arg-type]


def lacking(entries: Iterable[Entry], have: dict[str, Entry]) -> list[Entry]:
    return [e for e in entries if e.name not in have or have[e.name].version != e.version]


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(os.path.join(folder, ""))


def folders_of(names: Iterable[str]) -> set[str]:
    """Return every folder that holds one of these paths."""
    folders: set[str] = set()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    return folders
