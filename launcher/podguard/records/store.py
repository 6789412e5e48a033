"""The run store. Only a run's owner saves it; others read it, and may cancel it."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from podguard_entrypoint.errors import UsageError

from ..plumbing import database, documents, home
from .run import Run, State

_MIGRATIONS = (
    """CREATE TABLE runs (
           id TEXT PRIMARY KEY, created REAL, state TEXT, schedule TEXT, document TEXT,
           activity TEXT, cancel_signal INT, cancel_count INT DEFAULT 0, discard INT DEFAULT 0);
       CREATE INDEX runs_by_state ON runs (state, created);
       CREATE INDEX runs_by_schedule ON runs (schedule, created);
       CREATE TABLE events (number INTEGER PRIMARY KEY, run TEXT, document TEXT);
       CREATE INDEX events_by_run ON events (run, number);
       CREATE TABLE faulty_machines (url TEXT, machine TEXT, until REAL, PRIMARY KEY (url, machine))
    """,
)


class Cancellation(NamedTuple):
    signal: int
    times: int
    discard: bool


class Store:
    def __init__(self) -> None:
        self._db = database.connect(home.home() / "runs.db", _MIGRATIONS)

    def save(self, run: Run) -> None:
        self._db.execute(
            "INSERT INTO runs (id, created, state, schedule, document) VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT DO UPDATE SET state = excluded.state, document = excluded.document",
            (run.id, run.created, run.state, run.spec.schedule, documents.dumps(run)),
        )

    def get(self, run_id: str) -> Run | None:
        return next(iter(self._select("id = ?", run_id)), None)

    def find(self, prefix: str) -> Run:
        """Return the one run whose id starts with `prefix`."""
        runs = self._select("id >= ? AND id < ?", prefix, prefix + "\uffff") if prefix else []
        if len(runs) > 1:
            raise UsageError(f"{prefix!r} could be {' or '.join(run.id for run in runs[:5])}")
        if not runs:
            raise UsageError(f"there is no run {prefix!r}; `podguard ps --all` lists them")
        return runs[0]

    def all(self) -> list[Run]:
        return self._select("1")

    def unfinished(self) -> list[Run]:
        return self._select("state IN (?, ?)", State.ACTIVE, State.HELD)

    def of_schedule(self, name: str) -> list[Run]:
        return self._select("schedule = ?", name)

    def request_cancel(self, run_id: str, signal: int, *, discard: bool = False) -> None:
        self._db.execute(
            "UPDATE runs SET cancel_signal = coalesce(cancel_signal, ?),"
            " cancel_count = cancel_count + 1, discard = max(discard, ?) WHERE id = ?",
            (signal, discard, run_id),
        )

    def cancellation(self, run_id: str) -> Cancellation | None:
        query = "SELECT cancel_signal, cancel_count, discard FROM runs WHERE id = ?"
        signal, times, discard = self._db.execute(query, (run_id,)).fetchone()
        return Cancellation(signal, times, bool(discard)) if times else None

    def may_discard(self, run_id: str) -> bool:
        cancellation = self.cancellation(run_id)
        return bool(cancellation and cancellation.discard)

    def add_event(self, run_id: str, event: dict[str, Any]) -> None:
        query = "INSERT INTO events (run, document) VALUES (?, ?)"
        self._db.execute(query, (run_id, json.dumps(event)))

    def events(self, run_id: str, after: int = 0) -> list[tuple[int, dict[str, Any]]]:
        query = "SELECT number, document FROM events WHERE run = ? AND number > ? ORDER BY number"
        return [(n, json.loads(text)) for n, text in self._db.execute(query, (run_id, after))]

    def set_activity(self, run_id: str, text: str) -> None:
        self._db.execute("UPDATE runs SET activity = ? WHERE id = ?", (text, run_id))

    def status(self, run_id: str) -> tuple[State, str]:
        """Return the state and what is being done, without the cost of loading the run."""
        query = "SELECT state, activity FROM runs WHERE id = ?"
        state, activity = self._db.execute(query, (run_id,)).fetchone()
        return State(state), activity or ""

    def mark_faulty(self, url: str, machine: str, until: float) -> None:
        query = "INSERT OR REPLACE INTO faulty_machines VALUES (?, ?, ?)"
        self._db.execute(query, (url, machine, until))

    def faulty_machines(self, url: str, now: float) -> frozenset[str]:
        query = "SELECT machine FROM faulty_machines WHERE url = ? AND until > ?"
        return frozenset(machine for (machine,) in self._db.execute(query, (url, now)))

    def _select(self, condition: str, *values: str) -> list[Run]:
        query = f"SELECT document FROM runs WHERE {condition} ORDER BY created"
        return [documents.loads(Run, text) for (text,) in self._db.execute(query, values)]
