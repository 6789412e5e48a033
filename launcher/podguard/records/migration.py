"""Brings the runs of earlier releases into today's tables, once.

Those releases' own tables stay untouched for as long as they have unfinished work, so that the
release which began it can finish it. Until then, such a run is read anew whenever the store opens.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from ..plumbing.documents import Document

VERSION = 5
_TABLES = (
    """run_records (
           id TEXT PRIMARY KEY, created REAL, state TEXT, schedule TEXT, document TEXT,
           activity TEXT, cancel_signal INT, cancel_count INT DEFAULT 0, discard INT DEFAULT 0)""",
    """batch_records (
           id TEXT PRIMARY KEY, created REAL, state TEXT, document TEXT,
           activity TEXT, cancel_signal INT, cancel_count INT DEFAULT 0, discard INT DEFAULT 0)""",
    "lease_records (name TEXT PRIMARY KEY, holder TEXT, document TEXT)",
    "events (number INTEGER PRIMARY KEY, run TEXT, document TEXT)",
    "faulty_machines (url TEXT, machine TEXT, until REAL, PRIMARY KEY (url, machine))",
    "poor_machines (url TEXT, machine TEXT, until REAL, PRIMARY KEY (url, machine))",
)
_INDEXES = (
    "run_records_by_state ON run_records (state, created)",
    "run_records_by_schedule ON run_records (schedule, created)",
    "lease_records_by_holder ON lease_records (holder)",
    "events_by_run ON events (run, number)",
)
_OLD_TABLES = ("runs", "leases", "batches")
_RELEASE = "json_extract(document, '$.release')"
_SAME_IN_LEASE = (
    *("name", "offer", "began", "region", "min_cuda", "host_cuda", "key_id", "seen"),
    *("answered", "address", "secret", "fingerprint"),
)
_SAME_IN_ATTEMPT = (
    *("number", "keep_until", "first_gate", "gate", "reason", "blame", "message", "needed_cuda"),
)
_STAGES = ("working", "collecting", "keeping")
_LEASE_STATES = {"reviving": "starting", "done": "gone", **dict.fromkeys(_STAGES, "ready")}


def migrate(database: sqlite3.Connection, version: int) -> int:
    """Work in the caller's transaction, and return the version that the store then has."""
    for table in _TABLES:
        database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    for index in _INDEXES:
        database.execute(f"CREATE INDEX IF NOT EXISTS {index}")
    runs, batches = [*earlier_runs(database, version, _unsettled("run"))], []
    for run in runs:
        for attempt in run["attempts"]:
            lease, attempt["lease"] = attempt["lease"], attempt["lease"]["name"]
            _put(database, "lease_records", lease, "name", "holder")
        schedule = run["spec"].get("schedule")
        _put(database, "run_records", run, "id", "created", "state", schedule=schedule)
    for state, text in _rows(database, "batches", "state, document", _unsettled("batch")):
        batches.append(converted(json.loads(text) | {"state": state}))
        _put(database, "batch_records", batches[-1], "id", "created", "state")
    if any(each["release"] for each in (*runs, *batches)):
        return version
    for table in _OLD_TABLES:
        database.execute(f"DROP TABLE IF EXISTS {table}")
    return VERSION


def earlier_runs(database: sqlite3.Connection, version: int, condition: str) -> Iterator[Document]:
    """Yield runs of the old tables in today's format, each with its leases inside."""
    for (text,) in _rows(database, "runs", "document", condition):
        run = json.loads(text)
        if any("phase" in attempt for attempt in run["attempts"]):
            run["attempts"] = [_attempt(old, run) for old in run["attempts"]]
        else:
            found = _rows(database, "leases", "name, document", "holder = ?", run["id"])
            leases = {name: json.loads(document) for name, document in found}
            run["attempts"] = [each | {"lease": leases[each["lease"]]} for each in run["attempts"]]
        yield converted(run, version)


def converted(work: Document, version: int = 4) -> Document:
    """Return a run or batch in today's format, with its release for as long as it needs that."""
    spec = work["spec"]
    spec["gpu_filter"] = spec.pop("wish")
    known = {"options": {"checkpoint_dir": spec["results"].get("checkpoint_dir")}}
    spec["invocation"] = spec.get("invocation") or known
    is_kept = any(attempt["lease"]["state"] == "kept" for attempt in work.get("attempts", ()))
    release = "b1f3a66" if version == 1 else "af05d1d"
    return work | {"release": release if work["state"] != "ended" or is_kept else None}


def _unsettled(kind: str) -> str:
    return f"id NOT IN (SELECT id FROM {kind}_records WHERE {_RELEASE} IS NULL)"


def _rows(database: sqlite3.Connection, table: str, columns: str, where: str, *values: str) -> Any:
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
        return []
    return database.execute(f"SELECT {columns} FROM {table} WHERE {where}", values).fetchall()


def _put(database: sqlite3.Connection, table: str, item: Document, *keys: str, **more: Any) -> None:
    """Store a row, unless it is there already: a store that is only read must not need room."""
    fields = {key: item[key] for key in keys} | more | {"document": json.dumps(item)}
    columns, marks, row = ", ".join(fields), ", ".join("?" * len(fields)), [*fields.values()]
    if not _rows(database, table, "1", f"({columns}) IS ({marks})", *row):
        database.execute(f"INSERT OR REPLACE INTO {table} ({columns}) VALUES ({marks})", row)


def _attempt(old: Document, run: Document) -> Document:
    return {key: old[key] for key in _SAME_IN_ATTEMPT} | {
        "lease": _lease(old, run),
        "stage": old["phase"] if old["phase"] in _STAGES else "working",
        "job": _job(old),
        "results": _results(old, has_volume=bool(run["spec"]["terms"]["volume"])),
    }


def _lease(old: Document, run: Document) -> Document:
    return {key: old[key] for key in _SAME_IN_LEASE} | {
        "pod_id": old["pod"],
        "holder": run["id"],
        "endpoint": run["spec"]["endpoint"],
        "state": _LEASE_STATES.get(old["phase"], old["phase"]),
        "starts_left": int(old["may_revive"]),
        "create_error": old["message"] if old["phase"] == "creating" else "",
        "late_pod_until": old["twin_until"],
        "meter": {
            "price": old["price"],
            "running_since": old["billing_since"],
            "earlier_seconds": old["billed_before"],
            "stopped_at": old.get("billed_until", 0),
        },
    }


def _job(old: Document) -> dict[str, Any]:
    started, code = old["job_started"], old["job_exit_code"]
    if started is None:
        return {"kind": "not-started"}
    if code is not None:
        kind = "exited" if old["reason"] in (None, "finished", "rejected") else "killed"
        return {"kind": kind, "started": started, "code": code}
    kind = "running" if old["phase"] == "working" else "unknown"
    return {"kind": "interrupted" if old["seen_unfinished"] else kind, "started": started}


def _results(old: Document, *, has_volume: bool) -> str:
    if old["phase"] == "keeping" and old["keep_until"] is not None:
        return "reopened" if old["collected"] else "pending"
    if old["collected"]:
        return "home"
    if old["job_started"] is None:
        return "none"
    if old["phase"] not in ("deleting", "done"):
        return "pending"
    return "durable" if has_volume else "discarded" if old["reason"] == "cancelled" else "lost"
