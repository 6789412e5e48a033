"""S3 and stores like it, through botocore and s3transfer. In a pod, only a child imports this."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import os
import time
from collections import deque
from typing import Any, Callable, Iterable, Iterator

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from s3transfer import exceptions
from s3transfer.manager import TransferConfig, TransferManager

from .access import Access, BucketError, Object
from .tree import Entry

_AT_ONCE = 16
_QUEUED = 200
_PART = 16 << 20
_LARGEST_PLAIN_COPY = 5 * 10**9
_BLOCK = 1 << 20
_HAS_CHANGED = getattr(exceptions, "S3DownloadFailedError", BotoCoreError)  # in later releases
_FAILURES = (BotoCoreError, exceptions.RetriesExceededError, _HAS_CHANGED)
# All that the user's settings say has been put into the Access.
_NO_SETTINGS = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
}

OnBytes = Callable[[int], None]
# RunPod advises two hours for putting 10 GB together.
_LONGEST_WAIT = 7200.0
_SECONDS_A_BYTE = _LONGEST_WAIT / 10e9
_LOOKS_IN_A_TIMEOUT = 6
_REFUSALS = (400, 401, 403, 405, 412, 501, 507)


class S3Client:
    """Every method may raise BucketError. A URL is `s3://BUCKET/KEY`, with nothing escaped."""

    def __init__(
        self, access: Access, timeout: float, on_wait: Callable[[], None] = lambda: None
    ) -> None:
        """`on_wait` is called while the store is given time to write a large object."""
        style = {"addressing_style": access.addressing_style} if access.addressing_style else {}
        config = Config(
            signature_version="s3v4" if access.key else botocore.UNSIGNED,
            connect_timeout=min(timeout, 10),
            read_timeout=timeout,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=_AT_ONCE,
            ignore_configured_endpoint_urls=True,
            # Many stores refuse the library's own checksums. All check the MD5 that is signed.
            request_checksum_calculation="when_required",
            # Some answer a range with the checksum of the whole object.
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False, **style},
        )
        with _translated():
            client = botocore.session.Session(_NO_SETTINGS).create_client(
                "s3",
                region_name=access.region or "us-east-1",
                endpoint_url=access.endpoint,
                verify=access.ca_bundle,
                aws_access_key_id=access.key,
                aws_secret_access_key=access.secret,
                aws_session_token=access.token,
                config=config,
            )
        self._client = PatientClient(client, timeout, on_wait)
        for operation in ("PutObject", "UploadPart"):
            self._client.meta.events.register_last(f"before-call.s3.{operation}", _add_md5)

    def objects(self, folder: str) -> Iterator[Object]:
        """Yield all under a prefix that ends in a slash."""
        bucket, prefix = _split(folder)
        with _translated():
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix):
                for row in page.get("Contents", ()):
                    yield _object(f"s3://{bucket}/{row['Key']}", row["Size"], row)

    def find(self, url: str) -> Object | None:
        try:
            answer = self._call("head_object", url)
        except BucketError as error:
            if error.status == 404:
                return None
            raise
        return _object(url, answer["ContentLength"], answer)

    def read(self, url: str, *, only_a_byte: bool = False) -> bytes:
        answer = self._call("get_object", url, **({"Range": "bytes=0-0"} if only_a_byte else {}))
        with _translated(), contextlib.closing(answer["Body"]) as body:
            return bytes(body.read(1) if only_a_byte else body.read())

    def write(self, url: str, data: bytes) -> None:
        self._call("put_object", url, Body=data)

    def delete(self, url: str) -> None:
        """Delete one object, since RunPod's store cannot delete several in a call."""
        self._call("delete_object", url)

    def abort_uploads(self, folder: str) -> None:
        """Drop the parts of unfinished uploads, which no listing shows and which are billed."""
        bucket, prefix = _split(folder)
        with _translated():
            answer = self._client.list_multipart_uploads(Bucket=bucket, Prefix=prefix)
        for row in answer.get("Uploads", ()):
            if row["Key"].startswith(prefix):
                url = f"s3://{bucket}/{row['Key']}"
                self._call("abort_multipart_upload", url, UploadId=row["UploadId"])

    def upload(
        self, files: Iterable[tuple[Entry, str]], on_bytes: OnBytes, in_parts_from: int = _PART
    ) -> Iterator[BucketError | OSError | None]:
        """Send each file to its URL, several at once. Yield, in order, what went wrong with it.

        Of a file that has grown, only the listed size is sent. Its time and mode go into the
        object's metadata, under the names that rclone and s3fs read.
        """

        def start(manager: Any, file: tuple[Entry, str]) -> Any:
            entry, url = file
            if entry.size >= in_parts_from:
                self._client.large[_split(url)] = entry.size
            metadata = {"mtime": f"{entry.modified / 1e9:.6f}", "mode": str(entry.mode)}
            watcher = _Watcher(on_bytes, Object(url, entry.size, ""))
            return manager.upload(entry.path, *_split(url), {"Metadata": metadata}, [watcher])

        for (entry, url), future in self._transfers(files, start, in_parts_from):
            try:
                with _translated():
                    future.result()
                if (
                    entry.size >= in_parts_from
                    and getattr(self.find(url), "size", None) != entry.size
                ):
                    raise BucketError(f"the store has not put {url} together whole")
            except (BucketError, OSError) as error:
                yield error
            else:
                yield None

    def copy(self, objects: Iterable[tuple[str, str, int]]) -> Iterator[BucketError | None]:
        """Have the store copy each URL to another, given its size. Yield what went wrong."""

        def start(manager: Any, each: tuple[str, str, int]) -> Any:
            if each[2] >= _PART:
                self._client.large[_split(each[1])] = each[2]
            source = dict(zip(("Bucket", "Key"), _split(each[0])))
            watcher = _Watcher(lambda _: None, Object(each[0], each[2], ""))
            return manager.copy(source, *_split(each[1]), subscribers=[watcher])

        for _, future in self._transfers(objects, start, in_parts_from=_LARGEST_PLAIN_COPY):
            try:
                with _translated():
                    future.result()
            except BucketError as error:
                yield error
            else:
                yield None

    def download(self, files: Iterable[tuple[Object, str]], on_bytes: OnBytes) -> Iterator[str]:
        """Fetch each object to its path, several at once. Yield the paths in order."""

        def start(manager: Any, file: tuple[Object, str]) -> Any:
            watcher = _Watcher(on_bytes, file[0])
            return manager.download(*_split(file[0].url), file[1], subscribers=[watcher])

        for (wanted, path), future in self._transfers(files, start):
            with _translated():
                future.result()
            if os.path.getsize(path) != wanted.size:
                raise BucketError(f"{wanted.url} has changed while it was fetched")
            yield path

    def _transfers(
        self, items: Iterable[Any], start: Callable[[Any, Any], Any], in_parts_from: int = _PART
    ) -> Iterator[tuple[Any, Any]]:
        config = TransferConfig(in_parts_from, _PART, _AT_ONCE, max_io_queue_size=100)
        pending: deque[tuple[Any, Any]] = deque()
        with TransferManager(self._client, config) as manager:
            for item in items:
                pending.append((item, start(manager, item)))
                if len(pending) >= _QUEUED:
                    yield pending.popleft()
            yield from pending

    def _call(self, operation: str, url: str, **parameters: Any) -> Any:
        bucket, key = _split(url)
        with _translated():
            return getattr(self._client, operation)(Bucket=bucket, Key=key, **parameters)


class _Watcher:
    """What s3transfer calls a subscriber. Knowing the object spares it a request."""

    def __init__(self, on_bytes: OnBytes, known: Object) -> None:
        self._on_bytes = on_bytes
        self._known = known

    def on_queued(self, future: Any, **_: Any) -> None:
        future.meta.provide_transfer_size(self._known.size)
        if self._known.etag and hasattr(future.meta, "provide_object_etag"):
            future.meta.provide_object_etag(self._known.etag)

    def on_progress(self, bytes_transferred: int, **_: Any) -> None:
        self._on_bytes(bytes_transferred)


class PatientClient:
    """Does without HEAD where that is refused, and waits for a store that writes slowly."""

    def __init__(self, client: Any, timeout: float, on_wait: Callable[[], None]) -> None:
        self.large: dict[tuple[str, str], int] = {}
        """The sizes of the large objects that are being written, by bucket and key."""
        self._client = client
        self._timeout = timeout
        self._on_wait = on_wait

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def head_object(self, **request: Any) -> Any:
        try:
            return self._client.head_object(**request)
        except ClientError as error:
            if status_of(error) != 403:
                raise
        pages = self._client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=request["Bucket"], Prefix=request["Key"], Delimiter="/"):
            for row in page.get("Contents", ()):
                if row["Key"] == request["Key"]:
                    return {**row, "ContentLength": row["Size"]}
        absent = {"Code": "NoSuchKey", "Message": "There is no such object"}
        raise ClientError({"Error": absent, "ResponseMetadata": {"HTTPStatusCode": 404}}, "Head")

    def complete_multipart_upload(self, **request: Any) -> Any:
        return self._write(self._client.complete_multipart_upload, request)

    def copy_object(self, **request: Any) -> Any:
        return self._write(self._client.copy_object, request)

    def _write(self, call: Callable[..., Any], request: dict[str, Any]) -> Any:
        """Make a call that may go on after its connection has ended, and look for its object.

        s3transfer aborts an upload as soon as this raises.
        """
        place = (request["Bucket"], request["Key"])
        if (size := self.large.pop(place, None)) is None:
            return call(**request)
        earlier, pause = self._look(*place), 2 * self._timeout
        deadline = time.monotonic() + pause + min(size * _SECONDS_A_BYTE, _LONGEST_WAIT)
        again_at = 0.0
        while True:
            if time.monotonic() >= again_at:
                try:
                    return call(**request)
                except (ClientError, HTTPClientError) as error:
                    if _is_a_refusal(error):
                        raise
                    failure, again_at, pause = error, time.monotonic() + pause, 2 * pause
            found = self._look(*place)
            if found and found != earlier and found["ContentLength"] == size:
                return found
            if time.monotonic() >= deadline:
                raise failure
            self._on_wait()
            time.sleep(self._timeout / _LOOKS_IN_A_TIMEOUT)

    def _look(self, bucket: str, key: str) -> dict[str, Any] | None:
        """Return what tells an object from an earlier one of its name."""
        try:
            found = self.head_object(Bucket=bucket, Key=key)
        except ClientError as error:
            if status_of(error) != 404:
                raise
            return None
        return {name: found.get(name) for name in ("ContentLength", "ETag", "LastModified")}


def status_of(error: ClientError) -> int | None:
    status: int | None = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _add_md5(params: dict[str, Any], **_: Any) -> None:
    body, digest = params["body"], hashlib.md5()
    start = body.tell()
    for block in iter(lambda: body.read(_BLOCK), b""):
        digest.update(block)
    body.seek(start)
    params["headers"]["Content-MD5"] = base64.b64encode(digest.digest()).decode()


def _object(url: str, size: int, row: dict[str, Any]) -> Object:
    is_archived = row.get("StorageClass") in ("GLACIER", "DEEP_ARCHIVE")
    return Object(url, size, row.get("ETag", ""), row["LastModified"].timestamp(), is_archived)


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url[len("s3://") :].partition("/")
    return bucket, key


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code, text = (error.response.get("Error", {}).get(key) for key in ("Code", "Message"))
        message = f"{' '.join(str(text).split()).rstrip('.')} ({code})"
        raise BucketError(message, status_of(error)) from None
    except _FAILURES as error:
        cause = getattr(error, "last_exception", error)
        raise BucketError(" ".join(str(cause).split()).rstrip(".")) from None


def _is_a_refusal(error: Exception) -> bool:
    """Whether nothing can come of a call. An upload that is "unknown" may be half put together."""
    if not isinstance(error, ClientError):
        return False
    return status_of(error) in _REFUSALS or error.response["Error"].get("Code") == "NoSuchKey"
