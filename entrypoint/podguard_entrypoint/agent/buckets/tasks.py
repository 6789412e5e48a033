"""The child process that moves files to and from a bucket. It does one task, and exits."""

from __future__ import annotations

import json
import os
import threading
import time
from typing import Any, Mapping, Sequence

from ... import storage
from ...child import Send
from ...files.access import Access, BucketError, Object
from ...files.bucket import BucketTree
from ...files.inputs import BadNameError, files_of
from ...files.local import LocalTree, entry_at
from ...files.manifests import Listing
from ...files.names import OWN_FOLDER
from ...files.result_store import DamagedCopyError, ResultStore, Update
from ...files.s3 import S3Client
from ...files.tree import BadPathError, Entry, lacking, silent, sync
from ...protocol import wire
from ...protocol.buckets import InputSource
from ...protocol.messages import Failure

_REPORT_EVERY = 0.2


def run(task: str, path: str, access: str, timeout: float, send: Send) -> None:
    """Do a task with the arguments in a file, and send its result or what went wrong."""
    reporter = _Reporter(send)
    try:
        tasks = _Tasks(S3Client(Access(**json.loads(access)), timeout, reporter.wait), reporter)
        reporter.send({"result": getattr(tasks, task)(**storage.load(path))})
    except (BadNameError, BadPathError) as error:
        reporter.send({"error": str(error), "is_lasting": True})
    except (BucketError, DamagedCopyError) as error:
        reporter.send({"error": str(error)})
    except OSError as error:
        reporter.send({**Failure.of(error)._asdict(), "is_lasting": True})


class _Reporter:
    """Sends messages from any thread, and a count of the bytes now and then."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._lock = threading.RLock()
        self._before = self._done = self._total = 0
        self._sent_at = 0.0

    def send(self, message: Mapping[str, Any]) -> None:
        with self._lock:
            done, total = self._before + self._done, self._before + self._total
            self._send({**message, "done": done, "total": total})
            self._sent_at = time.monotonic()

    def progress(self, done: int, total: int) -> None:
        with self._lock:
            if not done:
                self._before += self._done  # a task may be several transfers
            self._done, self._total = done, total
            if not done or time.monotonic() - self._sent_at >= _REPORT_EVERY:
                self.send({})

    def step(self) -> None:
        self.send({"step": None})

    def wait(self) -> None:
        self.send({"wait": None})


class _Tasks:
    """Each public method is a task. A message with `step` tells of progress that lasts."""

    def __init__(self, store: S3Client, reporter: _Reporter) -> None:
        self._store = store
        self._reporter = reporter

    def fetch_inputs(
        self, inputs: Sequence[Any], tree: Sequence[str], has_run: bool, at_hand: str
    ) -> None:
        """Make the inputs in the job's folder equal to the bucket's, fetching only what differs.

        Where the job `has_run` on an earlier pod, what it has changed is its own work.
        The folder `at_hand` may have the files of a kept pod's last job.
        """
        files: dict[str, Entry] = {}
        for source in (InputSource(*fields) for fields in inputs):
            if not (found := files_of(self._store, source)):
                raise BucketError(f"there is no {source.url} any more")
            saved = self._as_saved(source.url.rstrip("/"), found) if source.is_of_a_run else {}
            for name in found.keys() - set(source.left_out):
                files[name] = _as_an_entry(name, found[name])._replace(**saved.get(name, {}))
        target = LocalTree(*tree)
        changed = set(target.names() - target.list().keys()) if has_run else set()
        spared = {name for name in changed if os.path.lexists(target.path_of(name))}
        entries = [entry for name, entry in sorted(files.items()) if name not in spared]
        for entry in lacking(entries, target.list()) if os.path.isdir(at_hand) else ():
            if os.path.isfile(path := os.path.join(at_hand, entry.name)):
                there = entry_at(path, entry.name)
                if (there.size, there.modified) == (entry.size, entry.modified):
                    _move_or_copy(entry._replace(path=path, expected=""), target)
        sync(entries, target, self._reporter.progress, source=self._tree(""), prune=True)

    def find_copy(self, runs: Sequence[str], at_home: list[int]) -> dict[str, str] | None:
        """Return the first of the runs' best copies, a whole one before all others.

        Return None if the launcher's is as good.
        """
        stores = [(run, ResultStore(self._tree(run))) for run in runs]
        found = [(run, store, best) for run, store in stores if (best := store.best())]
        for run, store, manifest in sorted(found, key=lambda each: not each[2].is_whole)[:1]:
            if manifest.rank > at_home:
                store.check(manifest)
                return {"run": run, "manifest": manifest.dump().decode()}
        return None

    def fetch(self, run: str, entries: Sequence[Any], tree: Sequence[str]) -> None:
        wanted = [Entry(*fields) for fields in entries]
        sync(wanted, LocalTree(*tree), self._reporter.progress, source=self._tree(run))

    def send(
        self,
        run: str,
        attempt: int,
        journal: str,
        listing: Mapping[str, Any],
        logs: Sequence[Any],
        is_last: bool,
    ) -> Update:
        """Make the run's folder equal to a listing, and add the job's output."""
        tree, progress = self._tree(run, journal), self._reporter.progress
        listed = wire.decode(Listing, listing)
        update = ResultStore(tree).update(listed, attempt, progress, is_last=is_last)
        sync([Entry(*fields) for fields in logs], tree, progress)
        return update

    def write(self, documents: Sequence[Sequence[str]]) -> None:
        for url, text in documents:
            self._store.write(url, text.encode(errors="surrogateescape"))

    def _as_saved(self, run: str, objects: Mapping[str, Object]) -> dict[str, dict[str, Any]]:
        """Return the time and mode of each of a run's results that nobody has replaced since."""
        own = self._store.objects(f"{run}/{OWN_FOLDER}/")
        ended = max((each.modified for each in own), default=0)
        last = ResultStore(self._tree(run)).manifests()[-1:]
        return {
            entry.name: {"modified": entry.modified, "mode": entry.mode}
            for manifest in last
            for entry in manifest.entries
            if entry.is_file and (found := objects.get(entry.name))
            if found.size == entry.size and found.modified <= ended
        }

    def _tree(self, url: str, journal: str | None = None) -> BucketTree:
        return BucketTree(self._store, url, journal, self._reporter.step)


def _move_or_copy(entry: Entry, target: LocalTree) -> None:
    if os.stat(entry.path).st_nlink > 1:  # a volume keeps it for the last run
        target.write([entry], silent)
    else:
        target.adopt(entry, entry.path)


def _as_an_entry(name: str, each: Object) -> Entry:
    version = f"{each.url} {each.size} {each.etag or each.modified}"
    modified = int(each.modified * 1e9)
    return Entry(name, each.size, modified, version=version, path=each.url, expected=each.etag)
