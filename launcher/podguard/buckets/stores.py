"""The launcher's own way into a store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from podguard_entrypoint.agent.buckets.orders import timeout_for
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.answers import Access, BucketError
from podguard_entrypoint.files.bucket import BucketTree
from podguard_entrypoint.files.result_store import ResultStore

from ..plumbing.clock import Timeouts
from ..records.spec import BucketKeys
from . import access

if TYPE_CHECKING:
    from podguard_entrypoint.files.s3 import S3Client

_USUAL = Timeouts()


def connect(keys: BucketKeys, timeouts: Timeouts = _USUAL) -> S3Client:
    """Return a client for the store, or raise BucketError."""
    from . import installing  # all this is slow to import, and seldom needed

    try:
        installing.make_importable()
    except UsageError as error:
        raise BucketError(str(error)) from None
    from podguard_entrypoint.files.s3 import S3Client

    try:
        return S3Client(Access(**access.renewed(keys).access), timeout_for(timeouts.bucket))
    except ValueError as error:  # botocore's word for an endpoint that is no address
        raise BucketError(str(error)) from None


def results_in(url: str, keys: BucketKeys, timeouts: Timeouts = _USUAL) -> ResultStore[BucketTree]:
    return ResultStore(BucketTree(connect(keys, timeouts), url))
