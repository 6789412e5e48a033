"""What a run tells whoever watches it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from podguard_entrypoint.gate.report import Finding

Level = Literal["info", "success", "warning"]


class Notice(NamedTuple):
    event: str
    """Its kind, such as `rented` or an attempt's reason."""
    text: str
    level: Level = "info"
    findings: tuple[Finding, ...] = ()
    time: float = 0
    attempt: int = 0
    offset: int = 0
    """How far that attempt's output had come, so that the notice keeps its place in it."""
    job: str | None = None
    """The job's number, in a view of a whole batch."""
