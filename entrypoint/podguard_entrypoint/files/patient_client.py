"""botocore's client for S3, as s3transfer calls it, made to bear with stores on file systems."""

from __future__ import annotations

import time
from typing import Any, Callable

from botocore.exceptions import ClientError, HTTPClientError

# RunPod advises two hours for putting 10 GB together.
_LONGEST_WAIT = 7200.0
_SECONDS_A_BYTE = _LONGEST_WAIT / 10e9
_LOOKS_IN_A_TIMEOUT = 6
_REFUSALS = (400, 401, 403, 405, 412, 501, 507)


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


def _is_a_refusal(error: Exception) -> bool:
    """Whether nothing can come of a call. An upload that is "unknown" may be half put together."""
    if not isinstance(error, ClientError):
        return False
    return status_of(error) in _REFUSALS or error.response["Error"].get("Code") == "NoSuchKey"
