"""One function for each phase of an attempt.

Each works until it has moved the attempt on. It saves before it acts on the world, and may be
entered again at any point by another process.
"""

from __future__ import annotations

from collections.abc import Callable

from ...records.run import Attempt, Phase
from ..context import Context
from .booting import boot
from .collecting import collect, keep
from .creating import resolve_unclear_create
from .deleting import delete
from .reviving import revive
from .stopping import stop
from .working import work

STEPS: dict[Phase, Callable[[Context, Attempt], None]] = {
    Phase.CREATING: resolve_unclear_create,
    Phase.BOOTING: boot,
    Phase.WORKING: work,
    Phase.COLLECTING: collect,
    Phase.KEEPING: keep,
    Phase.STOPPING: stop,
    Phase.STOPPED: revive,
    Phase.REVIVING: revive,
    Phase.DELETING: delete,
}
