"""A folder of this machine as a `Tree`, and files of this machine as entries."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import threading
import time
import unicodedata
from typing import IO, Callable, Collection, Iterator, NamedTuple, Sequence

from .tree import (
    FOLDER_VERSION,
    BadPathError,
    Destination,
    Entry,
    Journal,
    Progress,
    StoringTree,
    is_within,
)

NEVER_READ = 10**9
"""The time of last access that every written file gets, so that the first read shows."""
_BLOCK = 1 << 20
_REPLACED = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP)


class PathInfo(NamedTuple):
    path: str
    """In full."""
    kind: str | None
    """`folder`, `file` or `other`. None if nothing is there."""
    has_parent: bool

    @classmethod
    def of(cls, path: str, start: str) -> PathInfo:
        full = os.path.abspath(os.path.join(start, os.path.expanduser(path)))
        kinds = (("folder", os.path.isdir), ("file", os.path.isfile), ("other", os.path.lexists))
        kind = next((kind for kind, is_it in kinds if is_it(full)), None)
        return cls(full, kind, os.path.isdir(os.path.dirname(full)))


class LocalTree(StoringTree):
    def __init__(
        self,
        root: str,
        scratch: str,
        journal: str | None = None,
        *,
        require_room: Callable[[int], None] | None = None,
    ) -> None:
        """Files arrive in `scratch`, where a later try finds them.

        `require_room` marks a user's own disk. It is asked before so many bytes are written, and
        each file is flushed, since its source may be deleted next.
        """
        self.root = os.path.realpath(root)
        self.scratch = scratch
        self._journal = Journal(journal)
        self.journal_path = journal
        self._require_room = require_room
        self._growing = threading.Condition()
        self._safe_folders: set[str] = set()
        self._listed: dict[str, Entry] | None = None
        self._probed: dict[str, bool] = {}

    def list(self) -> dict[str, Entry]:
        if self._listed is None:
            self._listed = {}
            for name, (version, stamp) in list(self._journal.rows.items()):
                path = f"{self.root}/{_spelled_here(name)}"
                try:
                    if stamp_of(status := os.lstat(path)) == stamp:
                        self._listed[name] = _as_given(name, version, path, status)
                except OSError:
                    continue
        return dict(self._listed)

    def refresh(self) -> None:
        self._listed = None

    def names(self) -> Collection[str]:
        """Return all that was written here, whatever has become of it."""
        return self._journal.rows.keys()

    def version_given(self, name: str) -> str:
        return self._journal.rows[name][0]

    def read(self, entries: Sequence[Entry], target: Destination, progress: Progress) -> set[str]:
        return target.write(entries, progress)

    def write(self, entries: Sequence[Entry], progress: Progress) -> set[str]:
        changed, done, total = set(), 0, sum(entry.size for entry in entries)
        for entry in entries:
            start = self.arrived(entry)
            for offset in range(start, max(entry.size, start + 1), _BLOCK):
                data = read_piece(entry, offset, min(_BLOCK, entry.size - offset))
                if data is None:
                    changed.add(entry.name)
                    break
                self.receive(entry, offset, data)
                done += len(data)
                progress(done, total)
        return changed

    def remove(self, names: Collection[str]) -> None:
        for name in sorted(names, reverse=True):
            self._safe_folders.clear()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, BadPathError):
                path = self._inside(name)
                if not _is_a_folder(path):
                    os.unlink(path)
                    path = os.path.dirname(path)
                remove_empty_folders(path, self.root)
            self._journal.forget(name)
            (self._listed or {}).pop(name, None)

    def link(self, entries: Sequence[Entry]) -> set[str]:
        for entry in entries:
            part = self._fresh_part(entry)
            link_or_copy(self.path_of(entry.path), part, self._copy)
            self._put(entry, part)
        return set()

    def load(self, name: str) -> bytes:
        with open(self.path_of(name), "rb") as file:
            return file.read()

    def save(self, name: str, content: bytes) -> None:
        entry = Entry(name, len(content), time.time_ns())
        self._fresh_part(entry)
        self.receive(entry, 0, content)

    def refuses(self, character: str) -> bool:
        if character not in self._probed:
            self._probed[character] = not self._can_hold(f"a{character}b")
        return self._probed[character]

    def fold(self, name: str) -> str:
        if "case" not in self._probed:
            self._probed["case"] = self._can_hold("probe", found_as="PROBE")
            self._probed["links"] = self._can_hold("link", is_a_link=True)
        return unicodedata.normalize("NFD", name).casefold() if self._probed["case"] else name

    @property
    def holds_links(self) -> bool:  # type: ignore[override]
        self.fold("")
        return self._probed["links"]

    def arrived(self, entry: Entry) -> int:
        """Return how much of a file an earlier try has brought."""
        with contextlib.suppress(FileNotFoundError):
            return min(os.path.getsize(self._part(entry)), entry.size)
        return 0

    def receive(self, entry: Entry, offset: int, data: bytes | memoryview, wait: float = 0) -> bool:
        """Take a piece, which may come twice. Return False if it would leave a gap.

        One that has overtaken another waits so long for it. So a part's size says what it holds.
        """

        def has_it() -> bool:
            row = self._journal.rows.get(entry.name)
            return bool(offset and row and row[0] == entry.version and not self.arrived(entry))

        with self._growing:
            if offset and not self._growing.wait_for(
                lambda: offset <= self.arrived(entry) or has_it(), wait
            ):
                return False
            if not has_it():
                self._receive(entry, offset, data)
            self._growing.notify_all()
        return True

    def begin_with(self, entry: Entry, known: Entry) -> None:
        """Let a file that is here already stand for the start of one that is to arrive."""
        if (known.size, known.modified, known.mode) == (entry.size, entry.modified, entry.mode):
            link_or_copy(known.path, self._fresh_part(entry), self._copy)
        else:
            self._copy(known.path, self._fresh_part(entry))

    def adopt(self, entry: Entry, path: str) -> None:
        """Move a whole file here."""
        _describe(path, entry)
        self._put(entry, path)

    def path_of(self, name: str) -> str:
        if {"", ".", ".."} & set(name.split("/")):
            raise BadPathError(f"{name!r} leads outside its folder")
        return os.path.join(self.root, _spelled_here(name))

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _receive(self, entry: Entry, offset: int, data: bytes | memoryview) -> None:
        if entry.link is not None:
            os.symlink(_spelled_here(entry.link), self._fresh_part(entry))
            self._put(entry, self._part(entry))
            self._safe_folders.clear()
        elif not entry.is_file:
            os.makedirs(path := self._make_way(entry), exist_ok=True)
            self._note(entry, path)
        elif self._append(entry, offset, data):
            self.adopt(entry, self._part(entry))

    def _append(self, entry: Entry, offset: int, data: bytes | memoryview) -> bool:
        """Add to a file's part, and return whether that is whole now."""
        is_last = offset + len(data) >= entry.size
        if offset and not data:
            return is_last
        if self._require_room:  # for all of it, so that one that cannot fit does not fill the disk
            self._require_room(entry.size - offset)
        part = self._part(entry) if offset else self._fresh_part(entry)
        # Some network volumes take rights only when a file is made.
        with open(
            os.open(part, os.O_WRONLY | os.O_CREAT, entry.mode & 0o777 | 0o600), "wb"
        ) as file:
            file.seek(offset)
            file.write(data)
            if is_last and self._require_room:
                file.flush()
                os.fsync(file.fileno())
        return is_last

    def _put(self, entry: Entry, source: str) -> None:
        try:
            os.replace(source, path := self._make_way(entry))
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.ENOENT):
                raise
            self._safe_folders.clear()  # somebody may have deleted one
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path := self._make_way(entry))
            shutil.move(source, path)
        self._note(entry, path)

    def _note(self, entry: Entry, path: str) -> None:
        self._journal.note(entry.name, entry.version, stamp_of(status := os.lstat(path)))
        if self._listed is not None:
            self._listed[entry.name] = _as_given(entry.name, entry.version, path, status)

    def _make_way(self, entry: Entry) -> str:
        """Return an entry's path, with a folder for it that no link leads out of."""
        folder = entry.name.rpartition("/")[0]
        path = self.path_of(entry.name)
        if folder not in self._safe_folders:
            parts = folder.split("/") if folder else []
            for above in ("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
                if above in self._journal.rows and not _is_a_folder(self.path_of(above)):
                    self.remove([above])
                elif os.path.isfile(self.path_of(above)):
                    self._move_aside(self.path_of(above))
            os.makedirs(os.path.dirname(self._inside(entry.name)), exist_ok=True)
            self._safe_folders.add(folder)
        if _is_a_folder(path) != stat.S_ISDIR(entry.mode) and os.path.lexists(path):
            self.remove([name for name in self._journal.rows if is_within(name, entry.name)])
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.lexists(path):
                self._move_aside(path)
        return path

    def _move_aside(self, path: str) -> None:
        """Spare a stranger that is in the way. In somebody else's folder, let the write fail."""
        if self.journal_path:
            aside = path
            while os.path.lexists(aside):
                aside += "~"
            os.rename(path, aside)

    def _inside(self, name: str) -> str:
        folder, last = os.path.split(self.path_of(name))
        if not is_within(folder := os.path.realpath(folder), self.root):
            raise BadPathError(f"{name!r} leads outside its folder")
        return os.path.join(folder, last)

    def _part(self, entry: Entry) -> str:
        identity = ascii((entry.name, entry.version)).encode()
        return f"{self.scratch}/{hashlib.sha256(identity).hexdigest()[:32]}"

    def _fresh_part(self, entry: Entry) -> str:
        if not os.path.isdir(self.scratch):
            os.makedirs(self.scratch, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._part(entry))
        return self._part(entry)

    def _copy(self, source: str, target: str) -> None:
        if self._require_room:
            self._require_room(os.path.getsize(source))
        shutil.copyfile(source, target)

    def _can_hold(self, name: str, found_as: str = "", *, is_a_link: bool = False) -> bool:
        """Try a name on this very disk, since no list of file systems would be complete."""
        os.makedirs(self.scratch, exist_ok=True)
        path = os.path.join(self.scratch, _spelled_here(name))
        try:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            if is_a_link:
                os.symlink("nothing", path)
            else:
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            return False
        is_found = os.path.lexists(os.path.join(self.scratch, _spelled_here(found_as or name)))
        os.unlink(path)
        return is_found


def stamp_of(status: os.stat_result) -> str:
    """Return a text that changes whenever the file does, but not when it gets another name.

    The inode tells apart two files of one size and age that have changed places.
    """
    if stat.S_ISDIR(status.st_mode):
        return FOLDER_VERSION
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}-{status.st_mode:o}"


def entry_at(path: str, name: str, status: os.stat_result | None = None) -> Entry:
    status = status or os.lstat(path)
    try:
        link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return entry_at(path, name)  # something else has just taken the link's place
    size, stamp = status.st_size if stat.S_ISREG(status.st_mode) else 0, stamp_of(status)
    return Entry(name, size, status.st_mtime_ns, status.st_mode, link, stamp, "", path, 0, stamp)


def walk(path: str, name: str = "") -> Iterator[Entry]:
    """Yield the files, links and empty folders at or under a path, which may go on changing."""
    pending = [(path, name)]
    while pending:
        path, name = pending.pop()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                children = sorted(os.listdir(path), reverse=True)
                pending += ((os.path.join(path, c), os.path.join(name, c)) for c in children)
                if name and not children:
                    yield entry_at(path, name, status)
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                yield entry_at(path, name, status)


def open_unnoticed(path: str) -> IO[bytes]:
    """Open a file so that its time of last access stays, where we are allowed to."""
    try:
        return open(os.open(path, os.O_RDONLY | getattr(os, "O_NOATIME", 0)), "rb", buffering=0)
    except PermissionError:
        return open(path, "rb", buffering=0)


def read_piece(entry: Entry, offset: int, length: int) -> bytes | None:
    """Return a piece of a file, or None if that is no longer as it was listed."""
    if not (entry.is_file and length):
        return b""
    try:
        with open_unnoticed(entry.path) as file:
            data = os.pread(file.fileno(), length, entry.offset + offset)
            is_same = entry.expected in ("", stamp_of(os.fstat(file.fileno())))
    except OSError as error:
        if error.errno not in _REPLACED:
            raise
        return None
    return data if is_same and len(data) == length else None


def digest_of_piece(entry: Entry, offset: int, length: int) -> str | None:
    digest = hashlib.sha256()
    for start in range(offset, offset + length, _BLOCK):
        if (data := read_piece(entry, start, min(_BLOCK, offset + length - start))) is None:
            return None
        digest.update(data)
    return digest.hexdigest()


def link_or_copy(
    source: str, target: str, copy: Callable[[str, str], object] = shutil.copyfile
) -> None:
    """Give a file a second name, which takes no room, or else copy it with its time and mode."""
    try:
        os.link(source, target)
    except OSError:
        copy(source, target)
        with contextlib.suppress(OSError):
            shutil.copystat(source, target)


def remove_path(path: str) -> None:
    if _is_a_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def remove_empty_folders(folder: str, top: str) -> None:
    with contextlib.suppress(OSError):
        while folder != top:
            os.rmdir(folder)  # fails, and ends the loop, unless it is empty
            folder = os.path.dirname(folder)


def _as_given(name: str, version: str, path: str, status: os.stat_result) -> Entry:
    return Entry(name, status.st_size, status.st_mtime_ns, status.st_mode, None, version, "", path)


def _describe(path: str, entry: Entry) -> None:
    """Give a file its time and mode, which some network volumes do not keep."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(NEVER_READ, entry.modified))
    with contextlib.suppress(OSError):
        os.chmod(path, entry.mode & 0o777 | 0o400)


def _is_a_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _spelled_here(name: str) -> str:
    """Return a name as this machine writes it. One that its locale lacks keeps its bytes."""
    try:
        if not name.isascii():
            os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name
