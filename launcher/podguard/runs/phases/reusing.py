"""Keeps a pod for the next run, as --keep asks, and lets that run take it over."""

from __future__ import annotations

import contextlib
from typing import Any

from podguard_entrypoint import durations

from ...agent_client.channel import AgentError, UnreachableError
from ...plumbing.units import counted
from ...project.snapshot import Snapshot
from ...records.attempt import Attempt, Reason, Stage
from ...records.lease import LeaseState
from .. import blaming
from ..context import Context
from .unreachable import Contact

_MOST_NAMED = 5


def offer(context: Context, attempt: Attempt) -> None:
    """Keep the pod for as long as --keep and the budget allow, if its agent can. Else delete it."""
    pod, lease, clock = context.pod(attempt), attempt.lease, context.clock
    if lease.kept_until is None:
        affordable, wanted = context.affordable_seconds(attempt), context.run.spec.limits.keep
        lease.kept_since = clock.now()
        lease.kept_until = clock.now() + (wanted if affordable is None else min(wanted, affordable))
        context.save()
    for _ in pod.tries(context.timeouts.provider_poll):
        with contextlib.suppress(UnreachableError):
            if not _is_kept(context, attempt, lease.kept_until - clock.now()):
                break
            lease.meter.ends_by = lease.kept_until
            pod.move(LeaseState.KEPT)
            text = f"Pod {pod.id} is kept for {durations.show(lease.kept_until - clock.now())}."
            return context.say("kept", text)
    why = (
        "the --budget is spent"
        if context.is_over_budget(attempt)
        else "it is not fit for another run"
    )
    context.say("not-kept", f"The pod is not kept, since {why}.")
    lease.kept_since = lease.kept_until = None
    return pod.move(LeaseState.DELETING)


def take(context: Context, attempt: Attempt) -> None:
    contact = Contact(context, attempt)
    context.doing("Taking the kept pod")
    while attempt.phase is Stage.TAKING:
        try:
            _take(context, attempt)
        except UnreachableError as error:
            contact.note_no_answer(error)
        except AgentError as error:
            blaming.blame_agents_error(context, attempt, error)


def _is_kept(context: Context, attempt: Attempt, seconds: float) -> bool:
    with contextlib.suppress(AgentError):
        return seconds > 0 and context.channel(attempt).call("keep", seconds=seconds)[0]["is_kept"]
    return False


def _take(context: Context, attempt: Attempt) -> None:
    run, lease = context.run, attempt.lease
    setup = run.spec.task.fingerprints["setup"]
    more: dict[str, Any] = {}  # an older agent takes neither
    if run.batch:
        more = {"lifetime": context.affordable_seconds(attempt), "is_of_a_batch": True}
    answer, _ = context.channel(attempt).call("take", run=run.id, setup=setup, **more)
    if not answer["is_taken"]:
        return context.give_up(attempt, Reason.LOST, "The kept pod can no longer be had.")
    Snapshot(run.folder).prepare_changes(answer["altered"], run.spec.results.checkpoint_dir)
    attempt.swapped_torch = attempt.swapped_torch if answer["has_setup"] else None
    context.begin(attempt, Stage.WORKING)
    text = f"Took pod {lease.pod_id} ({lease.offer.gpu}), which run {lease.taken_from} had kept."
    if run.spec.task.install or run.spec.task.setup:
        text += " Its setup still holds." if answer["has_setup"] else " Setup has to run again."
    if answer["commands"]:
        text += f" {counted(answer['commands'], 'command')} of `podguard exec` will go on there."
    context.say("taken", text)
    if left := answer["downloads"]:
        shown = ", ".join(left[:_MOST_NAMED]) + " and more" * (len(left) > _MOST_NAMED)
        text = f"What the last job wrote to {shown} is taken for downloads, and stays."
        context.say("downloads-stay", text)
    return None
