"""Keeps a pod for the next run, as --keep asks, and lets that run take it over."""

from __future__ import annotations

import contextlib

from podguard_entrypoint import durations

from ...agent_client.channel import AgentError, UnreachableError
from ...plumbing.units import counted
from ...records.attempt import Attempt, Reason, Stage
from ...records.lease import LeaseState
from .. import blaming, result_notes
from ..context import Context
from .unreachable import Contact

_LARGE = 100_000_000


def offer(context: Context, attempt: Attempt) -> None:
    """Keep the pod for as long as --keep and the budget allow, if its agent can. Else delete it."""
    pod, lease, clock = context.pod(attempt), attempt.lease, context.clock
    if lease.kept_until is None:
        affordable, wanted = context.affordable_seconds(attempt), context.run.spec.limits.keep
        lease.kept_since = clock.now()
        lease.kept_until = clock.now() + (wanted if affordable is None else min(wanted, affordable))
        context.save()
    why: str | None = "it does not answer"
    for _ in pod.tries(context.timeouts.provider_poll):
        with contextlib.suppress(UnreachableError):
            why = _obstacle_to_keeping(context, attempt, lease.kept_until - clock.now())
            break
    if why is None:
        lease.meter.ends_by = lease.kept_until
        pod.move(LeaseState.KEPT)
        text = f"Pod {pod.id} is kept for {durations.show(lease.kept_until - clock.now())}."
        return context.say("kept", text)
    why = "the --budget is spent" if context.is_over_budget(attempt) else why
    context.say("not-kept", f"The pod is not kept, since {why}.")
    if not lease.was_entered:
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


def _obstacle_to_keeping(context: Context, attempt: Attempt, seconds: float) -> str | None:
    if seconds <= 0:
        return "its time is up"
    try:
        answer, _ = context.channel(attempt).call("keep", seconds=seconds)
    except AgentError as error:
        return f"its agent has failed: {error}"
    attempt.lease.was_entered = answer["is_entered"]
    return answer["obstacle"] and str(answer["obstacle"])


def _take(context: Context, attempt: Attempt) -> None:
    run, lease = context.run, attempt.lease
    answer, _ = context.channel(attempt).call(
        "take",
        run=run.id,
        setup=run.spec.task.fingerprints["setup"],
        cache=run.spec.results.cache,
        lifetime=context.affordable_seconds(attempt),
    )
    if not answer["is_taken"]:
        return context.give_up(attempt, Reason.LOST, "The kept pod can no longer be had.")
    attempt.swapped_torch = attempt.swapped_torch if answer["has_setup"] else None
    context.begin(attempt, Stage.WORKING)
    text = f"Took pod {lease.pod_id} ({lease.offer.gpu}), which run {lease.taken_from} had kept."
    if run.spec.task.install or run.spec.task.setup:
        text += " Its setup still holds." if answer["has_setup"] else " Setup has to run again."
    if answer["commands"]:
        text += f" {counted(answer['commands'], 'command')} of `podguard exec` will go on there."
    context.say("taken", text)
    if cleared := answer["cleared"]:
        text = f"Cleared what the last job had left: {result_notes.with_sizes(cleared)}."
        if sum(cleared.values()) >= _LARGE:
            text += " If it can be made again and is worth keeping, name it with --cache."
        context.say("cleared", text)
    return None
