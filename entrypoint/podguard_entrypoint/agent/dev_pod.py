"""A dev pod's time in place of a job: it is open until it is idle, or something else ends it."""

from __future__ import annotations

import contextlib
import math
import signal
import time

from ..gate.probes import processes
from ..gate.probes.processes import Family
from ..protocol.messages import GRACE, Ending, Usage
from . import clock
from .output import Output
from .sessions import Sessions
from .state import AgentState
from .usage import INTERVAL, STILL_FOR, Sampler, without_editors

_NO_SESSION = -1


def stay_open(state: AgentState, output: Output, sessions: Sessions) -> None:
    """Return once the pod has an ending, and all that its sessions have started is over."""
    with contextlib.closing(Sampler(state, output, _family_of(sessions), is_job=True)):
        _wait_for_an_ending(state, sessions)
        _end_processes(state, sessions)


def _family_of(sessions: Sessions) -> Family:
    return Family(_NO_SESSION, sessions.mark.is_on)


def _wait_for_an_ending(state: AgentState, sessions: Sessions) -> None:
    limit, last_work = state.idle_timeout or math.inf, clock.now()
    family = _family_of(sessions)
    while not state.ending:
        now = clock.now()
        if sessions.any_is_open:
            sessions.note_use()
        if state.has_own_container or without_editors(family.members()):
            last_work = max(last_work, now - (state.usage or Usage()).hung_for)
        with state.changed:
            if not state.ending and now - max(last_work, sessions.last_used) >= limit:
                state.update(ending=Ending.IDLE, ending_since=now)
            state.changed.wait_for(lambda: state.ending, min(INTERVAL, limit / 8))


def _end_processes(state: AgentState, sessions: Sessions) -> None:
    """Give them a job's time to save. Those that serve terminals go last, as tmux would hang up."""
    sessions.tell("This pod ends now. What was written is collected.")
    began, running = time.monotonic(), sessions.processes()
    processes.send_signal([pid for pid in running if not _serves_a_terminal(pid)], signal.SIGTERM)
    while sessions.processes() and (waited := time.monotonic() - began) < GRACE:
        if min((state.usage or Usage()).still_for, waited) >= STILL_FOR:
            break
        time.sleep(0.1)
    processes.send_signal(sessions.processes(), signal.SIGKILL)


def _serves_a_terminal(pid: int) -> bool:
    return any(path.endswith("/ptmx") for path, _ in processes.open_files([pid]))
