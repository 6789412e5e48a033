"""Schedules, each with the state of its latest slot."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...system import database, documents, home, locks

_TABLES = "CREATE TABLE schedules (name TEXT PRIMARY KEY, document TEXT)"


@dataclass
class Schedule:
    name: str
    cron: str
    timezone: str
    folder: str
    arguments: tuple[str, ...]
    """Of `podguard run`. They are read again for each slot, as is the project."""
    settings: dict[str, str]
    """The `PODGUARD_*` variables, addresses and proxies that were set when it was added."""
    created: float
    handled_until: float
    """Every slot up to this time has been started or skipped."""
    notify: str | None = None
    tries: list[str] = field(default_factory=list)
    """The runs of the latest slot. An id is listed before its run exists."""


class Schedules:
    def __init__(self) -> None:
        self._db = database.Database(home.home() / "schedules.db", 1, database.creating(_TABLES))

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        with locks.held(home.home() / "tick.lock"):
            yield

    def all(self) -> list[Schedule]:
        rows = self._db.execute("SELECT document FROM schedules ORDER BY name")
        return [documents.loads(Schedule, text) for (text,) in rows]

    def save(self, schedule: Schedule) -> None:
        query = "INSERT OR REPLACE INTO schedules VALUES (?, ?)"
        self._db.execute(query, schedule.name, documents.dumps(schedule))

    def remove(self, name: str) -> bool:
        found = self._db.execute("DELETE FROM schedules WHERE name = ? RETURNING 1", name)
        self._db.erase_history()  # its settings may hold a password
        return bool(found)
