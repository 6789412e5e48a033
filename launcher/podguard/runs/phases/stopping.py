"""Stops a pod that holds results out of reach, which ends the GPU's bill and keeps its disk."""

from __future__ import annotations

import contextlib

from ...agent_client.channel import AgentError, UnreachableError
from ...agent_client.pod_tree import listing_of
from ...leases import releasing
from ...leases.pod import UnconfirmedError
from ...records.attempt import Attempt, Reason
from ...records.conclusion import Conclusion, Outcome
from ...records.lease import LeaseState
from ..buckets import deliveries
from ..context import Context, HoldError
from ..permissions import Reach


def stop(context: Context, attempt: Attempt) -> None:
    pod = context.pod(attempt)
    if context.may_delete(attempt):
        return context.give_up(attempt, Reason.CANCELLED, "The pod's disk was given up.")
    context.doing("Stopping the pod")
    with contextlib.suppress(UnreachableError, AgentError):  # a stop may wipe all but the volume
        listing_of(context.channel(attempt), "moved-to-volume")
    try:
        exists = releasing.stop(pod)
    except UnconfirmedError as problem:
        if context.may_delete(attempt, Reach.UNSTOPPABLE):
            why = "were given up" if context.may_discard else "are on the network volume"
            message = f"The results {why}."
            return context.give_up(attempt, Reason.LOST, message, reach=Reach.UNSTOPPABLE)
        message = (
            f"Pod {pod.id} holds results and could not be stopped, so it is still billing: "
            f"{problem}."
        )
        raise HoldError(Conclusion.of(Outcome.POD_NOT_GONE, message)) from None
    if not exists:
        return deliveries.note_pod_gone(context, attempt)
    if context.cancellation or context.is_over_budget(attempt):
        pod.lease.starts_left = 0
    return pod.move(LeaseState.STOPPED)
