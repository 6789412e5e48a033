"""A run's report: the document that `--report`, `--json` and `--notify` share."""

from __future__ import annotations

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from podguard_entrypoint import web
from podguard_entrypoint.agent.protocol import Usage
from podguard_entrypoint.report import report_from_json
from podguard_entrypoint.rules.performance import tflops_in

from .. import providers
from ..records.attempt import Attempt
from ..records.run import Run, RunState
from .next_step import retry_could_help


def report_of(run: Run, now: float) -> dict[str, Any]:
    conclusion = None if run.state is RunState.ACTIVE else run.conclusion
    last = run.last_rented
    return {
        "schema": 1,
        "id": run.id,
        "name": run.spec.name,
        "command": list(run.spec.task.command),
        "created": iso_time(run.created),
        "started": iso_time(run.started),
        "ended": iso_time(run.ended),
        "kept_until": iso_time(run.kept.lease.kept_until if run.kept else None),
        "outcome": conclusion.outcome if conclusion else "running",
        "exit_code": conclusion and conclusion.exit_code,
        "job_exit_code": last and last.job_exit_code,
        "message": conclusion and conclusion.message,
        "provider": run.endpoint.name,
        "simulated": providers.is_simulated(run.spec.endpoint),
        "schedule": run.spec.schedule,
        "batch": run.batch,
        "settings": run.spec.job.settings if run.spec.job else {},
        "results": run.results,
        "cost_usd": round(run.cost(now), 6),
        "interruptions": run.interruptions,
        "warnings": list(run.warnings),
        "advice": run.advice or None,
        "left_behind": [{"path": path, "bytes": n} for path, n in run.left_behind.items()],
        "caches": [{"path": path, "bytes": n} for path, n in run.caches.items()],
        "installed": (last and last.installed) or {},
        "attempts": [_attempt(attempt, now) for attempt in run.rented],
    }


def write_report(run: Run, now: float) -> None:
    if run.spec.results.report:
        Path(run.spec.results.report).write_text(json.dumps(report_of(run, now), indent=2) + "\n")


def post_report(run: Run, now: float) -> bool:
    """Return False only if there was someone to tell and that failed. A batch posts its own."""
    results = run.spec.results
    is_in_time = results.retry_if_ended_by is None or now < results.retry_if_ended_by
    is_curable = run.conclusion and retry_could_help(run.conclusion)
    if run.batch or not results.notify or (results.retry_follows and is_in_time and is_curable):
        return True
    return web.notify(results.notify, _summary(run, now), report_of(run, now))


def post_alert(run: Run, now: float, kind: str, text: str) -> bool:
    """Post the report of a run that goes on. Return False only if that was tried and failed."""
    url, report = run.spec.results.notify, report_of(run, now) | {"alert": kind}
    return not url or web.notify(url, f"{_title(run)}: {text}", report)


def iso_time(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None


def _title(run: Run) -> str:
    label = run.spec.name or run.spec.schedule
    name = f"{label} ({run.id})" if label else run.id
    return f"podguard run {name}{' (simulated)' * providers.is_simulated(run.spec.endpoint)}"


def _summary(run: Run, now: float) -> str:
    report = report_of(run, now)
    return f"{_title(run)}: {report['outcome']}, ${run.cost(now):.2f}. {report['message']}"


def _attempt(attempt: Attempt, now: float) -> dict[str, Any]:
    lease = attempt.lease
    return {
        "pod": lease.pod_id,
        "provider": lease.endpoint.name,
        "gpu": lease.offer.gpu,
        "blame": attempt.blame,
        "reason": attempt.reason,
        "message": attempt.message,
        "spot": lease.offer.bid is not None,
        "billed_seconds": round(lease.meter.seconds(now)),
        "idle_seconds": round(lease.idle_seconds(now)),
        "kept_by": lease.taken_from,
        "cost_usd": round(lease.cost(now), 6),
        "traffic_usd": round(lease.traffic_cost, 6),
        "machine": _machine(attempt),
        "usage": _usage(used) if (used := attempt.used) else None,
    }


def _machine(attempt: Attempt) -> dict[str, Any] | None:
    first = attempt.first_gate
    if not first or "_cpus" not in first:
        return None
    healths = [gpu["_health"] for gpu in first["gpus"]]
    rates = ((row["host"], row["bytes_per_second"]) for row in first.get("_downloads", ()))
    return {
        "ram_bytes": first["_ram_bytes"],
        "cpus": first["_cpus"],
        "download_bytes_per_second": {
            host: round(rate) for host, rate in rates if rate is not None
        },
        "power_limit_watts": [health["power_limit"] for health in healths],
        "pcie_width": [health["pcie_width"] for health in healths],
        "tflops": tflops_in(report_from_json(attempt.gate or first).findings),
    }


def _usage(used: Usage) -> dict[str, Any]:
    figures = {
        "gpu_percent": used.gpu_percent,
        "gpu_memory_bytes": used.gpu_memory,
        "watts": used.watts,
        "cpus": used.cpus,
        "ram_bytes": used.ram,
        "disk_free_bytes": used.disk_free,
        "gpu_idle_seconds": used.gpu_idle_for,
        "mean_gpu_percent": used.mean_gpu_percent,
        "mean_watts": used.mean_watts,
        "mean_cpus": used.mean_cpus,
        "peak_gpu_memory_bytes": used.peak_gpu_memory,
        "peak_ram_bytes": used.peak_ram,
        "ecc_errors": used.new_ecc_errors,
    }
    return {name: figure and round(figure, 2) for name, figure in figures.items()}
