"""Learns that a pod has delivered its results: from its agent or, without one, from the bucket."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping
from typing import Any

from podguard_entrypoint.agent import protocol
from podguard_entrypoint.agent.buckets import layout
from podguard_entrypoint.agent.buckets.orders import WAIT_AFTER_DELIVERY, Transfer
from podguard_entrypoint.agent.protocol import Collected, Status
from podguard_entrypoint.files.answers import BucketError

from ...agent_client.channel import UnreachableError
from ...buckets import stores
from ...plumbing.clock import Timeouts
from ...plumbing.units import size
from ...records.attempt import Attempt, ResultState
from ...records.conclusion import Conclusion, Outcome
from ...records.lease import LeaseState
from .. import blaming, result_notes
from ..context import Context, HoldError
from . import keys
from .ordering import Orders, transfer_in

_WITHOUT_AN_ERROR = 5
"""A store may be silent so many times longer than it may fail."""


def has_failed(transfer: Transfer, timeouts: Timeouts) -> bool:
    return transfer.stalled_for >= timeouts.bucket * (1 if transfer.problem else _WITHOUT_AN_ERROR)


def wait_for(context: Context, attempt: Attempt) -> Mapping[str, Any] | None:
    """Return what the pod has delivered, or None if the results must come home instead."""
    channel = context.channel(attempt)
    orders, status = Orders(context, attempt, channel), channel.status()
    if not (status.holds_results or status.delivered):  # they have come home already
        return None
    orders.keep_up(status)
    channel.call("deliver")
    status = channel.status(status)
    attempt.lease.meter.note_traffic(status)
    if not (status.transfer or status.delivered):  # neither end has the keys any more
        attempt.bucket_was_failing = True
        return None
    patient_until = context.clock.awake() + context.timeouts.bucket
    while not status.delivered:
        transfer = transfer_in(status)
        # What failed while the job ran says nothing of this delivery, whose keys may be newer.
        has_had_its_turn = transfer.what == "results" or context.clock.awake() >= patient_until
        if has_had_its_turn and has_failed(transfer, context.timeouts):
            problem = transfer.problem or "it does not answer"
            text = f"The results cannot be put into {context.run.bucket_folder}: {problem}."
            context.say_once("bucket-failed", f"{text} They come home instead.")
            context.warn_at_the_end(f"{text} They are in {context.run.results_folder}.")
            attempt.bucket_was_failing = True
            return None
        if context.may_discard:
            raise UnreachableError("the delivery was broken off")
        context.doing(
            f"Sending results to the bucket: {size(transfer.done)} of {size(transfer.total)}"
        )
        orders.keep_up(status)
        status = channel.status(status, wait=0.5)
        attempt.lease.meter.note_traffic(status)
    return status.delivered


def record(context: Context, attempt: Attempt, delivered: Mapping[str, Any]) -> None:
    """Note that the results are in the bucket, with the next save."""
    attempt.results = attempt.collected_to = ResultState.BUCKET
    result_notes.record(context, attempt, Collected(**delivered))


def announce(context: Context, delivered: Mapping[str, Any]) -> None:
    result_notes.announce(context, Collected(**delivered), str(context.run.bucket_folder))


def note_pod_gone(context: Context, attempt: Attempt, *, may_have_left: bool = True) -> None:
    """Move on from a pod that is gone, and that may have deleted itself after its work.

    If only the bucket can tell, and does not, the run is held: the job must not run again.
    """
    if _may_have_delivered(context, attempt):
        attempt.lease.meter.stop(context.clock.now())
        context.doing("Looking for the results in the bucket")
        for _ in context.pod(attempt).tries(context.timeouts.bucket if may_have_left else 0):
            if (problem := adopt(context, attempt, is_gone=True)) is None or context.may_discard:
                break
            if buckets := context.run.spec.buckets:
                keys.renew(context, buckets, after_a_failure=True)
        else:
            if may_have_left:
                message = f"The pod is gone, and the bucket cannot say how far it got: {problem}."
                raise HoldError(Conclusion.of(Outcome.UNREACHABLE, message))
    if attempt.lease.state is not LeaseState.DELETING:
        context.note_pod_gone(attempt)


def adopt(context: Context, attempt: Attempt, *, is_gone: bool = False) -> str | None:
    """End the attempt if the bucket has its receipt. Return why that cannot be told, if so."""
    if not _may_have_delivered(context, attempt):
        return None
    run, lease = context.run, attempt.lease
    assert run.spec.buckets and run.bucket_folder
    try:
        store = stores.connect(run.spec.buckets.keys, context.timeouts)
        # Unlike a HEAD, a listing tells a missing object from a missing bucket or right.
        url = layout.receipt(run.bucket_folder, attempt.number)
        there = {each.url: each for each in store.objects(f"{posixpath.dirname(url)}/")}
        if not (receipt := there.get(url)):
            return None
        status = protocol.updated(Status(), json.loads(store.read(url))["status"])
        if not (status.delivered and status.ending) or (status.holds_results and not is_gone):
            return None
        if frames := there.get(layout.frames(run.bucket_folder, attempt.number)):
            list(store.download([(frames, str(run.output_path(attempt)))], lambda _: None))
    except (BucketError, OSError, ValueError) as error:
        return str(error)
    lease.meter.note_traffic(status)
    lease.meter.stop(context.clock.now())
    lease.correct_meter(receipt.modified + min(run.spec.limits.linger, WAIT_AFTER_DELIVERY))
    attempt.usage = dict(status.usage) if status.usage else attempt.usage
    record(context, attempt, status.delivered)
    lease.move(LeaseState.DELETING)
    blaming.record_ending(context, attempt, status)
    announce(context, status.delivered)
    return None


def _may_have_delivered(context: Context, attempt: Attempt) -> bool:
    return (
        bool(context.run.bucket_folder)
        and attempt.results is ResultState.PENDING
        and bool(attempt.job_started)
    )
