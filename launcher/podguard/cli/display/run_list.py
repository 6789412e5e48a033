"""Runs and batches as `podguard ps` shows them."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import IO, Any

from podguard_entrypoint import durations

from ... import providers
from ...model.batch import Batch
from ...model.run import Run
from ...model.store import Store
from ...service import runs as service
from ...service import watchers
from ...service.account import ListedPod
from ...supervisor import alerts
from ...supervisor.emergency import Swept
from ...supervisor.reports import report_of
from ...system.units import counted, dollars
from .console import table
from .summary import jobs_table, relative_path

_HEADERS = (
    *("RUN", "NAME", "STATUS", "PROVIDER", "GPU", "USE"),
    *("CREATED", "ENDED", "COST", "RESULTS", "COMMAND"),
)
_ONLY_IF_USED = ("NAME", "USE", "ENDED", "RESULTS")
_GIVE_WAY = ("RESULTS", "COMMAND", "USE", "PROVIDER", "ENDED", "CREATED", "GPU")
_LONGEST_COMMAND = 60


def as_json(store: Store, runs: list[Run], batches: list[Batch], now: float) -> dict[str, Any]:
    return {
        "runs": [
            report_of(run, now)
            | {"status": service.status_of(store, run), "state": service.state_of(run)}
            for run in runs
        ],
        "batches": [
            watchers.report(store, batch)
            | {
                "status": service.status_of_batch(store, batch),
                "state": service.state_of_batch(batch),
            }
            for batch in batches
        ],
    }


def totals(runs: list[Run], now: float) -> dict[str, float]:
    simulated = sum(run.cost(now) for run in runs if providers.is_simulated(run.plan.endpoint))
    real = sum(run.cost(now) for run in runs if not providers.is_simulated(run.plan.endpoint))
    return {"cost_usd": round(real, 6), "simulated_cost_usd": round(simulated, 6)}


def total_in_words(runs: list[Run], now: float) -> str:
    real, simulated = totals(runs, now).values()
    also = f", and {dollars(simulated)} in the simulator" if simulated else ""
    return f"{counted(len(runs), 'run')}; estimated cost {dollars(real)}{also}."


def as_a_table(
    store: Store, runs: list[Run], batches: list[Batch], now: float, stream: IO[str]
) -> str:
    """Return a row for each, the latest first. A batch stands for its jobs that are over."""
    of_batches = {batch.id for batch in batches}
    shown = (r for r in runs if r.batch not in of_batches or r.ended is None or r.kept)
    everything: list[Run | Batch] = [*shown, *batches]
    rows = [_row(store, each, now) for each in sorted(everything, key=lambda each: -each.created)]
    headers = [h for h in _HEADERS if h not in _ONLY_IF_USED or any(row.get(h) for row in rows)]
    cells = ([row.get(header, "") for header in headers] for row in rows)
    return table(headers, cells, stream, right=(headers.index("COST"),), give_way=_GIVE_WAY)


def jobs_as_a_table(
    store: Store, batch: Batch, runs: list[Run], now: float, stream: IO[str]
) -> str:
    statuses = {run.id: service.status_of(store, run) for run in runs if run.ended is None}
    status, cost = service.status_of_batch(store, batch), sum(run.cost(now) for run in runs)
    summary = f"Batch {batch.id}: {status}; {dollars(cost)}."
    return f"{jobs_table(batch, runs, statuses, now, stream)}\n{summary}"


def _row(store: Store, each: Run | Batch, now: float) -> dict[str, str]:
    def ago(moment: float | None) -> str:
        return f"{durations.show(max(now - moment, 0))} ago" if moment else ""

    common = {
        "RUN": each.id,
        "NAME": each.request.name or "",
        "PROVIDER": each.endpoint.name,
        "CREATED": ago(each.created),
        "ENDED": ago(each.ended),
        "RESULTS": relative_path(each.results),
    }
    if isinstance(each, Batch):
        return common | {
            "STATUS": service.status_of_batch(store, each),
            "COST": dollars(sum(run.cost(now) for run in store.jobs_of(each.id))),
            "COMMAND": _shortened(each.command),
        }
    return common | {
        "NAME": (store.batch(each.batch) or each).request.name or "",
        "STATUS": service.status_of(store, each),
        "GPU": each.last_rented.lease.offer.gpu if each.last_rented else "",
        "USE": _use(each),
        "COST": dollars(each.cost(now)),
        "COMMAND": "(dev pod)" if each.request.is_dev else _shortened(each.plan.task.command),
    }


def _use(run: Run) -> str:
    attempt = run.current
    used = attempt.usage if attempt and service.state_of(run) == "running" else None
    return alerts.at_the_moment(used, briefly=True) if used else ""


def _shortened(command: Sequence[str]) -> str:
    """Shorten a long command in its middle, since runs tend to differ in their last arguments."""
    text, half = " ".join(shlex.join(command).split()), _LONGEST_COMMAND // 2
    return text if len(text) <= _LONGEST_COMMAND else f"{text[: half - 3]}...{text[-half:]}"


def swept_as_a_table(swept: Sequence[Swept], stream: IO[str], *, dry_run: bool) -> str:
    would = "would be " if dry_run else ""
    columns = {"POD": [s.pod or "" for s in swept], "RUN": [s.run or "" for s in swept]}
    listed = [each if isinstance(each, ListedPod) else None for each in swept]
    if any(listed):
        columns["PROVIDER"] = [each.provider if each else "" for each in listed]
        ages = (each.age_seconds if each else None for each in listed)
        columns["AGE"] = ["" if age is None else durations.show(age) for age in ages]
        prices = (each and each.price_usd_per_hour for each in listed)
        columns["$/H"] = [f"{price:.2f}" if price else "" for price in prices]
        costs = (each.cost_usd if each else None for each in listed)
        columns["COST"] = ["" if cost is None else dollars(cost) for cost in costs]
    columns["ACTION"] = [would + each.action for each in swept]
    columns["WHY"] = [each.message for each in swept]
    rows = zip(*columns.values(), strict=True)
    return table(list(columns), rows, stream) if swept else "Nothing to sweep."
