"""The store of runs, leases and batches. Only the owner of one saves it; others read or cancel."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from podguard_entrypoint.errors import UsageError

from ..system import documents, home
from ..system.database import Database, Statement, StoreError
from ..system.documents import Document
from ..system.trace import passing_over
from . import migration, run_files
from .batch import Batch
from .lease import Lease, LeaseState
from .notice import Notice
from .plan import NewLimits
from .run import Run, RunState

_OF_WORK = ("run_records", "batch_records")
_WITH_CANCELLATIONS = "SELECT name FROM sqlite_master WHERE sql LIKE '%cancel_count%'"
_SAVE_BATCH = """
    INSERT INTO batch_records (id, created, state, document) VALUES (?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET state = excluded.state, document = excluded.document
"""
_CALLED = (
    "json_extract(document, '$.plan.request.name') = ?1 OR (id >= ?1 AND id < ?1 || char(65535))"
)
_JOBS_OF = "id > ?1 || '-' AND id < ?1 || '.'"
_SAVE_RUN = """
    INSERT INTO run_records (id, created, state, schedule, leases, document)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET state = ?3, leases = ?5, document = ?6
"""
_SAVE_HELD_LEASE = """
    INSERT INTO lease_records VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
    SET holder = ?2, payer = ?3, state = ?4, document = ?5 WHERE holder = ?6 AND document != ?5
"""
_CHANGE_IDLE_LEASE = """
    UPDATE lease_records SET holder = ?2, payer = ?3, state = ?4, document = ?5
    WHERE name = ?1 AND holder IS NULL AND json_extract(document, '$.revision') = ?6
"""
_KEEPERS = f"SELECT payer FROM lease_records WHERE holder IS NULL AND state != '{LeaseState.GONE}'"
_RUNS_WITH_LEASES = """
    SELECT document, (
        SELECT '[' || group_concat(lease.document) || ']'
        FROM json_each(run_records.leases) AS named
        JOIN lease_records AS lease ON lease.name = named.value
    )
    FROM run_records WHERE {} ORDER BY created
"""


class Cancellation(NamedTuple):
    signal: int
    times: int
    discard: bool


class Store:
    """Reads and writes runs, leases, batches and notices. Every method may raise StoreError."""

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

    def save(self, run: Run) -> None:
        """Store a run and the leases that it holds, all or nothing."""
        self._db.execute_together(_statements_to_save(run))
        # Our lock is gone with a deleted folder, so a new file would bring a second owner.
        if self._db.is_in_place or run.id in run_files.ids():
            run_files.save(run)
        if run.state is RunState.ENDED:  # old rows hold the job's secrets
            with passing_over(StoreError):
                self._db.erase_history()

    def change_idle(self, lease: Lease, taker: Run | None = None) -> bool:
        """Store a change to a lease that was read without a holder, and the run that takes it.

        Return False, having stored nothing, if somebody else has changed the lease since.
        """
        lease.revision += 1
        change = (_CHANGE_IDLE_LEASE, (*_row_of(lease), lease.revision - 1))
        is_stored = self._db.execute_together(_statements_to_save(taker) if taker else [], change)
        if is_stored and taker:
            run_files.save(taker)
        return is_stored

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
            return choose(text, [], for_its_pod=for_its_pod)
        if exact := self.get(text) or next(iter(self._batches("id = ?", text)), None):
            return exact
        found: list[Run | Batch] = [*self._select(_CALLED, text), *self._batches(_CALLED, text)]
        return choose(text, found, for_its_pod=for_its_pod)

    def all(self) -> list[Run]:
        return self._select("1")

    def unfinished(self) -> list[Run]:
        return self._select("state IN (?, ?)", RunState.ACTIVE, RunState.HELD)

    def with_a_kept_pod(self) -> list[Run]:
        return self._select(f"id IN ({_KEEPERS})")

    def has_a_kept_pod(self) -> bool:
        return bool(self._db.execute(_KEEPERS))

    def pod_is_running(self, name: str) -> bool:
        query = "SELECT 1 FROM lease_records WHERE name = ? AND state IN (?, ?)"
        return bool(self._db.execute(query, name, LeaseState.READY, LeaseState.KEPT))

    def of_schedule(self, name: str) -> list[Run]:
        return self._select("schedule = ?", name)

    def save_batch(self, batch: Batch) -> None:
        self._db.execute(_SAVE_BATCH, batch.id, batch.created, batch.state, documents.dumps(batch))
        if batch.state is RunState.ENDED:
            run_files.remove(batch.id)
            with passing_over(StoreError):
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

    def request_limits(self, work_id: str, limits: NewLimits) -> int:
        """Ask the owner of a run or batch to change its limits. Return the change's number."""
        query = "INSERT INTO limit_changes (work, document) VALUES (?, ?)"
        self._db.execute(query, work_id, documents.dumps(limits))
        return int(self._db.execute("SELECT last_insert_rowid()")[0][0])

    def limit_changes(self, work: Run | Batch, after: int = 0) -> list[tuple[int, NewLimits]]:
        """Return those of a batch, or of a run and its batch, the oldest first."""
        query = "SELECT number, document FROM limit_changes WHERE number > ? AND work IN (?, ?)"
        batch = work.plan.job.batch if work.plan.job else None
        rows = self._db.execute(f"{query} ORDER BY number", after, work.id, batch)
        with self._reading():
            return [(number, documents.loads(NewLimits, text)) for number, text in rows]

    def add_notice(self, run_id: str, notice: Notice) -> None:
        query = "INSERT INTO events (run, document) VALUES (?, ?)"
        self._db.execute(query, run_id, documents.dumps(notice))

    def notices(self, run_id: str, after: int = 0) -> list[tuple[int, Notice]]:
        query = "SELECT number, document FROM events WHERE run = ? AND number > ? ORDER BY number"
        rows = self._db.execute(query, run_id, after)
        with self._reading():
            return [(number, documents.loads(Notice, text)) for number, text in rows]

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
    with passing_over(sqlite3.Error, OSError, ValueError, TypeError, LookupError):
        is_at_rest = not (log.exists() and log.stat().st_size)  # so that it is read without room
        address = f"{path.as_uri()}?mode=ro&immutable={is_at_rest:d}"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            found = migration.earlier_runs(database, version, "state != 'ended'")
            return [documents.from_document(Run, document) for document in found]
    return []


def _statements_to_save(run: Run) -> list[Statement]:
    document, names = documents.to_document(run), [lease.name for lease in run.leases]
    for attempt, name in zip(document["attempts"], names, strict=True):
        attempt["lease"] = name
    row = (run.id, run.created, run.state, run.request.schedule, json.dumps(names))
    leases = [(_SAVE_HELD_LEASE, (*_row_of(lease), run.id)) for lease in run.leases]
    return [*leases, (_SAVE_RUN, (*row, json.dumps(document)))]


def _row_of(lease: Lease) -> tuple[str | None, ...]:
    return lease.name, lease.holder, lease.payer, lease.state, documents.dumps(lease)


def _run_of(document: Document, leases: list[Document]) -> Run:
    by_name = {lease["name"]: lease for lease in leases}
    for attempt in document["attempts"]:
        attempt["lease"] = by_name[attempt["lease"]]
    return documents.from_document(Run, document)


class NoSuchRunError(UsageError):
    pass


def choose(text: str, found: Sequence[Run | Batch], *, for_its_pod: bool) -> Run | Batch:
    """Pick from those that have this name, or an id that starts so. A name goes first.

    Of several with one name, those of the current folder's project go first. It is then the one
    that is unfinished, or else the latest, of which `for_its_pod` prefers one that keeps a pod.
    """
    named = sorted((each for each in found if each.request.name == text), key=lambda e: e.created)
    named = [each for each in named if each.plan.is_of_this_folder] or named
    keepers = [each for each in named if for_its_pod and isinstance(each, Run) and each.kept]
    unfinished = [each for each in named if each.state is not RunState.ENDED]
    whole = [each for each in found if "-" in text or not each.plan.job] if text else []
    meant: Sequence[Run | Batch] = unfinished or keepers or named[-1:] or whole
    if len(meant) > 1:
        raise UsageError(f"{text!r} could be {' or '.join(each.id for each in meant[:5])}")
    if not meant:
        raise NoSuchRunError(f"there is no run {text!r}; `podguard ps --all` lists them")
    return meant[0]
