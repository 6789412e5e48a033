"""What is left to do in the bucket when a run ends."""

from __future__ import annotations

import contextlib
import json

from podguard_entrypoint.agent.buckets import layout
from podguard_entrypoint.files.answers import BucketError
from podguard_entrypoint.files.result_store import DamagedCopyError

from ...buckets import stores
from .. import checkpoints
from ..context import Context
from ..report import report_of


def newest_checkpoint(context: Context) -> str | None:
    """Return the URL of the run with the last whole checkpoint, unless that is the one at home."""
    run, buckets = context.run, context.run.spec.buckets
    if not (buckets and run.spec.results.checkpoint_dir):
        return None
    if not buckets.keys.access:  # the run has ended before, and was only collected again
        return checkpoints.in_a_bucket(run)
    rank, own = checkpoints.rank_at_home(run), run.bucket_folder if run.started else None
    is_at_home = bool(rank and rank[0])
    try:
        best = stores.results_in(own, buckets.keys, context.timeouts).best() if own else None
        if best and best.is_whole and best.rank >= rank:
            return own
    except (BucketError, DamagedCopyError):
        return None if is_at_home else own or buckets.checkpoint_from  # `--resume` will look again
    return None if is_at_home else buckets.checkpoint_from


def finish(context: Context) -> None:
    """Put the final report in place of the pod's, and drop what a lost pod had half sent."""
    run, buckets = context.run, context.run.spec.buckets
    if not (buckets and buckets.keys.access and run.bucket_folder and run.started):
        return
    report = json.dumps(report_of(run, context.clock.now()), indent=2) + "\n"
    try:
        store = stores.connect(buckets.keys, context.timeouts)
        store.write(layout.report(run.bucket_folder), report.encode())
    except BucketError as error:
        text = f"The final report cannot be put into the bucket: {error}."
        context.say("report-failed", text, level="warning")
        return
    with contextlib.suppress(BucketError):  # which takes a right of its own
        store.abort_uploads(f"{run.bucket_folder}/")
