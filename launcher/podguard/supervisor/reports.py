"""The report of a run or a batch: the document that `--report`, `--json` and `--notify` share."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from podguard_entrypoint import web
from podguard_entrypoint.gate.rules.speed import tflops_in
from podguard_entrypoint.protocol.messages import Usage

from .. import providers
from ..model.attempt import Attempt
from ..model.batch import Batch
from ..model.outcome import Conclusion, Outcome
from ..model.run import Run, RunState
from ..system.units import counted
from .decisions import retry_could_help


def report_of(run: Run, now: float) -> dict[str, Any]:
    conclusion = None if run.state is RunState.ACTIVE else run.conclusion
    last = run.last_rented
    return {
        "schema": 1,
        "id": run.id,
        "name": run.request.name,
        "command": list(run.plan.task.command),
        "created": iso_time(run.created),
        "started": iso_time(run.started),
        "ended": iso_time(run.ended),
        "kept_until": iso_time(run.kept.lease.kept_until if run.kept else None),
        "outcome": conclusion.outcome if conclusion else "running",
        "exit_code": conclusion and conclusion.exit_code,
        "job_exit_code": last and last.job_exit_code,
        "message": conclusion and conclusion.message,
        "provider": run.endpoint.name,
        "simulated": providers.is_simulated(run.plan.endpoint),
        "schedule": run.request.schedule,
        "batch": run.batch,
        "settings": run.plan.job.settings if run.plan.job else {},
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
    if run.plan.results.report:
        Path(run.plan.results.report).write_text(json.dumps(report_of(run, now), indent=2) + "\n")


def post_report(run: Run, now: float) -> bool:
    """Return False only if there was someone to tell and that failed. A batch posts its own."""
    url, is_in_time = run.request.notify, now < (run.plan.retried_until or 0)
    is_curable = run.conclusion and retry_could_help(run.conclusion)
    if run.batch or not url or (is_in_time and is_curable):
        return True
    report = report_of(run, now)
    return web.notify(url, _summary(run, report), report)


def post_alert(run: Run, now: float, kind: str, text: str) -> bool:
    """Post the report of a run that goes on. Return False only if that was tried and failed."""
    url, report = run.request.notify, report_of(run, now) | {"alert": kind}
    return not url or web.notify(url, f"{_title(run)}: {text}", report)


def iso_time(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds") if seconds else None


def post_report_of_batch(batch: Batch, runs: Sequence[Run], now: float) -> bool:
    url, report = batch.request.notify, report_of_batch(batch, runs, now)
    return not url or web.notify(url, _summary(batch, report), report)


def _title(work: Run | Batch) -> str:
    label = work.request.name or work.request.schedule
    kind, name = (
        "batch" if isinstance(work, Batch) else "run",
        f"{label} ({work.id})" if label else work.id,
    )
    is_simulated = providers.is_simulated(work.plan.endpoint)
    return f"podguard {kind} {name} (simulated)" if is_simulated else f"podguard {kind} {name}"


def _summary(work: Run | Batch, report: dict[str, Any]) -> str:
    return f"{_title(work)}: {report['outcome']}, ${report['cost_usd']:.2f}. {report['message']}"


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
        "billed_seconds": round(attempt.billed_seconds(now)),
        "idle_seconds": round(attempt.idle_seconds(now)),
        "kept_by": attempt.taken_from,
        "cost_usd": round(attempt.cost(now), 6),
        "traffic_usd": round(attempt.traffic_cost, 6),
        "machine": _machine(attempt),
        "usage": _usage(attempt.usage) if attempt.usage else None,
    }


def _machine(attempt: Attempt) -> dict[str, Any] | None:
    first = attempt.first_gate
    if not first or first.survey.cpus is None:
        return None
    healths = [gpu.health for gpu in first.survey.gpus]
    rates = ((each.host, each.bytes_per_second) for each in first.downloads)
    return {
        "ram_bytes": first.survey.ram,
        "cpus": first.survey.cpus,
        "download_bytes_per_second": {
            host: round(rate) for host, rate in rates if rate is not None
        },
        "power_limit_watts": [health.power_limit for health in healths],
        "pcie_width": [health.pcie_width for health in healths],
        "tflops": tflops_in((attempt.gate or first).findings),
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


NOT_STARTED = "not-started"
_OF_A_JOB = ("id", "settings", "outcome", "exit_code", "message", "cost_usd", "results")


def report_of_batch(batch: Batch, runs: Sequence[Run], now: float) -> dict[str, Any]:
    conclusion = None if batch.state is RunState.ACTIVE else batch.conclusion
    reports = {run.id: report_of(run, now) for run in runs}
    unstarted = {"outcome": NOT_STARTED, "cost_usd": 0}
    jobs = (
        reports.get(batch.job_id(number), unstarted | {"settings": settings})
        for number, settings in enumerate(batch.variations.settings(), 1)
    )
    return {
        "schema": 1,
        "id": batch.id,
        "name": batch.request.name,
        "command": list(batch.command),
        "created": iso_time(batch.created),
        "ended": iso_time(batch.ended),
        "outcome": conclusion.outcome if conclusion else "running",
        "exit_code": conclusion and conclusion.exit_code,
        "message": conclusion and conclusion.message,
        "simulated": providers.is_simulated(batch.endpoint),
        "results": batch.results,
        "cost_usd": round(sum(run.cost(now) for run in runs), 6),
        "warnings": list(batch.warnings),
        "jobs": [{key: job.get(key) for key in _OF_A_JOB} for job in jobs],
    }


def conclusion_of(batch: Batch, runs: Sequence[Run]) -> Conclusion:
    """Return how a batch ends: as its reason to stop, or else as its first job that failed."""
    ends = [run.conclusion for run in sorted(runs, key=lambda run: run.id) if run.conclusion]
    counts = Counter[str](end.outcome for end in ends)
    count = batch.variations.count
    if counts[Outcome.SUCCEEDED] == count:
        return Conclusion.of(Outcome.SUCCEEDED, f"{counted(count, 'job')} succeeded.")
    counts[NOT_STARTED] = count - len(runs)
    tally = ", ".join(f"{n} {word.replace('-', ' ')}" for word, n in counts.most_common() if n)
    summary = f"Of {counted(count, 'job')}: {tally}."
    if batch.stopped:
        return batch.stopped.adding(summary)
    first = next(end for end in ends if end.exit_code)
    outcome = first.outcome if first.outcome is Outcome.OVER_BUDGET else Outcome.FAILED
    return Conclusion(outcome, first.exit_code, summary)
