"""Keeps a live run supplied with keys that work."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.answers import BucketError
from podguard_entrypoint.files.result_store import DamagedCopyError

from ...buckets import access, stores
from ...records.spec import BucketKeys, Buckets
from ..context import Context


def renew(context: Context, buckets: Buckets, *, after_a_failure: bool) -> None:
    """Store fresh keys if the run's expire soon, or if they fail and this process has better ones.

    So `attach` in a shell with new keys helps a run whose own have been withdrawn.
    """
    keys = access.renewed(buckets.keys)
    with contextlib.suppress(UsageError):
        if after_a_failure and keys == buckets.keys:
            found = access.find(keys.profile)
            is_for_the_store = found.access["endpoint"] == keys.access["endpoint"]
            is_new = is_for_the_store and found.access["key"] and found != keys
            keys = found if is_new and _can_read(context, buckets, found) else keys
    if keys != buckets.keys:
        context.run.spec = replace(context.run.spec, buckets=replace(buckets, keys=keys))
        context.save()


def can_fetch(context: Context, buckets: Buckets) -> bool:
    """Whether all that the run's pods fetch can be reached from here, and is whole."""
    if not _can_read(context, buckets, buckets.keys):
        return False
    try:
        for url in _runs_with_checkpoints(context, buckets):
            store = stores.results_in(url, buckets.keys, context.timeouts)
            if manifest := store.best():
                store.check(manifest)
    except (BucketError, DamagedCopyError):
        return False
    return True


def _can_read(context: Context, buckets: Buckets, keys: BucketKeys) -> bool:
    """Whether these keys reach all that the run's pods fetch. A damaged checkpoint is no matter."""
    try:
        store = stores.connect(keys, context.timeouts)
        for url in _runs_with_checkpoints(context, buckets):
            next(store.objects(f"{url}/"), None)
        return all(
            next(store.objects(each.url), None) if each.is_folder else store.find(each.url)
            for each in buckets.inputs
        )
    except BucketError:
        return False


def _runs_with_checkpoints(context: Context, buckets: Buckets) -> list[str]:
    return [url for url in (context.run.bucket_folder, buckets.checkpoint_from) if url]
