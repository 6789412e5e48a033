"""A run's bucket, seen from home: keys that work, the pod's order, and what is left at the end."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.access import Access, BucketError
from podguard_entrypoint.files.local import entry_at
from podguard_entrypoint.files.result_store import DamagedCopyError
from podguard_entrypoint.files.tree import sync
from podguard_entrypoint.protocol import calls, messages
from podguard_entrypoint.protocol.buckets import (
    BucketOrder,
    Transfer,
    order_digest,
    patch_url,
    report_url,
)
from podguard_entrypoint.protocol.messages import Ending

from ..job.buckets import keys
from ..model.attempt import Reason
from ..model.outcome import Conclusion, Outcome
from ..model.plan import BucketKeys, Buckets, Plan
from ..pods.channel import Channel
from ..pods.pod_tree import PodTree
from ..system import trace
from ..system.trace import passing_over
from . import checkpoints, record
from .context import AttemptContext, RunContext
from .decisions import limit_message


def renew_keys(context: RunContext, *, after_a_failure: bool) -> None:
    """Store fresh keys if the run's expire soon, or if they fail and this process has better ones.

    So `attach` in a shell with new keys helps a run whose own have been withdrawn.
    """
    if not ((buckets := context.plan.buckets) and (own := buckets.keys.access)):
        return
    newest = keys.renewed(buckets.keys)
    with passing_over(UsageError):
        if after_a_failure and newest == buckets.keys:
            found = keys.find(newest.profile)
            is_usable = found.access and found.access.key and found.access.endpoint == own.endpoint
            if is_usable and found != newest and _can_read(context, buckets, found):
                newest = found
    if newest != buckets.keys:
        context.run.plan = replace(context.plan, buckets=replace(buckets, keys=newest))
        trace.hide(*context.plan.secrets)
        context.save()


def can_fetch(context: RunContext) -> bool:
    """Whether all that the run's pods fetch can be reached from here, and is whole."""
    if not ((buckets := context.plan.buckets) and _can_read(context, buckets, buckets.keys)):
        return False
    with passing_over(BucketError, DamagedCopyError):
        for url in _runs_with_checkpoints(context, buckets):
            store = keys.results_in(url, buckets.keys, context.timeouts)
            if manifest := store.best():
                store.check(manifest)
        return True
    return False


def _can_read(context: RunContext, buckets: Buckets, tried: BucketKeys) -> bool:
    """Whether these keys reach all that the run's pods fetch. A damaged checkpoint is no matter."""
    try:
        store = keys.connect(tried, context.timeouts)
        for url in _runs_with_checkpoints(context, buckets):
            next(store.objects(f"{url}/"), None)
        return all(
            next(store.objects(each.url), None) if each.is_folder else store.find(each.url)
            for each in buckets.inputs
        )
    except BucketError:
        return False


def _runs_with_checkpoints(context: RunContext, buckets: Buckets) -> list[str]:
    return [url for url in (context.run.bucket_folder, buckets.checkpoint_from) if url]


_LARGEST_PATCH = 100_000
"""That goes into an order. A larger one reaches the bucket only from here."""
_RENEW_EVERY = 4
"""In polls of the provider."""


class BucketOrders:
    """Gives a pod its order for the buckets, and again after a restart or with fresh keys.

    Does nothing for a run without buckets, or whose keys have been erased.
    """

    def __init__(self, context: AttemptContext, channel: Channel) -> None:
        self._context = context
        self._channel = channel
        self._next_renewal = 0.0

    def give(self) -> None:
        """Send the library unless the pod has it, and the order as it is now."""
        run = self._context.run
        if (buckets := self._current()) and (access := buckets.keys.access):
            library = entry_at(str(run.library_path), buckets.library)._replace(version="whole")
            sync([library], PodTree(self._channel, messages.LIBRARY))
            self._channel.call(calls.UseBuckets(self._order(buckets, access)))

    def keep_up(self, transfer: Transfer) -> None:
        buckets = self._current(has_failed=bool(transfer.problem))
        access = buckets.keys.access if buckets else None
        if buckets and access and transfer.order != order_digest(access, buckets.library):
            self.give()

    def _current(self, *, has_failed: bool = False) -> Buckets | None:
        context, now = self._context, self._context.clock.awake()
        if now >= self._next_renewal:
            self._next_renewal = now + _RENEW_EVERY * context.timeouts.provider_poll
            renew_keys(context, after_a_failure=has_failed)
        return context.plan.buckets

    def _order(self, buckets: Buckets, access: Access) -> BucketOrder:
        context, run = self._context, self._context.run
        at_home = checkpoints.rank_at_home(run)
        ran = [each for each in run.attempts if each.job_started and each is not context.attempt]
        # Only the copies of one run can be ranked, and any of this run's beats an earlier's.
        places = (
            run.bucket_folder if ran else None,
            None if at_home[:1] == [True] else buckets.checkpoint_from,
        )
        return BucketOrder(
            access=access,
            library=buckets.library,
            oldest_python=buckets.oldest_python,
            patience=context.timeouts.bucket,
            ca_bundle=access.ca_bundle and Path(access.ca_bundle).read_text(errors="replace"),
            inputs=[each.source for each in buckets.inputs],
            setup_needs_inputs=buckets.setup_needs_inputs,
            output=run.bucket_folder,
            copies=[url for url in places if url],
            home_copy=at_home,
            home_is_newest=bool(
                ran and ran[-1].bucket_was_failing and at_home[1:2] == [ran[-1].number]
            ),
            report=record.report(run, context.clock.now()) | {"results": run.bucket_folder},
            patch=patch if len(patch := record.patch_of(run)) <= _LARGEST_PATCH else "",
            conclusions=_conclusions(run.plan),
            price=context.lease.price,
            upload_price=context.lease.offer.upload_price,
        )


def _conclusions(plan: Plan) -> dict[str, dict[str, Any]]:
    """Return how the report is to put each ending that the pod can come to by itself."""
    reached = [
        (Ending.TIMEOUT, Reason.TIMEOUT, Outcome.TIMEOUT),
        (Ending.IDLE, Reason.IDLE, Outcome.IDLE),
        *([(Ending.BUDGET, Reason.BUDGET, Outcome.OVER_BUDGET)] if plan.request.budget else []),
    ]
    conclusions = {Ending.INTERRUPTED: Conclusion.of(Outcome.LOST, "The pod was stopped.")} | {
        ending: Conclusion.of(outcome, limit_message(reason, plan))
        for ending, reason, outcome in reached
    }
    return {ending: asdict(each) for ending, each in conclusions.items()}


def newest_checkpoint(context: RunContext) -> str | None:
    """Return the URL of the run with the last whole checkpoint, unless that is the one at home."""
    run, buckets = context.run, context.plan.buckets
    if not (buckets and run.plan.results.checkpoint_dir):
        return None
    if not buckets.keys.access:  # the run has ended before, and was only collected again
        return checkpoints.in_a_bucket(run)
    rank, own = checkpoints.rank_at_home(run), run.bucket_folder if run.started else None
    is_at_home = bool(rank and rank[0])
    try:
        best = keys.results_in(own, buckets.keys, context.timeouts).best() if own else None
        if best and best.is_whole and best.rank >= rank:
            return own
    except (BucketError, DamagedCopyError):
        return None if is_at_home else own or buckets.checkpoint_from  # `--resume` will look again
    return None if is_at_home else buckets.checkpoint_from


def finish(context: RunContext) -> None:
    """Put the final report in place of the pod's, and drop what a lost pod had half sent."""
    run, buckets = context.run, context.plan.buckets
    if not (buckets and buckets.keys.access and run.bucket_folder and run.started):
        return
    report = json.dumps(record.report(run, context.clock.now()), indent=2) + "\n"
    try:
        store = keys.connect(buckets.keys, context.timeouts)
        store.write(report_url(run.bucket_folder), report.encode())
        if patch := record.patch_of(run):
            store.write(patch_url(run.bucket_folder), os.fsencode(patch))
    except BucketError as error:
        text = f"The final report cannot be put into the bucket: {error}."
        context.say("report-failed", text, "warning")
        return
    with passing_over(BucketError):  # which takes a right of its own
        store.abort_uploads(f"{run.bucket_folder}/")
