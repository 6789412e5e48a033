"""Keeps a run's folder in a bucket equal to the job's results and its last whole checkpoint."""

from __future__ import annotations

import posixpath
from typing import Any, Callable, Iterable, Mapping, Sequence

from ..checkpoints import rank_of, versions
from ..listing import Entry
from ..protocol import EARLIER
from . import layout
from .transfers import Transfers


class Sender:
    """Remembers what it has sent. Every method may raise TransferError or UnwantedError."""

    def __init__(
        self, transfers: Transfers, run: str, attempt: int, is_wanted: Callable[[], bool]
    ) -> None:
        self._transfers = transfers
        self._run = run
        self._attempt = attempt
        self._is_wanted = is_wanted
        self._results: dict[str, Entry] = {}
        self._saved: dict[tuple[str, str], str] = {}
        """The URL of each version of a checkpoint's file that the bucket has."""
        self._published: list[str] = []

    def send_checkpoint(
        self, snapshot: list[Entry], number: Callable[[], int], is_wanted: Callable[[], bool]
    ) -> None:
        """Send the files that the last checkpoint lacks, and then the manifest."""
        if versions(snapshot) == self._published:
            return
        files, serial = [entry for entry in snapshot if entry.link is None], number()
        folder = f"{layout.checkpoints(self._run)}/{self._attempt}-{serial}"
        current = {(entry.name, entry.version) for entry in files}
        self._saved = {key: url for key, url in self._saved.items() if key in current}
        new = [entry for entry in files if (entry.name, entry.version) not in self._saved]
        urls = {
            e.name: self._saved.get((e.name, e.version)) or layout.url_of(folder, e.name)
            for e in files
        }

        def note(index: int) -> None:
            self._saved[new[index].name, new[index].version] = urls[new[index].name]

        rows = [_row(entry, urls[entry.name]) for entry in new]
        manifest = self._manifest(snapshot, urls, serial)
        arguments = {"run": self._run, "files": rows, "manifest": manifest}
        if not self._transfers.run("send_files", arguments, is_wanted, note):
            self._published = versions(snapshot)
            self._transfers.show(has_checkpoint=True)

    def manifest_among(
        self, results: Iterable[Entry], checkpoint: list[Entry], number: int
    ) -> dict[str, Any] | None:
        """Return a manifest that leads to a checkpoint's files among the results, if all are."""
        names = {(entry.path, entry.version): entry.name for entry in results}
        files = [entry for entry in checkpoint if entry.link is None]
        if not files or any((entry.path, entry.version) not in names for entry in files):
            return None
        urls = {e.name: layout.url_of(self._run, names[e.path, e.version]) for e in files}
        return self._manifest(checkpoint, urls, number)

    def send_results(
        self,
        listed: Sequence[Entry],
        *,
        unlisted: Iterable[str] | None,
        **afterwards: Any,
    ) -> list[str]:
        """Send what the bucket lacks, and return the paths of the files that changed meanwhile.

        While the job runs, `unlisted` names the files that exist too. One that the job has deleted
        then goes only once at least half as many new bytes are sent, as it may have been moved.
        """
        files = without_links(listed)
        new = [e for e in files if getattr(self._results.get(e.name), "version", "") != e.version]
        room = None if unlisted is None else sum(entry.size for entry in new)
        deleted = self._deleted({*(entry.name for entry in files), *(unlisted or ())}, room)
        if not (new or deleted or afterwards):
            return []

        def note(index: int) -> None:
            if index < len(new):
                self._results[new[index].name] = new[index]
            else:
                del self._results[deleted[index - len(new)]]

        arguments = {
            "run": self._run,
            "files": [self._result_row(entry) for entry in new],
            "deletions": [layout.url_of(self._run, name) for name in deleted],
            **afterwards,
        }
        return list(self._transfers.run("send_files", arguments, self._is_wanted, note))

    def _result_row(self, entry: Entry) -> dict[str, Any]:
        row = _row(entry, layout.url_of(self._run, entry.name))
        if entry.name in self._results:  # whatever comes of this try, the old version may be gone
            self._results[entry.name] = entry._replace(version="")
        elif self._attempt > 1:
            row["aside"] = layout.url_of(f"{self._run}/{EARLIER}{self._attempt}", entry.name)
        return row

    def _deleted(self, existing: set[str], room: int | None) -> list[str]:
        names = []
        for name, entry in self._results.items():
            if name not in existing and (room is None or 0 < room >= entry.size / 2):
                names.append(name)
                room = room and room - entry.size
        return names

    def _manifest(
        self, entries: list[Entry], urls: Mapping[str, str], number: int
    ) -> dict[str, Any]:
        def describe(entry: Entry) -> dict[str, Any]:
            if entry.link is not None:
                return {"name": entry.name, "link": entry.link}
            key, mode = urls[entry.name][len(self._run) + 1 :], entry.mode & 0o777
            return {
                "name": entry.name,
                "key": key,
                "size": entry.size,
                "mode": mode,
                "time": entry.modified,
            }

        return {
            "format": layout.FORMAT,
            "number": [self._attempt, number],
            "rank": rank_of(self._attempt, entries),
            "files": [describe(entry) for entry in entries],
        }


def without_links(listed: Sequence[Entry]) -> list[Entry]:
    """Return the files of a listing, and a copy for each link to one, since a bucket has none."""
    files = {entry.name: entry for entry in listed if entry.link is None}
    links = {e.name: posixpath.normpath(f"{e.name}/../{e.link}") for e in listed if e.link}
    copies = (
        files[target]._replace(name=name) for name, target in links.items() if target in files
    )
    return [*files.values(), *copies]


def _row(entry: Entry, url: str) -> dict[str, Any]:
    return {"path": entry.path, "url": url, "size": entry.size, "expected": entry.expected_version}
