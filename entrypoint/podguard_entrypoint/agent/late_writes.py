"""Whether `exec` or `cp` may have written more results since they were last listed."""

from __future__ import annotations

from typing import Mapping

from . import baseline
from .protocol import AgentPhase
from .sessions import Session
from .state import AgentState


class LateWrites:
    def __init__(self, state: AgentState, sessions: Mapping[str, Session]) -> None:
        self._state = state
        self._sessions = sessions
        self._count = 0

    @property
    def are_under_way(self) -> bool:
        return any(each.is_running for each in list(self._sessions.values()))

    def prepare(self) -> None:
        """Make sure that what is written next can be told, also if no job has run."""
        if self._state.phase == AgentPhase.ENDED and self._state.has_project:
            baseline.load(self._state)

    def expect(self) -> None:
        """Count on more results."""
        state = self._state
        with state.changed:
            self._count += 1
            if state.phase == AgentPhase.ENDED and not state.holds_results:
                state.update(holds_results=True)

    def mark(self) -> int | None:
        """Return what to give to `since`, or None while a command runs."""
        return None if self.are_under_way else self._count

    def since(self, mark: int | None) -> bool:
        return mark != self._count
