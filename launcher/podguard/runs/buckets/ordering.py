"""Gives a pod its order for the buckets, and gives it again after a restart or with fresh keys."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from podguard_entrypoint.agent import protocol
from podguard_entrypoint.agent.buckets.orders import BucketOrder, Transfer
from podguard_entrypoint.agent.buckets.transfers import digest_of
from podguard_entrypoint.agent.protocol import Ending, Status
from podguard_entrypoint.files.local import entry_at
from podguard_entrypoint.files.tree import sync

from ...agent_client.channel import Channel
from ...agent_client.pod_tree import PodTree
from ...records.attempt import Attempt, Reason
from ...records.conclusion import Conclusion, Outcome
from ...records.spec import Buckets, Spec
from .. import checkpoints
from ..context import Context
from ..next_step import limit_message
from ..report import report_of
from . import keys

_RENEW_EVERY = 4
"""In polls of the provider."""


class Orders:
    """Sends a pod its bucket order, and keeps that up to date.

    Does nothing for a run without buckets, or whose keys have been erased.
    """

    def __init__(self, context: Context, attempt: Attempt, channel: Channel) -> None:
        self._context = context
        self._attempt = attempt
        self._channel = channel
        self._next_renewal = 0.0

    def give(self) -> None:
        """Send the library unless the pod has it, and the order as it is now."""
        run = self._context.run
        if buckets := self._current():
            library = entry_at(str(run.library_path), buckets.library)._replace(version="whole")
            sync([library], PodTree(self._channel, protocol.LIBRARY))
            self._channel.call("use_buckets", **self._order(buckets)._asdict())

    def keep_up(self, status: Status) -> None:
        if buckets := self._current(has_failed=bool(transfer_in(status).problem)):
            wanted = digest_of({"access": buckets.keys.access, "library": buckets.library})
            if transfer_in(status).order != wanted:
                self.give()

    def _current(self, *, has_failed: bool = False) -> Buckets | None:
        context, clock = self._context, self._context.clock
        if not ((buckets := context.run.spec.buckets) and buckets.keys.access):
            return None
        if clock.awake() >= self._next_renewal:
            self._next_renewal = clock.awake() + _RENEW_EVERY * context.timeouts.provider_poll
            keys.renew(context, buckets, after_a_failure=has_failed)
        return context.run.spec.buckets

    def _order(self, buckets: Buckets) -> BucketOrder:
        context, run, at_home = (
            self._context,
            self._context.run,
            checkpoints.rank_at_home(self._context.run),
        )
        ran = [each for each in run.attempts if each.job_started and each is not self._attempt]
        # Only the copies of one run can be ranked, and any of this run's beats an earlier's.
        places = (
            run.bucket_folder if ran else None,
            None if at_home[:1] == [True] else buckets.checkpoint_from,
        )
        authorities = buckets.keys.access["authorities"]
        return BucketOrder(
            access=buckets.keys.access,
            library=buckets.library,
            oldest_python=buckets.oldest_python,
            patience=context.timeouts.bucket,
            authorities=authorities and Path(authorities).read_text(errors="replace"),
            inputs=[(each.path, each.url, each.is_folder) for each in buckets.inputs],
            setup_needs_inputs=buckets.setup_needs_inputs,
            output=run.bucket_folder,
            copies=[url for url in places if url],
            home_copy=at_home,
            home_is_newest=bool(
                ran and ran[-1].bucket_was_failing and at_home[1:2] == [ran[-1].number]
            ),
            report=report_of(run, context.clock.now()) | {"results": run.bucket_folder},
            conclusions=_conclusions(run.spec),
            price=self._attempt.lease.meter.price,
            upload_price=self._attempt.lease.offer.upload_price,
        )


def transfer_in(status: Status) -> Transfer:
    return protocol.updated(Transfer(), status.transfer or {})


def _conclusions(spec: Spec) -> dict[str, dict[str, Any]]:
    """Return how the report is to put each ending that the pod can come to by itself."""
    reached = [
        (Ending.TIMEOUT, Reason.TIMEOUT, Outcome.TIMEOUT),
        (Ending.IDLE, Reason.IDLE, Outcome.IDLE),
        *([(Ending.BUDGET, Reason.BUDGET, Outcome.OVER_BUDGET)] if spec.limits.budget else []),
    ]
    conclusions = {Ending.INTERRUPTED: Conclusion.of(Outcome.LOST, "The pod was stopped.")} | {
        ending: Conclusion.of(outcome, limit_message(reason, spec))
        for ending, reason, outcome in reached
    }
    return {ending: asdict(each) for ending, each in conclusions.items()}
