"""The pod's own part in being pooled: its agent agrees to wait, and is later cleared for a run."""

from __future__ import annotations

from podguard_entrypoint import durations
from podguard_entrypoint.protocol import calls

from ...model.attempt import Stage
from ...model.lease import LeaseState
from ...pods import pool
from ...pods.channel import AgentError, UnreachableError
from ...system.safeguards import safeguard
from ...system.trace import passing_over
from ...system.units import counted
from .. import events, results
from ..context import AttemptContext
from .contact import Contact

_LARGE = 100_000_000


def offer(context: AttemptContext) -> None:
    """Put the pod into the pool for as long as is wanted and paid for, if its agent can wait."""
    pod, lease, clock = context.pod, context.lease, context.clock
    if lease.kept_until is None:
        wanted = context.request.keep or context.timeouts.hand_over
        affordable = context.affordable_seconds()
        lease.kept_until = clock.now() + (wanted if affordable is None else min(wanted, affordable))
        context.save()
    why: str | None = "it does not answer"
    for _ in pod.tries(context.timeouts.provider_poll):
        with passing_over(UnreachableError):
            why = _obstacle_to_waiting(context, lease.kept_until - clock.now())
            break
    if why is None:
        pool.put(lease, clock.now())
        context.save()
        seconds = lease.kept_until - clock.now()
        context.say("kept", f"Pod {pod.id} is kept for {durations.show(seconds)}.")
    else:
        why = "the --budget is spent" if context.is_over_budget() else why
        context.say("not-kept", f"The pod is not kept, since {why}.")
        pod.move(LeaseState.DELETING)


def take(context: AttemptContext) -> None:
    contact = Contact(context)
    context.doing("Taking the kept pod")
    while context.attempt.phase is Stage.TAKING:
        try:
            _take(context)
        except UnreachableError as error:
            contact.note_no_answer(error)
        except AgentError as error:
            context.report(events.AgentFailed(error.failure))


@safeguard("a kept pod has a deadline")
def _obstacle_to_waiting(context: AttemptContext, seconds: float) -> str | None:
    if seconds <= 0:
        return "its time is up"
    plan = context.plan
    if plan.job and not context.lease.has_time_for(plan.planned_time, context.clock.now()):
        return "its time limit could strike before the next job's --timeout"
    try:
        obstacle, context.lease.was_entered = context.channel().call(calls.Keep(seconds))
    except AgentError as error:
        return f"its agent has failed: {error}"
    return obstacle


def _take(context: AttemptContext) -> None:
    task, lease = context.plan.task, context.lease
    setup = task.fingerprints.setup if task.fingerprints else ""
    cache, wants_results = context.plan.results.cache, bool(context.request.from_)
    call = calls.Take(context.run.id, setup, cache, context.affordable_seconds(), wants_results)
    taken = context.channel().call(call)
    context.report(events.PodTaken(taken))
    if not taken.is_taken:
        return
    keeper = context.attempt.taken_from
    text = f"Took pod {lease.pod_id} ({lease.offer.gpu}), which run {keeper} had kept."
    if task.install or task.setup:
        text += " Its setup still holds." if taken.has_setup else " Setup has to run again."
    if taken.commands:
        text += (
            f" {counted(taken.commands, 'command')} of `podguard exec` or `ssh` will go on there."
        )
    context.say("taken", text)
    if taken.cleared and not wants_results:
        text = f"Cleared what the last job had left: {results.with_sizes(taken.cleared)}."
        if sum(taken.cleared.values()) >= _LARGE:
            text += " If it can be made again and is worth keeping, name it with --cache."
        context.say("cleared", text)
