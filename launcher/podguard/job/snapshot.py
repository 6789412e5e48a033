"""A run's copy of the project, from which every attempt gets the same files.

It is a manifest over packs, which hold the files' contents end to end. A run that is to take a
kept pod packs only what has changed, and shares the packs of the run that kept it. What lies on
the volume, or among an earlier run's results, is not packed, and is read in its place if need be.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
import stat
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from podguard_entrypoint import storage
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.local import stamp_of
from podguard_entrypoint.files.tree import FOLDER_VERSION, Entry

from ..providers import keys
from ..system import trace
from .selection import Selection
from .volume_contents import digest_of

Row = Sequence[Any]
"""An entry, whose path is the name of a pack or the whole path of a file."""
_VERSION, _PATH = 5, 7


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = folder / "project.json"

    def entries(self) -> list[Entry]:
        rows, folder = self._load()["entries"], f"{self.folder}/"
        for row in (row for row in rows if row[_PATH][:1] != "/"):
            row[_PATH] = folder + row[_PATH]
        return [*map(Entry._make, rows)]

    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of the versions that a pod may have at hand."""
        return dict(self._load().get("digests", {}))

    def stamps(self) -> dict[str, str]:
        """Return the stamps of the files that were found to hold none of the account keys."""
        manifest = self._load()
        rows = manifest["entries"] if manifest.get("keys") == _digest_of_the_keys() else ()
        return {row[0]: row[_VERSION] for row in rows}

    def take(
        self, selection: Selection, earlier: Snapshot | None = None, hashed: Collection[str] = ()
    ) -> None:
        """Pack the project, without the files that an earlier snapshot has just so.

        `hashed` are the files that get a digest.
        """
        known = earlier.digests() if earlier and hashed else {}
        known |= {selection.stamps[name]: each for name, each in selection.on_the_volume.items()}
        stamps = {name: selection.stamps[name] for name in hashed if name in selection.stamps}
        digests = {s: known.get(s) or digest_of(selection.files[n]) for n, s in stamps.items()}
        shared = self._share(earlier, selection) if earlier else {}
        self._save(selection, shared, {"digests": digests, "inherited": [*selection.inherited]})

    def update(self, selection: Selection, since: float) -> bool:
        """Follow the project, unless the snapshot has been removed.

        What --from gave stays, unless that file was edited since then.
        """
        manifest, statuses = self._load(), selection.statuses
        if not manifest:
            return False
        edited = {name for name, status in statuses.items() if status.st_mtime > since}
        inherited = set(manifest["inherited"]) - edited
        staying = {
            row[0]: row
            for row in manifest["entries"]
            if row[0] in inherited or selection.stamps.get(row[0]) == row[_VERSION]
        }
        self._save(selection, staying, {"digests": manifest["digests"], "inherited": [*inherited]})
        return True

    def files(self) -> list[Path]:
        return list(self.folder.glob("project*"))

    def remove(self) -> None:
        for path in self.files():
            with trace.passing_over(OSError):
                path.unlink()

    def _load(self) -> dict[str, Any]:
        return storage.load(str(self._manifest)) or {}

    def _save(self, selection: Selection, shared: dict[str, Row], notes: dict[str, Any]) -> None:
        with (self.folder / f"project-{secrets.token_hex(4)}.pack").open("wb") as pack:
            entries = [*shared.values(), *_packed(selection, pack, shared)]
        manifest = {"entries": entries, "keys": _digest_of_the_keys(), **notes}
        storage.save(str(self._manifest), manifest)

    def _share(self, earlier: Snapshot, selection: Selection) -> dict[str, Row]:
        """Link to the packs that hold unchanged files, and return those files' rows."""
        rows = (row for row in earlier._load().get("entries", ()) if row[_PATH][:1] != "/")
        same = {row[0]: row for row in rows if selection.stamps.get(row[0]) == row[_VERSION]}
        try:
            for pack in {row[_PATH] for row in same.values()}:
                (self.folder / pack).hardlink_to(earlier.folder / pack)
        except OSError as error:  # the pod has just gone, or this disk has no links
            trace.note_error(error)
            return {}
        return same


def _packed(selection: Selection, pack: BinaryIO, without: Collection[str]) -> Iterator[Entry]:
    def entry(name: str, start: int, modified: int, mode: int, version: str) -> Entry:
        place = os.path.basename(pack.name)
        return Entry(name, pack.tell() - start, modified, mode, None, version, "", place, start)

    for name, path in selection.files.items():
        if name in without:
            continue
        if name not in selection.stamps:
            yield Entry(name, mode=stat.S_IFDIR | 0o755, version=FOLDER_VERSION)
        elif name in selection.inherited or name in selection.on_the_volume:
            status = selection.statuses[name]
            described = Entry(name, status.st_size, status.st_mtime_ns, status.st_mode)
            stamp = selection.stamps[name]
            yield described._replace(version=stamp, path=path, expected=stamp_of(status))
        else:
            start = pack.tell()
            with _opened(path) as file:
                shutil.copyfileobj(file, pack)
                status = os.fstat(file.fileno())
            yield entry(name, start, status.st_mtime_ns, status.st_mode, selection.stamps[name])
    for name, target in selection.links.items():
        if name not in without:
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
