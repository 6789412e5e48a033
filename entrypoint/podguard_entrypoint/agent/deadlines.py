"""The deadlines inside the pod, which hold when the launcher is gone."""

from __future__ import annotations

import contextlib
import math
import time

from .. import durations
from ..files.manifests import digest_of
from ..own_pod import SelfTermination
from ..protocol.buckets import WAIT_AFTER_DELIVERY
from ..protocol.messages import GRACE, AgentPhase, Ending, warning_time
from . import clock
from .sessions import Sessions
from .snapshots import JobFiles
from .state import AgentState
from .workflow import Workflow

_TICK = 0.2
_LINGER_PAST_BUDGET = 60.0
_LONGEST_PAUSE = _LAST_MINUTE = 60.0


def enforce(
    state: AgentState, workflow: Workflow, wait_for_launcher: float, pod: SelfTermination | None
) -> None:
    """Watch the clocks. Returns only where there is no provider to ask, and exiting will do."""
    pause, warnings = 1.0, _Warnings(state, workflow.sessions)
    while True:
        time.sleep(_TICK)
        state.count_traffic()
        state.save_clocks()
        warnings.give(clock.now())
        ending = overdue(state, clock.now())
        if ending == Ending.IDLE:
            workflow.end_as_idle()
        elif ending:
            workflow.end_early(ending)
        if (not ending or state.dismissed) and _begins_to_leave(state, wait_for_launcher):
            _note_what_is_collected(state, workflow.files)
            if pod is None:
                return
            state.update(stopping=_leave(state, workflow.files, pod))
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)


class _Warnings:
    """Tells open sessions of a limit twice: in good time, and in its last minute."""

    def __init__(self, state: AgentState, sessions: Sessions) -> None:
        self._state = state
        self._sessions = sessions
        self._given: set[tuple[str, bool]] = set()

    def give(self, now: float) -> None:
        state = self._state
        if not (state.settings and self._sessions.any_is_open):
            self._given.clear()  # whoever comes next is told too
            return
        spans = {"budget": (state.job_started or state.since, state.expires or math.inf)}
        if state.phase == AgentPhase.RUNNING and not state.ending:
            spans["timeout"] = (state.since, state.since + state.settings.timeout)
        elif state.kept_until:
            spans["keep"] = (state.since, state.kept_until)
        elif state.phase == AgentPhase.ENDED and state.exit_code:
            spans["keep"] = (state.since, state.since + state.settings.keep_on_failure)
        near = {
            (option, end - now <= _LAST_MINUTE): end - now
            for option, (start, end) in spans.items()
            if 0 < end - now <= warning_time(end - start) < math.inf
        }
        for option, is_last in near.keys() - self._given:
            self._sessions.tell(
                f"--{option} ends this pod in {durations.show(near[option, is_last])}. On your "
                f"own machine, `podguard extend {state.run} --{option} ...` gives it more."
            )
        self._given = set(near)


def overdue(state: AgentState, now: float) -> str | None:
    """Return the limit that the work in progress has reached, if any."""
    settings = state.settings
    if settings is None or state.phase == AgentPhase.ENDED or state.ending:
        return None
    if state.expires and now >= state.expires:
        return Ending.BUDGET
    if state.phase == AgentPhase.RUNNING and now - state.since >= settings.timeout:
        return Ending.TIMEOUT
    hung_for = state.usage.hung_for if state.usage else 0
    if state.phase == AgentPhase.RUNNING and hung_for >= (state.idle_timeout or math.inf):
        return Ending.IDLE
    if (
        state.phase == AgentPhase.SETUP
        and now - state.since >= settings.setup_timeout + state.time_for_checkpoint
    ):
        return Ending.SETUP_TIMEOUT
    return None


def is_abandoned(state: AgentState, now: float, wait_for_launcher: float) -> bool:
    """Whether the pod has waited long enough for a launcher that does not come."""
    settings = state.settings
    if state.dismissed:
        return True
    if state.kept_until is not None and (now < state.kept_until or not state.holds_results):
        return now >= state.kept_until
    if (
        state.phase in (AgentPhase.NEW, AgentPhase.GATING, AgentPhase.GATED, AgentPhase.READY)
        or settings is None
    ):
        return bool(now - state.contact >= wait_for_launcher)
    if state.phase == AgentPhase.ENDED and state.holds_results and now < (state.sending_until or 0):
        return False
    # A job that cannot be killed counts as ended once its grace is over.
    unkillable_since = state.ending_since + GRACE if state.ending_since else math.inf
    idle_since = state.since if state.phase == AgentPhase.ENDED else unkillable_since
    is_delivered = state.delivered and not state.holds_results
    linger = min(settings.linger, WAIT_AFTER_DELIVERY) if is_delivered else settings.linger
    longest_wait = max(linger, settings.keep_on_failure if state.exit_code != 0 else 0)
    if state.expires and now >= state.expires:
        longest_wait = min(longest_wait, _LINGER_PAST_BUDGET)
    return bool(now - max(state.contact, idle_since) >= longest_wait)


def _begins_to_leave(state: AgentState, wait_for_launcher: float) -> bool:
    with state.changed:  # so that no run takes the pod in between
        if is_leaving := is_abandoned(state, clock.now(), wait_for_launcher):
            state.update(stopping=True)
        return is_leaving


def _note_what_is_collected(state: AgentState, files: JobFiles) -> None:
    with contextlib.suppress(OSError):  # most commands of `exec` only look
        if state.collected and state.collected == digest_of(files.final(any_size=True)):
            state.update(holds_results=False)


def _leave(state: AgentState, files: JobFiles, pod: SelfTermination) -> bool:
    """Delete the pod if that loses nothing, else stop it. Return whether it is being stopped."""
    settings = state.settings
    if not state.holds_results or state.dismissed:
        return not pod.delete() and pod.stop()
    with contextlib.suppress(OSError):
        files.move_to_volume()
    if pod.stop():
        return True
    if settings and settings.lasting_volume:
        pod.delete()
    return False
