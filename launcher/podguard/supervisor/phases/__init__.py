"""One function for each phase of an attempt.

Each works until it has reported an event that moves the attempt on. What it reports is stored
before it acts on the world, so another process may enter it again at any point.
"""

from __future__ import annotations

from collections.abc import Callable

from ...model.attempt import Attempt, Stage
from ...model.lease import LeaseState
from ..context import AttemptContext, RunContext
from . import boot, collection, rental, reuse, shutdown, work

_STEPS: dict[LeaseState | Stage, Callable[[AttemptContext], None]] = {
    LeaseState.DELETING: shutdown.delete,
    LeaseState.CREATING: rental.resolve_unclear_create,
    LeaseState.QUEUED: boot.wait_for_a_pod,
    LeaseState.BOOTING: boot.wait_for_a_pod,
    Stage.TAKING: reuse.take,
    Stage.WORKING: work.work,
    Stage.COLLECTING: collection.collect,
    Stage.OPEN_TO_EXEC: collection.keep_for_exec,
    Stage.OFFERING: reuse.offer,
    LeaseState.STOPPING: shutdown.stop,
    LeaseState.STOPPED: shutdown.start_again,
    LeaseState.STARTING: shutdown.start_again,
}
"""Of several open attempts, the one whose phase stands first here has its turn first."""


def advance(context: RunContext) -> None:
    def turn(attempt: Attempt) -> tuple[int, ...]:
        is_put_off = attempt.number in context.memory.deletes_put_off
        return is_put_off, [*_STEPS].index(attempt.phase), attempt.outlived_by is None

    attempt = min(context.run.open_attempts, key=turn)
    _STEPS[attempt.phase](context.of(attempt))
