"""Learns that a pod has put its results into the bucket: from its agent, or from the bucket."""

from __future__ import annotations

import json
import posixpath

from podguard_entrypoint.files.access import BucketError
from podguard_entrypoint.protocol import calls, wire
from podguard_entrypoint.protocol.buckets import (
    WAIT_AFTER_DELIVERY,
    Transfer,
    frames_url,
    receipt_url,
)
from podguard_entrypoint.protocol.messages import Collected, Status

from ..job.buckets import keys
from ..model.attempt import ResultState
from ..model.lease import LeaseState
from ..model.outcome import Conclusion, Outcome
from ..pods.channel import UnreachableError
from ..system import trace
from ..system.clock import Timeouts
from ..system.safeguards import safeguard
from ..system.units import size
from . import blame, buckets, events, record, results
from .context import AttemptContext, HoldError

_WITHOUT_AN_ERROR = 5
"""A store may be silent so many times longer than it may fail."""


def has_failed(transfer: Transfer, timeouts: Timeouts) -> bool:
    return transfer.stalled_for >= timeouts.bucket * (1 if transfer.problem else _WITHOUT_AN_ERROR)


@safeguard("a delivery is awaited")
def wait_for(context: AttemptContext) -> Collected | None:
    """Return what the pod has delivered, or None if the results must come home instead."""
    channel = context.channel()
    orders, status = buckets.BucketOrders(context, channel), channel.status()
    if not (status.holds_results or status.delivered):  # they have come home already
        return None
    orders.keep_up(status.transfer or Transfer())
    channel.call(calls.Deliver())
    status = channel.status(status)
    context.lease.note_traffic(status)
    if not (status.transfer or status.delivered):  # neither end has the keys any more
        context.report(events.BucketChanged(is_failing=True), save=False)
        return None
    patient_until = context.clock.awake() + context.timeouts.bucket
    while not status.delivered:
        transfer = status.transfer or Transfer()
        # What failed while the job ran says nothing of this delivery, whose keys may be newer.
        has_had_its_turn = transfer.what == "results" or context.clock.awake() >= patient_until
        if has_had_its_turn and has_failed(transfer, context.timeouts):
            problem = transfer.problem or "it does not answer"
            text = f"The results cannot be put into {context.run.bucket_folder}: {problem}."
            context.say_once("bucket-failed", f"{text} They come home instead.")
            context.warn_at_the_end(f"{text} They are in {context.run.results_folder}.")
            context.report(events.BucketChanged(is_failing=True), save=False)
            return None
        if context.may_discard:
            raise UnreachableError("the delivery was broken off")
        progress = f"{size(transfer.done)} of {size(transfer.total)}"
        context.doing("Sending results to the bucket", progress)
        orders.keep_up(transfer)
        status = channel.status(status, wait=0.5)
        context.lease.note_traffic(status)
    return status.delivered


def note_pod_gone(context: AttemptContext, *, may_have_left: bool = True) -> None:
    """Move on from a pod that is gone, and that may have deleted itself after its work.

    If only the bucket can tell, and does not, the run is held: the job must not run again.
    """
    if _may_have_delivered(context):
        context.lease.stop_billing(context.clock.now())
        context.doing("Looking for the results in the bucket")
        for _ in context.pod.tries(context.timeouts.bucket if may_have_left else 0):
            if (problem := adopt_receipt(context, is_gone=True)) is None or context.may_discard:
                break
            buckets.renew_keys(context, after_a_failure=True)
        else:
            if may_have_left:
                message = f"The pod is gone, and the bucket cannot say how far it got: {problem}."
                raise HoldError(Conclusion.of(Outcome.UNREACHABLE, message))
    if context.lease.state is not LeaseState.DELETING:
        context.report(events.PodGone())


@safeguard("the receipt tells of a finish")
def adopt_receipt(context: AttemptContext, *, is_gone: bool = False) -> str | None:
    """End the attempt if the bucket has its receipt. Return why that cannot be told, if so."""
    run, lease, number = context.run, context.lease, context.attempt.number
    if not (_may_have_delivered(context) and run.plan.buckets and run.bucket_folder):
        return None
    try:
        store = keys.connect(run.plan.buckets.keys, context.timeouts)
        # Unlike a HEAD, a listing tells a missing object from a missing bucket or right.
        url = receipt_url(run.bucket_folder, number)
        there = {each.url: each for each in store.objects(f"{posixpath.dirname(url)}/")}
        if not (receipt := there.get(url)):
            return None
        status = wire.decode(Status, json.loads(store.read(url))["status"])
        if not (status.delivered and status.ending) or (status.holds_results and not is_gone):
            return None
        if frames := there.get(frames_url(run.bucket_folder, number)):
            list(store.download([(frames, str(context.output_path))], lambda _: None))
    except (BucketError, OSError, ValueError) as error:
        trace.note_error(error)
        return str(error)
    lease.note_traffic(status)
    lease.stop_billing(context.clock.now())
    lease.note_stop(receipt.modified + min(run.request.linger, WAIT_AFTER_DELIVERY))
    record.note_software(run, status.software)
    results.record(context, status.delivered)
    blame.report_ending(context, status, is_from_a_receipt=True)
    results.announce(context, status.delivered, run.bucket_folder)
    return None


def _may_have_delivered(context: AttemptContext) -> bool:
    attempt = context.attempt
    is_pending = attempt.results is ResultState.PENDING
    return bool(context.run.bucket_folder and is_pending and attempt.job_started)
