"""Brings the runs of earlier releases into today's tables, once.

Those releases' own tables stay untouched for as long as they have unfinished work, so that the
release which began it can finish it. Until then, such a run is read anew whenever the store opens.
"""

from __future__ import annotations

import json
import re
import sqlite3
from collections.abc import Iterator
from typing import Any

from podguard_entrypoint import versions

from ..system.documents import Document

VERSION = 5
_TABLES = (
    """run_records (
           id TEXT PRIMARY KEY, created REAL, state TEXT, schedule TEXT, leases TEXT,
           document TEXT, activity TEXT,
           cancel_signal INT, cancel_count INT DEFAULT 0, discard INT DEFAULT 0)""",
    """batch_records (
           id TEXT PRIMARY KEY, created REAL, state TEXT, document TEXT,
           activity TEXT, cancel_signal INT, cancel_count INT DEFAULT 0, discard INT DEFAULT 0)""",
    "lease_records (name TEXT PRIMARY KEY, holder TEXT, payer TEXT, state TEXT, document TEXT)",
    "events (number INTEGER PRIMARY KEY, run TEXT, document TEXT)",
    "limit_changes (number INTEGER PRIMARY KEY, work TEXT, document TEXT)",
    "faulty_machines (url TEXT, machine TEXT, until REAL, PRIMARY KEY (url, machine))",
    "poor_machines (url TEXT, machine TEXT, until REAL, PRIMARY KEY (url, machine))",
)
_INDEXES = (
    "run_records_by_state ON run_records (state, created)",
    "run_records_by_schedule ON run_records (schedule, created)",
    "lease_records_by_holder ON lease_records (holder, state)",
    "events_by_run ON events (run, number)",
)
_OLD_TABLES = ("runs", "leases", "batches")
_RELEASE = "json_extract(document, '$.release')"
_OF_ONE_POD = "name = ?1 OR name GLOB ?1 || '+*'"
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
        _put_run(database, run)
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
            run["attempts"] = [_from_version_1(old, run) for old in run["attempts"]]
        else:
            for attempt in run["attempts"]:
                pod_name = attempt["lease"].partition("+")[0]
                found = _rows(database, "leases", "document", _OF_ONE_POD, pod_name)
                leases = {each["name"]: each for each in (json.loads(text) for (text,) in found)}
                attempt["lease"], attempt["leases"] = leases[attempt["lease"]], [*leases.values()]
        yield converted(run, version)


def converted(work: Document, version: int = 4) -> Document:
    """Return a run or batch in today's format, with its release for as long as it needs that."""
    work["plan"] = _plan(work.pop("spec"))
    is_kept = any(attempt["lease"]["state"] == "kept" for attempt in work.get("attempts", ()))
    if "attempts" in work:
        work["attempts"] = [_from_version_4(each, work["id"]) for each in work["attempts"]]
    for attempt in work.get("attempts", ()):
        until = attempt.pop("keep_until")
        attempt["open_since"] = until and until - work["plan"]["request"]["keep_on_failure"]
    release = "b1f3a66" if version == 1 else "af05d1d"
    return work | {"release": release if work["state"] != "ended" or is_kept else None}


def _plan(spec: Document) -> Document:
    limits, results, task = spec["limits"], spec["results"], spec["task"]
    asked = spec.get("invocation") or {"options": {"checkpoint_dir": results.get("checkpoint_dir")}}
    given = (f"{name}=<secret {name}>" for name in asked.get("variables", ()))
    request = {
        **asked["options"],
        **limits,
        "timeout": asked["options"].get("timeout"),
        **{name: asked[name] for name in ("folder", "script", "arguments") if name in asked},
        "env": [*asked["options"].get("env", ()), *given],
        "name": spec.get("name"),
        "schedule": spec.get("schedule"),
        "resume": spec.get("resumes"),
        "restartable": results["restartable"],
        "notify": results["notify"] or ("" if asked.get("had_notify") else None),
    }
    if spec.get("job"):  # whose pod only waited for the batch's next job
        request["keep"] = asked["options"].get("keep") or 0
    if buckets := spec.get("buckets"):
        buckets["keys"]["access"] = buckets["keys"]["access"] or None
    stale = ("wish", "limits", "invocation")
    return {name: value for name, value in spec.items() if name not in stale} | {
        "request": request,
        "gpu_filter": spec["wish"],
        "software": spec["software"] | {"build": spec["software"]["build_json"]},
        "task": task | {name: task.get(name) or None for name in ("install", "fingerprints")},
        "timeout": limits["timeout"],
    }


def _from_version_4(attempt: Document, run_id: str) -> Document:
    """There, each run had a lease of its own on a pod that it had taken from another."""
    own = attempt["lease"]
    in_turn = sorted(attempt.pop("leases", [own]), key=lambda lease: lease["began"])
    first, last = in_turn[0], in_turn[-1]
    is_idle = last["state"] in ("kept", "passed-on")
    lease = last | {
        "name": own["name"].partition("+")[0],
        "holder": None if is_idle else last["holder"],
        "state": "gone" if last["state"] == "passed-on" else last["state"],
        "offer": first["offer"],
        "price": last["meter"]["price"],
        "bill": [charge for each in in_turn for charge in _charges(each)],
        "revision": 0,
    }
    return attempt | {
        "run": run_id,
        "lease": lease,
        "starts_left": own["starts_left"],
        "taken_from": own.get("taken_from"),
        **{name: _report(attempt[name]) for name in ("first_gate", "gate") if attempt[name]},
    }


def _charges(lease: Document) -> list[Document]:
    meter, spans = lease["meter"], []
    if meter["earlier_seconds"]:
        until = meter["stopped_at"] or lease["began"] + meter["earlier_seconds"]
        until = min(until, meter.get("ends_by") or until)  # its end may have been noticed late
        spans.append({"since": until - meter["earlier_seconds"], "until": until})
    if meter["running_since"]:
        spans.append({"since": meter["running_since"], "ends_by": meter.get("ends_by")})
    if spans and (kept_since := lease.get("kept_since")):
        last = spans.pop()
        spans += [last | {"until": kept_since}, last | {"since": kept_since, "is_idle": True}]
    for span in spans[:1]:
        span.update({name: meter.get(name, 0) for name in ("downloaded_gb", "uploaded_gb")})
    return [span | {"run": lease["holder"]} for span in spans]


def _report(gate: Document) -> Document:
    gpus = [
        gpu
        | {"memory": gpu["memory_bytes"], "mig": gpu.get("_mig"), "health": gpu.get("_health", {})}
        for gpu in gate.get("gpus", ())
    ]
    driver = gate.get("driver", {})
    survey = {
        "gpus": gpus,
        "driver": driver | {"cuda": versions.parse(driver.get("cuda"))},
        "build": gate.get("_build", {}),
        "ram": gate.get("_ram_bytes"),
        "cpus": gate.get("_cpus"),
    }
    for finding in (each for each in gate["findings"] if each["check"] == "speed"):
        finding["figures"] = [
            *map(float, re.findall(r"[\d.]+(?:e[+-]\d+)?", finding["found"] or ""))
        ]
    shared = {name: gate[name] for name in ("verdict", "blame", "findings")}
    return shared | {"survey": survey, "downloads": gate.get("_downloads", ())}


def _put_run(database: sqlite3.Connection, run: Document) -> None:
    for attempt in run["attempts"]:
        lease, attempt["lease"] = attempt["lease"], attempt["lease"]["name"]
        payer = lease["holder"] or lease["bill"][-1]["run"]
        if payer == run["id"] or not _rows(
            database, "lease_records", "1", "name = ?", lease["name"]
        ):
            _put(database, "lease_records", lease, "name", "holder", "state", payer=payer)
    names = json.dumps([attempt["lease"] for attempt in run["attempts"]])
    schedule = run["plan"]["request"]["schedule"]
    _put(database, "run_records", run, "id", "created", "state", schedule=schedule, leases=names)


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


def _from_version_1(old: Document, run: Document) -> Document:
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


def _job(old: Document) -> Document:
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
