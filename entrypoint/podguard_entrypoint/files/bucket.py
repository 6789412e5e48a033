"""A folder in a bucket as a `Tree`."""

from __future__ import annotations

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Callable, Collection, Sequence

from .access import BucketError, Object
from .local import stamp_of
from .tree import Destination, Entry, Journal, Progress, StoringTree, folders_of

if TYPE_CHECKING:
    from .s3 import S3Client

_LONGEST_KEY = 1024
_ROOM_FOR_OUR_FOLDERS = 40
_DELETES_AT_ONCE = 16
_WILL_NOT = (400, 403, 405, 501)


class BucketTree(StoringTree):
    """Lists every object, but with a version only if it was written through this journal.

    Every method may raise BucketError.
    """

    holds_links = False

    def __init__(
        self,
        store: S3Client,
        url: str,
        journal: str | None = None,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_step` is told of each piece of progress that a later try need not repeat."""
        self._store = store
        self._url = url
        self._journal = Journal(journal)
        self._on_step = on_step
        self._sizes: dict[str, int] | None = None
        self.longest_name = _LONGEST_KEY - len(url.encode()) - _ROOM_FOR_OUR_FOLDERS

    def list(self) -> dict[str, Entry]:
        def entry(name: str, size: int) -> Entry:
            version, noted_size = self._journal.rows.get(name, ("", ""))
            return Entry(name, size, version=version if noted_size == str(size) else "", path=name)

        return {name: entry(name, size) for name, size in self._listed().items()}

    def refresh(self) -> None:
        self._sizes = None

    def read(self, entries: Sequence[Entry], target: Destination, progress: Progress) -> set[str]:
        """An entry's path is a name here or a whole URL, and what it expects is an ETag."""
        target.clear_scratch()
        os.makedirs(target.scratch)
        pairs = (
            (Object(self._url_of(e.path), e.size, e.expected), f"{target.scratch}/{number}")
            for number, e in enumerate(entries)
        )
        for entry, path in zip(entries, self._store.download(pairs, _counter(entries, progress))):
            target.adopt(entry, path)
            self._on_step()
        return set()

    def write(self, entries: Sequence[Entry], progress: Progress) -> set[str]:
        changed = set()
        for entry in entries:
            self._journal.forget(entry.name)  # whatever comes of this try, that version may be gone
        files = ((entry, self._url_of(entry.name)) for entry in entries)
        for entry, error in zip(entries, self._store.upload(files, _counter(entries, progress))):
            if not _is_as_listed(entry):
                changed.add(entry.name)
                if not error:
                    self._note(entry._replace(version="changed"))  # so that it is ours to remove
            elif error:
                raise error
            else:
                self._note(entry)
        return changed

    def remove(self, names: Collection[str]) -> None:
        """Remove objects, as far as the key may."""

        def delete(name: str) -> bool:
            try:
                self._store.delete(self._url_of(name))
            except BucketError as error:
                if error.status not in (403, 404):
                    raise
                return False
            return True

        with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
            for name, is_deleted in zip(names, pool.map(delete, names)):
                self._listed().pop(name, None)
                self._journal.forget(name)
                if is_deleted and len(names) > 1:  # each try replaces one manifest anew
                    self._on_step()
        # A store on a file system keeps an empty folder, in whose place no file can be put.
        for folder in sorted(folders_of(names) - folders_of(self._listed()), reverse=True):
            with contextlib.suppress(BucketError):
                self._store.delete(self._url_of(f"{folder}/"))

    def link(self, entries: Sequence[Entry]) -> set[str]:
        failed = set()
        for entry in entries:
            self._journal.forget(entry.name)
        copies = ((self._url_of(e.path), self._url_of(e.name), e.size) for e in entries)
        for entry, error in zip(entries, self._store.copy(copies)):
            if error is None:
                self._note(entry)
            elif error.status in _WILL_NOT:  # some stores copy nothing above 5 GB
                failed.add(entry.name)
            else:
                raise error
        return failed

    def load(self, name: str) -> bytes:
        return self._store.read(self._url_of(name))

    def save(self, name: str, content: bytes) -> None:
        self._store.write(self._url_of(name), content)
        self._listed()[name] = len(content)

    def refuses(self, character: str) -> bool:
        """A key must be UTF-8, a listing is XML, and some stores take a backslash for a slash."""
        return character == "\\" or character < " " or "\udc80" <= character <= "\udcff"

    def _listed(self) -> dict[str, int]:
        if self._sizes is None:
            objects = self._store.objects(f"{self._url}/")
            self._sizes = {stored.url[len(self._url) + 1 :]: stored.size for stored in objects}
        return self._sizes

    def _note(self, entry: Entry) -> None:
        self._listed()[entry.name] = entry.size
        self._journal.note(entry.name, entry.version, str(entry.size))
        self._on_step()

    def _url_of(self, name: str) -> str:
        return name if name.startswith("s3://") else f"{self._url}/{name}"


def _counter(entries: Sequence[Entry], progress: Progress) -> Callable[[int], None]:
    done, total = 0, sum(entry.size for entry in entries)

    def count(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    count(0)
    return count


def _is_as_listed(entry: Entry) -> bool:
    try:
        status = os.stat(entry.path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return entry.expected in ("", stamp_of(status)) and status.st_size >= entry.size
