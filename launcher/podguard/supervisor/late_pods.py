"""Deletes the pods that turn up late, after a create call that seemed to have failed."""

from __future__ import annotations

from ..model.run import Run
from ..pods import orphans
from ..system import locks
from ..system.clock import tries
from ..system.safeguards import safeguard
from . import ownership
from .context import AttemptContext, RunContext

_SHARE_OF_THE_TIME = 0.1


@safeguard("late pods are deleted")
def delete_any(context: RunContext) -> None:
    """Delete the late pods that have turned up. However often called, it asks only now and then.

    A provider that takes long to answer is asked less often, since the run's own pod waits.
    """
    began = context.clock.awake()
    if began < context.memory.next_search_for_late_pods or not are_awaited(context.run):
        return
    for pod in orphans.delete_late_pods(context.run.leases, context.accounts, context):
        context.say("twin", f"Deleted pod {pod}, which turned up late.", "warning")
    pause = (context.clock.awake() - began) / _SHARE_OF_THE_TIME
    context.memory.next_search_for_late_pods = began + max(pause, context.timeouts.provider_poll)


def watch_for(context: AttemptContext) -> None:
    """Such a pod is never given a job, so the run can go on while it is looked for."""
    context.lease.late_pod_until = context.clock.now() + context.timeouts.late_pod
    context.lease.is_unconfirmed = True


def delete_until_overdue(context: RunContext) -> None:
    """Stay after the run's end for as long as a pod may still turn up.

    The run's lock is held only for each look, since others may need it for its kept pod.
    """
    for _ in tries(context.timeouts.offline, context.clock, context.timeouts):
        with locks.held_if_free(ownership.lock_path(context.run.id)) as mine:
            context.run = context.store.find(context.run.id)
            if mine:
                delete_any(context)
        if not are_awaited(context.run):
            return


def are_awaited(run: Run) -> bool:
    return any(lease.late_pod_until is not None for lease in run.leases)
