"""Proves, before anything is rented, that the inputs can be read and the results written."""

from __future__ import annotations

import contextlib
import hashlib
import posixpath
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.access import Access, BucketError, Object
from podguard_entrypoint.files.inputs import file_in_the_way, files_of
from podguard_entrypoint.files.local import entry_at
from podguard_entrypoint.files.result_store import DamagedCopyError
from podguard_entrypoint.protocol.buckets import InputSource

from ...model.plan import BucketKeys, Buckets, Input
from . import library
from .keys import connect, find, origin_of, results_in

if TYPE_CHECKING:
    from podguard_entrypoint.files.s3 import S3Client


@dataclass
class Proven:
    buckets: Buckets
    files: set[str] = field(default_factory=set)
    """The inputs, by their names in the job's folder."""
    inherited: set[str] = field(default_factory=set)
    """Those of them that --from gives."""
    warnings: list[str] = field(default_factory=list)

    def leave_out(self, names: set[str]) -> None:
        """Do without some of an earlier run's results."""
        self.files -= names
        inputs = (
            replace(each, left_out=tuple(sorted(names))) if each.is_of_a_run else each
            for each in self.buckets.inputs
        )
        self.buckets = replace(self.buckets, inputs=tuple(inputs))


def prove(
    inputs: Sequence[tuple[str, str]],
    output: str | None,
    checkpoint_from: str | None,
    results_from: str | None = None,
) -> Proven:
    """Try the inputs, the output, the checkpoint and a run's results; return what was found.

    Raises UsageError. A run that has no checkpoint after all is left out of the result.
    """
    keys = find()
    if output and not (keys.access and keys.access.key):
        names = "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        raise UsageError(f"--output {output} needs keys; set {names}")
    _refuse_a_bucket_in_the_endpoint(keys, [*(url for _, url in inputs), *filter(None, [output])])
    with _failing_as("the AWS settings cannot be used", keys):
        store = connect(keys)
    proven = Proven(Buckets(keys, library.name(), library.oldest_python(), output=output))
    found = [_read(store, keys, path, url, proven.files) for path, url in inputs]
    if results_from:
        with _failing_as(f"--from: {results_from} cannot be read", keys):
            source = InputSource(".", f"{results_from}/", is_folder=True, is_of_a_run=True)
            if not (results := files_of(store, source)):
                raise UsageError(f"--from: there are no results in {results_from}")
            found.append(_tried(store, source, results, proven.files))
        proven.inherited = set(results)
    if clash := file_in_the_way(proven.files):
        raise UsageError(f"one --input makes {clash} a file, and another a folder")
    if output:
        with _failing_as(f"--output {output} cannot be written and read back", keys):
            proven.warnings += _write(store, output)
    proven.buckets = replace(proven.buckets, inputs=tuple(found))
    with _failing_as(f"the checkpoint in {checkpoint_from} cannot be read", keys):
        earlier = results_in(checkpoint_from, keys) if checkpoint_from else None
        if earlier and (manifest := earlier.best()) and manifest.is_whole:
            earlier.check(manifest)
            size = sum(entry.size for entry in manifest.entries)
            proven.buckets = replace(
                proven.buckets, checkpoint_from=checkpoint_from, checkpoint_size=size
            )
    return proven


def _refuse_a_bucket_in_the_endpoint(keys: BucketKeys, urls: Sequence[str]) -> None:
    """Refuse the address that R2's console shows, with which all would land one folder deeper."""
    last = posixpath.basename(
        urlsplit((keys.access and keys.access.endpoint) or "").path.rstrip("/")
    )
    if last in (url.split("/")[2] for url in urls):
        raise UsageError(f"the AWS endpoint ends in the bucket's name; leave /{last} out of it")


def _read(store: S3Client, keys: BucketKeys, path: str, url: str, taken: set[str]) -> Input:
    with _failing_as(f"--input {url} cannot be read", keys):
        source, files = _find(store, path, url)
        if not files:
            hint = "; a * in it is no pattern" if "*" in url else ""
            raise UsageError(f"--input {url}: there is no such object or folder{hint}")
        return _tried(store, source, files, taken)


def _tried(
    store: S3Client, source: InputSource, files: dict[str, Object], taken: set[str]
) -> Input:
    for sample in _samples(list(files.values())):
        store.read(sample.url, only_a_byte=True)
    if twice := taken & files.keys():
        givers = "--from and an --input" if source.is_of_a_run else "two --input options"
        raise UsageError(f"{givers} both give {min(twice)}")
    taken.update(files)
    versions = ascii(sorted((name, each.size, each.etag) for name, each in files.items()))
    digest = hashlib.sha256(versions.encode()).hexdigest()
    size = sum(stored.size for stored in files.values())
    return Input(*source[:3], len(files), size, digest, source.is_of_a_run)


def _find(store: S3Client, path: str, url: str) -> tuple[InputSource, dict[str, Object]]:
    """Take the URL for a folder if it is one, and else for an object, which needs fewer rights."""
    folder, refusal = InputSource(path.rstrip("/"), f"{url.removesuffix('/')}/", True), None
    try:
        if (files := files_of(store, folder)) or url.endswith("/"):
            return folder, files
    except BucketError as error:
        if error.status != 403 or url.endswith("/"):
            raise
        refusal = error
    name = posixpath.basename(url) if path.endswith("/") else ""
    if name in (".", ".."):
        raise BucketError("its name leads outside its folder")
    single = InputSource(posixpath.normpath(path + name), url, False)
    try:
        return single, files_of(store, single)
    except BucketError as error:
        raise refusal or error from None


def _samples(objects: list[Object]) -> list[Object]:
    """Return the first, the last, and one that may have to be restored from an archive."""
    filled = [stored for stored in objects if stored.size]
    archived = [stored for stored in filled if stored.is_archived]
    return [*dict.fromkeys((*archived[:1], *filled[:1], *filled[-1:]))]


def _write(store: S3Client, output: str) -> Iterator[str]:
    """Make each kind of call that a delivery makes, and yield warnings."""
    trial, content = f"{output}/.podguard-trial-{secrets.token_hex(8)}", secrets.token_bytes(16)
    copy = f"{trial}-copy"
    list(store.objects(f"{trial}/"))  # first, since some stores create a misspelt bucket on a write
    store.write(copy, b"")
    try:
        if _there_and_back(store, trial, content) != content:
            raise BucketError("what came back is not what was written")
        (refusal,) = store.copy([(trial, copy, len(content))])
    finally:
        try:
            store.delete(copy)
            store.delete(trial)
            problem = None
        except BucketError as error:
            problem = error
    if refusal:
        yield f"Nothing can be copied in {output}, so files are sent there twice: {refusal}."
    if problem:
        yield f"Nothing can be deleted in {output}, so every checkpoint stays there: {problem}."


def _there_and_back(store: S3Client, url: str, content: bytes) -> bytes:
    """Send a file in parts, as a large one goes, and fetch it again."""
    with tempfile.TemporaryDirectory() as scratch:
        sent, fetched = Path(scratch, "sent"), Path(scratch, "fetched")
        sent.write_bytes(content)
        (error,) = store.upload([(entry_at(str(sent), ""), url)], lambda _: None, in_parts_from=1)
        if error:
            raise BucketError(str(error), getattr(error, "status", None))
        list(store.download([(Object(url, len(content), ""), str(fetched))], lambda _: None))
        return fetched.read_bytes()


@contextlib.contextmanager
def _failing_as(what: str, keys: BucketKeys) -> Iterator[None]:
    try:
        yield
    except DamagedCopyError as error:
        raise UsageError(f"{what}: {error}") from None
    except BucketError as error:
        access = keys.access or Access()
        origin = f"the keys of {origin_of(keys)}" if access.key else "no AWS keys"
        endpoint = access.endpoint
        used = f"; podguard used {origin}" + (f" at {endpoint}" if endpoint else "")
        raise UsageError(f"{what}: {error}{used if error.status else ''}") from None
