"""The store of runs, leases and batches. Only the owner of one saves it; others read or cancel."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from podguard_entrypoint.errors import UsageError

from ..plumbing import documents, home
from ..plumbing.database import Database, Statement, StoreError
from ..plumbing.documents import Document
from . import lookup, migration, run_files
from .batch import Batch
from .lease import LeaseState
from .run import Run, RunState

_OF_WORK = ("run_records", "batch_records")
_WITH_CANCELLATIONS = "SELECT name FROM sqlite_master WHERE sql LIKE '%cancel_count%'"
_SAVE_BATCH = """
    INSERT INTO batch_records (id, created, state, document) VALUES (?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET state = excluded.state, document = excluded.document
"""
_CALLED = "json_extract(document, '$.spec.name') = ?1 OR (id >= ?1 AND id < ?1 || char(65535))"
_JOBS_OF = "id > ?1 || '-' AND id < ?1 || '.'"
_SAVE_RUN = """
    INSERT INTO run_records (id, created, state, schedule, document) VALUES (?, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET state = excluded.state, document = excluded.document
"""
_SAVE_LEASE = """
    INSERT INTO lease_records VALUES (?, ?, ?) ON CONFLICT DO UPDATE
    SET holder = excluded.holder, document = excluded.document
    WHERE document != excluded.document
"""
_KEEPERS = f"""
    SELECT holder FROM lease_records WHERE json_extract(document, '$.state') = '{LeaseState.KEPT}'
"""
_RUNS_WITH_LEASES = """
    SELECT document,
           (SELECT '[' || group_concat(document) || ']' FROM lease_records WHERE holder = id)
    FROM run_records WHERE {} ORDER BY created
"""


class Cancellation(NamedTuple):
    signal: int
    times: int
    discard: bool


class Store:
    """Reads and writes runs, leases, batches and events. Every method may raise StoreError."""

    def __init__(self) -> None:
        path = home.home() / "runs.db"
        try:
            self._db = Database(path, migration.VERSION, migration.migrate)
        except UsageError:  # which is a ValueError too
            raise
        except (ValueError, TypeError, LookupError):
            raise StoreError.damaged(path) from None
        for run_id in run_files.ids():
            if not self._db.execute("SELECT 1 FROM run_records WHERE id = ?", run_id):
                self._adopt(run_id)

    def save(self, *runs: Run) -> None:
        """Store runs and their leases, all or nothing."""
        self._db.execute_together([each for run in runs for each in _statements_to_save(run)])
        for run in runs:
            run_files.save(run)
        if all(run.state is RunState.ENDED for run in runs):  # old rows hold the job's secrets
            with contextlib.suppress(StoreError):
                self._db.erase_history()

    def prove_writable(self) -> None:
        """Fail now where a supervisor would, which has nobody to tell."""
        ((version,),) = self._db.execute("PRAGMA user_version")
        self._db.execute(f"PRAGMA user_version = {version}")

    def get(self, run_id: str) -> Run | None:
        return next(iter(self._select("id = ?", run_id)), None)

    def find(self, text: str, *, for_its_pod: bool = False) -> Run:
        """Return the run with this id or name, or else the one whose id starts so."""
        found = self.find_run_or_batch(text, for_its_pod=for_its_pod)
        if isinstance(found, Batch):
            raise UsageError(f"{text} is a batch; name one of its jobs, such as {found.job_id(1)}")
        return found

    def find_run_or_batch(self, text: str, *, for_its_pod: bool = False) -> Run | Batch:
        if not text.isprintable():  # and perhaps no text at all to SQLite
            return lookup.choose(text, [], for_its_pod=for_its_pod)
        if exact := self.get(text) or next(iter(self._batches("id = ?", text)), None):
            return exact
        found: list[Run | Batch] = [*self._select(_CALLED, text), *self._batches(_CALLED, text)]
        return lookup.choose(text, found, for_its_pod=for_its_pod)

    def all(self) -> list[Run]:
        return self._select("1")

    def unfinished(self) -> list[Run]:
        return self._select("state IN (?, ?)", RunState.ACTIVE, RunState.HELD)

    def with_a_kept_pod(self) -> list[Run]:
        return self._select(f"id IN ({_KEEPERS})")

    def has_a_kept_pod(self) -> bool:
        return bool(self._db.execute(_KEEPERS))

    def pod_is_running(self, name: str) -> bool:
        """Whether a pod is ready or kept, under whichever run's lease."""
        rows = self._db.execute(
            "SELECT 1 FROM lease_records WHERE (name = ?1 OR name GLOB ?1 || '+*')"
            " AND json_extract(document, '$.state') IN (?2, ?3)",
            *(name, LeaseState.READY, LeaseState.KEPT),
        )
        return bool(rows)

    def of_schedule(self, name: str) -> list[Run]:
        return self._select("schedule = ?", name)

    def save_batch(self, batch: Batch) -> None:
        self._db.execute(_SAVE_BATCH, batch.id, batch.created, batch.state, documents.dumps(batch))
        if batch.state is RunState.ENDED:
            run_files.remove(batch.id)
            with contextlib.suppress(StoreError):
                self._db.erase_history()

    def batch(self, batch_id: str | None) -> Batch | None:
        return next(iter(self._batches("id = ?", batch_id)), None) if batch_id else None

    def batches(self) -> list[Batch]:
        return self._batches("1")

    def unfinished_batches(self) -> list[Batch]:
        return self._batches("state != ?", RunState.ENDED)

    def move_batch(self, batch_id: str, before: RunState, after: RunState) -> None:
        """Hold or reopen a batch, which anyone may do. With an active job, it is never held."""
        self._db.execute(
            "UPDATE batch_records SET state = ?3 WHERE id = ?1 AND state = ?2 AND NOT (?3 = 'held'"
            f" AND EXISTS (SELECT 1 FROM run_records WHERE {_JOBS_OF} AND state = 'active'))",
            *(batch_id, before, after),
        )

    def jobs_of(self, batch_id: str) -> list[Run]:
        """Return the runs of a batch's jobs that have been started, the oldest first."""
        return self._select(_JOBS_OF, batch_id)

    def states_of_jobs(self, batch_id: str) -> dict[str, str]:
        query = f"SELECT id, state FROM run_records WHERE {_JOBS_OF} ORDER BY created"
        return dict(self._db.execute(query, batch_id))

    def request_cancel(self, run_id: str, signal: int, *, discard: bool = False) -> None:
        """Ask the owner of a run or batch to end it, whichever release that is of."""
        query = (
            "UPDATE {} SET cancel_signal = coalesce(cancel_signal, ?),"
            " cancel_count = cancel_count + 1, discard = max(discard, ?) WHERE id = ?"
        )
        values = (signal, discard, run_id)
        tables = self._db.execute(_WITH_CANCELLATIONS)
        self._db.execute_together([(query.format(table), values) for (table,) in tables])

    def cancellation(self, run_id: str) -> Cancellation | None:
        signal, times, discard = self._row(run_id, "cancel_signal, cancel_count, discard")
        if noted := run_files.noted_cancel(run_id):
            return Cancellation(signal or noted[0], times or 1, bool(discard) or noted[1])
        return Cancellation(signal, times, bool(discard)) if times else None

    def may_discard(self, run_id: str) -> bool:
        cancellation = self.cancellation(run_id)
        return bool(cancellation and cancellation.discard)

    def add_event(self, run_id: str, event: dict[str, Any]) -> None:
        query = "INSERT INTO events (run, document) VALUES (?, ?)"
        self._db.execute(query, run_id, json.dumps(event))

    def events(self, run_id: str, after: int = 0) -> list[tuple[int, dict[str, Any]]]:
        query = "SELECT number, document FROM events WHERE run = ? AND number > ? ORDER BY number"
        rows = self._db.execute(query, run_id, after)
        with self._reading():
            return [(number, json.loads(text)) for number, text in rows]

    def set_activity(self, run_id: str, text: str) -> None:
        self._db.execute("UPDATE run_records SET activity = ? WHERE id = ?", text, run_id)

    def status(self, run_id: str) -> tuple[RunState, str]:
        """Return the state and what is being done, without the cost of loading the run."""
        state, activity = self._row(run_id, "state, activity")
        with self._reading():
            return RunState(state), activity or ""

    def mark_faulty(self, url: str, machine: str, until: float) -> None:
        query = "INSERT OR REPLACE INTO faulty_machines VALUES (?, ?, ?)"
        self._db.execute(query, url, machine, until)

    def faulty_machines(self, url: str, now: float) -> frozenset[str]:
        query = "SELECT machine FROM faulty_machines WHERE url = ? AND until > ?"
        return frozenset(machine for (machine,) in self._db.execute(query, url, now))

    def mark_poor(self, url: str, machine: str, until: float) -> None:
        query = "INSERT OR REPLACE INTO poor_machines VALUES (?, ?, ?)"
        self._db.execute(query, url, machine, until)

    def poor_machines(self, url: str, now: float) -> frozenset[str]:
        query = "SELECT machine FROM poor_machines WHERE url = ? AND until > ?"
        return frozenset(machine for (machine,) in self._db.execute(query, url, now))

    def _adopt(self, run_id: str) -> None:
        """Take over a run from a store that was damaged and moved aside, or emptied."""
        for run in run_files.load(f"{run_id}."):
            run.rents_no_more = True  # the file may have missed the last save
            self.save(run)

    def _row(self, run_id: str, columns: str) -> Any:
        tables = (f"SELECT {columns} FROM {table} WHERE id = ?1" for table in _OF_WORK)
        rows = self._db.execute(" UNION ALL ".join(tables), run_id)
        with self._reading():
            return rows[0]

    def _select(self, condition: str, *values: str) -> list[Run]:
        rows = self._db.execute(_RUNS_WITH_LEASES.format(condition), *values)
        with self._reading():
            return [_run_of(json.loads(run), json.loads(leases or "[]")) for run, leases in rows]

    def _batches(self, condition: str, *values: str) -> list[Batch]:
        query = f"SELECT state, document FROM batch_records WHERE {condition} ORDER BY created"
        rows = self._db.execute(query, *values)
        with self._reading():
            return [replace(documents.loads(Batch, text), state=RunState(s)) for s, text in rows]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Report a row that cannot be read as damage, which SQLite does not notice."""
        try:
            yield
        except (ValueError, TypeError, LookupError):
            raise StoreError.damaged(self._db.path) from None


def unfinished_before_migration() -> list[Run]:
    """Return an earlier release's unfinished runs, from a store that has no room to migrate."""
    path, log = home.home() / "runs.db", home.home() / "runs.db-wal"
    with contextlib.suppress(sqlite3.Error, OSError, ValueError, TypeError, LookupError):
        is_at_rest = not (log.exists() and log.stat().st_size)  # so that it is read without room
        address = f"{path.as_uri()}?mode=ro&immutable={is_at_rest:d}"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            found = migration.earlier_runs(database, version, "state != 'ended'")
            return [documents.from_document(Run, document) for document in found]
    return []


def _statements_to_save(run: Run) -> list[Statement]:
    document, statements = documents.to_document(run), []
    for attempt, lease in zip(document["attempts"], run.leases, strict=True):
        row = (lease.name, lease.holder, json.dumps(attempt["lease"]))
        statements.append((_SAVE_LEASE, row))
        attempt["lease"] = lease.name
    run_row = (run.id, run.created, run.state, run.spec.schedule, json.dumps(document))
    return [*statements, (_SAVE_RUN, run_row)]


def _run_of(document: Document, leases: list[Document]) -> Run:
    by_name = {lease["name"]: lease for lease in leases}
    for attempt in document["attempts"]:
        attempt["lease"] = by_name[attempt["lease"]]
    return documents.from_document(Run, document)
