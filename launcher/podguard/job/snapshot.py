"""A run's copy of the project, from which every attempt gets the same files.

It is a manifest over packs, which hold the files' contents end to end. A run that is to take a
kept pod packs only what has changed, and shares the packs of the run that kept it.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from podguard_entrypoint import storage
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import Entry

from ..providers import keys
from ..system import trace
from .selection import Selection


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = folder / "project.json"

    def entries(self) -> list[Entry]:
        rows = self._load()["entries"]
        return [Entry._make((*row[:7], f"{self.folder}/{row[7]}", *row[8:])) for row in rows]

    def stamps(self) -> dict[str, str]:
        """Return the stamps of the files that were found to hold none of the account keys."""
        manifest = self._load()
        rows = manifest["entries"] if manifest.get("keys") == _digest_of_the_keys() else ()
        return {row[0]: row[5] for row in rows}

    def take(self, selection: Selection, earlier: Snapshot | None = None) -> None:
        """Pack the project, without the files that an earlier snapshot has just so."""
        shared = self._share(earlier, selection) if earlier else {}
        with (self.folder / f"project-{self.folder.name}.pack").open("wb") as pack:
            entries = [*shared.values(), *_packed(selection, pack, shared)]
        self._manifest.write_text(json.dumps({"entries": entries, "keys": _digest_of_the_keys()}))

    def files(self) -> list[Path]:
        return list(self.folder.glob("project*"))

    def remove(self) -> None:
        for path in self.files():
            with trace.passing_over(OSError):
                path.unlink()

    def _load(self) -> dict[str, Any]:
        return storage.load(str(self._manifest)) or {}

    def _share(self, earlier: Snapshot, selection: Selection) -> dict[str, list[Any]]:
        """Link to the packs that hold unchanged files, and return those files' rows."""
        rows = earlier._load().get("entries", ())
        same = {row[0]: row for row in rows if selection.stamps.get(row[0]) == row[5]}
        try:
            for pack in {row[7] for row in same.values()}:
                (self.folder / pack).hardlink_to(earlier.folder / pack)
        except OSError as error:  # the pod has just gone, or this disk has no links
            trace.note_error(error)
            return {}
        return same


def _packed(selection: Selection, pack: BinaryIO, without: dict[str, Any]) -> Iterator[Entry]:
    def entry(name: str, start: int, modified: int, mode: int, version: str) -> Entry:
        place = os.path.basename(pack.name)
        return Entry(name, pack.tell() - start, modified, mode, None, version, "", place, start)

    for name, path in selection.files.items():
        if name not in selection.stamps:
            yield Entry(name, mode=stat.S_IFDIR | 0o755, version="folder")
        elif name not in without:
            start = pack.tell()
            with _opened(path) as file:
                shutil.copyfileobj(file, pack)
                status = os.fstat(file.fileno())
            yield entry(name, start, status.st_mtime_ns, status.st_mode, selection.stamps[name])
    for name, target in selection.links.items():
        yield Entry(name, mode=stat.S_IFLNK, link=target, version=f"link to {target}")
    for name, text in selection.generated.items():
        start, digest = pack.tell(), hashlib.sha256(text.encode()).hexdigest()
        pack.write(text.encode())
        yield entry(name, start, time.time_ns(), stat.S_IFREG | 0o644, digest)


def _opened(path: str) -> BinaryIO:
    try:
        return open(path, "rb", buffering=0)
    except OSError as error:
        raise UsageError(f"cannot pack {path}: {error.strerror}") from None


def _digest_of_the_keys() -> str:
    return hashlib.sha256(repr(sorted(keys.all_known())).encode()).hexdigest()[:8]
