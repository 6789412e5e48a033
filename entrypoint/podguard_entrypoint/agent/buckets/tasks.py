"""The child process that moves files to and from a bucket. It does one task, and exits."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tarfile
import threading
import time
from typing import Any, Mapping, Sequence

from ... import storage
from ...child import Send
from .. import protocol, uploads
from ..listing import stamp_of, version_of
from . import journal, manifests, sources
from .answers import BucketError, Object
from .orders import Access, InputSource
from .s3 import S3Client

_REPORT_EVERY = 0.2


def run(task: str, path: str, access: str, timeout: float, send: Send) -> None:
    """Do a task with the arguments in a file, and send its result or what went wrong."""
    reporter = _Reporter(send)
    try:
        tasks = _Tasks(S3Client(Access(**json.loads(access)), timeout), reporter)
        reporter.send({"result": getattr(tasks, task)(**storage.load(path))})
    except (sources.BadNameError, uploads.BadArchiveError) as error:
        reporter.send({"error": str(error), "is_lasting": True})
    except BucketError as error:
        reporter.send({"error": str(error)})
    except OSError as error:
        reporter.send({**protocol.failure(error), "is_lasting": True})


class _Reporter:
    """Sends messages from any thread, and a count of the bytes now and then."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._lock = threading.RLock()
        self._done, self._sent_at = 0, 0.0

    def send(self, message: Mapping[str, Any]) -> None:
        with self._lock:
            self._send({**message, "done": self._done})
            self._sent_at = time.monotonic()

    def count(self, more: int) -> None:
        with self._lock:
            self._done += more
            if time.monotonic() - self._sent_at >= _REPORT_EVERY:
                self.send({})


class _Tasks:
    """Each public method is a task. A message with `step` tells of progress that lasts."""

    def __init__(self, store: S3Client, reporter: _Reporter) -> None:
        self._store = store
        self._reporter = reporter

    def fetch_inputs(
        self,
        inputs: Sequence[Sequence[Any]],
        root: str,
        journal_path: str,
        scratch: str,
        has_run: bool,
    ) -> None:
        """Make the inputs in the job's folder equal to the bucket's, fetching only what differs.

        Where the job `has_run` on an earlier pod, what it has changed is its own work.
        """
        files: dict[str, Object] = {}
        for source in (InputSource(*fields) for fields in inputs):
            if not (found := sources.files_of(self._store, source)):
                raise BucketError(f"there is no {source.url} any more")
            files.update(found)
        have = journal.keep_only(journal_path, root, files)
        wanted = {name: each for name, each in files.items() if have.get(name) != _identity(each)}
        if has_run:
            changed = journal.read(journal_path).keys() - have.keys()
            spared = {name for name in changed if os.path.lexists(os.path.join(root, name))}
            wanted = {name: each for name, each in wanted.items() if name not in spared}
        for (name, each), path in zip(wanted.items(), self._download([*wanted.values()], scratch)):
            place = uploads.inside(root, name)
            os.makedirs(os.path.dirname(place), exist_ok=True)
            os.replace(path, place)
            journal.note(journal_path, name, _identity(each), stamp_of(os.stat(place)))
            self._reporter.send({"step": None})

    def fetch_checkpoint(
        self, runs: Sequence[str], at_home: Sequence[int], archive: str, scratch: str
    ) -> str | None:
        """Pack the latest checkpoint as the launcher would, unless the launcher's is no older.

        Return the folder of the run that it came from.
        """
        for run in runs:
            if manifest := manifests.latest(self._store, run):
                if at_home and manifest["rank"] <= at_home:
                    return None
                manifests.check_whole(self._store, run, manifest)
                self._pack(run, manifest["files"], archive, scratch)
                return run
        return None

    def send_files(
        self,
        run: str,
        files: Sequence[Mapping[str, Any]],
        deletions: Sequence[str] = (),
        manifest: Mapping[str, Any] | None = None,
        documents: Sequence[Sequence[str]] = (),
    ) -> list[str]:
        """Send files, and return the paths of those that changed meanwhile.

        Only if there are none, the rest is done, in the order of the arguments. The steps are
        the places of the files, and then of the deletions.
        """
        self._reporter.send({"total": sum(file["size"] for file in files)})
        self._set_earlier_ones_aside(run, [file for file in files if file.get("aside")])
        changed, pairs = [], ((file["path"], file["url"]) for file in files)
        for index, error in enumerate(self._store.upload(pairs, self._reporter.count)):
            if not _is_as_listed(files[index]):
                changed.append(files[index]["path"])
                if not (error or os.path.lexists(files[index]["path"])):
                    self._reporter.send({"step": index})  # so that its object is deleted too
            elif error:
                raise error
            else:
                self._reporter.send({"step": index})
        if changed:
            return changed
        for index, url in enumerate(deletions, len(files)):
            self._delete_if_allowed(url)
            self._reporter.send({"step": index})
        if manifest:
            manifests.publish(self._store, run, manifest)
        for url, text in documents:
            self._store.write(url, text.encode())
        return []

    def _download(self, objects: Sequence[Object], scratch: str) -> Any:
        shutil.rmtree(scratch, ignore_errors=True)
        os.makedirs(scratch)
        self._reporter.send({"total": sum(each.size for each in objects)})
        pairs = ((each, os.path.join(scratch, str(n))) for n, each in enumerate(objects))
        return self._store.download(pairs, self._reporter.count)

    def _pack(self, run: str, files: Sequence[Any], archive: str, scratch: str) -> None:
        objects = [Object(f"{run}/{f['key']}", f["size"], "") for f in files if "key" in f]
        arriving = self._download(objects, scratch)
        with tarfile.open(f"{archive}.new", "w") as tar:
            for file in files:
                member = tarfile.TarInfo(file["name"])
                if "link" in file:
                    member.type, member.linkname = tarfile.SYMTYPE, file["link"]
                    tar.addfile(member)
                    continue
                member.size, member.mode, member.mtime = file["size"], file["mode"], file["time"]
                with open(next(arriving), "rb") as content:
                    tar.addfile(member, content)
                os.unlink(content.name)
        os.replace(f"{archive}.new", archive)

    def _set_earlier_ones_aside(self, run: str, files: Sequence[Mapping[str, Any]]) -> None:
        """Copy aside an earlier pod's small files, such as logs, that this one begins anew."""
        there = {each.url: each.size for each in self._store.objects(f"{run}/")} if files else {}
        for file in files:
            if (
                0 < there.get(file["url"], 0) <= protocol.EARLIER_UP_TO
                and file["aside"] not in there
            ):
                earlier = self._store.read(file["url"])
                with contextlib.suppress(FileNotFoundError), open(file["path"], "rb") as new:
                    if new.read(len(earlier)) != earlier:
                        self._store.write(file["aside"], earlier)

    def _delete_if_allowed(self, url: str) -> None:
        try:
            self._store.delete(url)
        except BucketError as error:
            if error.status not in (403, 404):
                raise


def _identity(each: Object) -> str:
    return f"{each.url} {each.size} {each.etag or each.modified}"


def _is_as_listed(file: Mapping[str, Any]) -> bool:
    try:
        return version_of(os.stat(file["path"])).startswith(file["expected"])
    except (FileNotFoundError, NotADirectoryError):
        return False
