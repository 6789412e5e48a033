"""The lines with which a run or a batch ends."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from podguard_entrypoint import durations

from ... import providers
from ...model.attempt import Attempt, Reason
from ...model.batch import Batch
from ...model.lease import Lease
from ...model.outcome import Outcome
from ...model.run import Run, RunState
from ...system.text import plain
from ...system.units import at_price, counted, dollars, size
from .console import paint, table

_MOST_NAMED = 5
_EXPLAIN_THEMSELVES = (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.CANCELLED)


def closing_words(run: Run) -> str:
    now, stream = time.time(), sys.stderr
    attempts, leases = run.rented, [attempt.lease for attempt in run.rented]
    columns = {
        "#": [str(number) for number, _ in enumerate(leases, 1)],
        "GPU": [lease.offer.gpu + (" (spot)" if lease.offer.bid else "") for lease in leases],
    }
    if run.plan.other_endpoints:
        columns["PROVIDER"] = [lease.endpoint.name for lease in leases]
    columns["POD"] = [*map(_place, leases)]
    columns["RESULT"] = [_result(attempt) for attempt in attempts]
    figures = {"SECONDS": [f"{attempt.billed_seconds(now):.0f}" for attempt in attempts]}
    if any(attempt.traffic_cost for attempt in attempts):
        figures["RENT"] = [dollars(attempt.rent(now)) for attempt in attempts]
        figures["TRAFFIC"] = [dollars(attempt.traffic_cost) for attempt in attempts]
    figures["COST"] = [dollars(attempt.cost(now)) for attempt in attempts]
    right = tuple(range(len(columns), len(columns) + len(figures)))
    rows = zip(*columns.values(), *figures.values(), strict=True)
    lines = ["", table([*columns, *figures], rows, stream, right=right)] if leases else []
    lines += filter(None, [_summary(run), run.advice])
    lines += [*_verdict("Run", run, run.cost(now)), *_kept(run, now)]
    return "\n".join([*lines, *(paint(text, "yellow", stream) for text in closing_warnings(run))])


def closing_words_of_batch(batch: Batch, runs: Sequence[Run]) -> str:
    now, stream = time.time(), sys.stderr
    unsuccessful = {
        run.id: [run.conclusion.message]
        for run in runs
        if run.conclusion and run.conclusion.outcome not in _EXPLAIN_THEMSELVES
    }
    return "\n".join(
        [
            *("", jobs_table(batch, runs, {}, now, stream)),
            *_by_text(unsuccessful),
            *filter(None, (run.advice for run in runs)),
            *_verdict("Batch", batch, sum(run.cost(now) for run in runs)),
            *(line for run in runs if batch.state is RunState.ENDED for line in _kept(run, now)),
            *(paint(text, "yellow", stream) for text in warnings_of_batch(batch, runs)),
        ]
    )


def jobs_table(
    batch: Batch, runs: Sequence[Run], statuses: dict[str, str], now: float, stream: IO[str]
) -> str:
    """Return each job's settings, result, cost and folder. `statuses` go in place of results."""
    by_id, rows = {run.id: run for run in runs}, []
    for number, settings in enumerate(batch.variations.settings(), 1):
        values = [*map(plain, settings.values())]
        if run := by_id.get(batch.job_id(number)):
            result = statuses.get(run.id) or _result_of_job(run)
            rows.append(
                [run.id, *values, result, dollars(run.cost(now)), relative_path(run.results)]
            )
        else:
            rows.append([batch.job_id(number), *values, "not started", "", ""])
    headers = ["JOB", *batch.variations.values, "RESULT", "COST", "RESULTS"]
    return table(headers, rows, stream, right=(len(headers) - 2,))


def warnings_of_batch(batch: Batch, runs: Sequence[Run]) -> list[str]:
    return [*batch.warnings, *_by_text({run.id: closing_warnings(run) for run in runs})]


def relative_path(place: str | None) -> str:
    """Return a place as seen from the current folder, if it lies below that."""
    path, here = Path(place or ""), Path.cwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else place or ""


def closing_warnings(run: Run) -> list[str]:
    left = ", ".join(f"{path} ({size(count)})" for path, count in run.left_behind.items())
    if not left:
        return list(run.warnings)
    return [*run.warnings, f"The job also made these, which were not copied: {left}."]


def _by_text(texts: dict[str, list[str]]) -> Iterator[str]:
    """Yield each text once, after the jobs that it is about."""
    jobs = defaultdict(list)
    for run_id, of_the_job in texts.items():
        for text in of_the_job:
            jobs[text].append(run_id.rpartition("-")[2])
    for text, numbers in jobs.items():
        named = f"{'Jobs' if len(numbers) > 1 else 'Job'} {', '.join(sorted(numbers))}"
        yield f"{named if len(numbers) <= _MOST_NAMED else counted(len(numbers), 'job')}: {text}"


def _verdict(kind: str, work: Run | Batch, cost: float) -> Iterator[str]:
    if conclusion := work.conclusion:
        money = "simulated cost" if providers.is_simulated(work.plan.endpoint) else "estimated cost"
        verdict = f"{kind} {work.id}: {conclusion.outcome}; {money} {dollars(cost)}."
        yield paint(verdict, "red" if conclusion.exit_code else "green", sys.stderr)
        if conclusion.exit_code:
            yield conclusion.message


def _kept(run: Run, now: float) -> Iterator[str]:
    if run.kept:
        lease = run.kept.lease
        yield (
            f"The pod waits {durations.show(max((lease.kept_until or now) - now, 0))} for this "
            f"project's next run{at_price(lease.price)}. "
            f"`podguard cancel {run.batch or run.id}` deletes it."
        )


def _result_of_job(run: Run) -> str:
    if run.conclusion is None:
        return "running"
    outcome, code = run.conclusion.outcome, run.conclusion.exit_code
    return f"exit {code}" if outcome is Outcome.FAILED else outcome


def _summary(run: Run) -> str | None:
    """Say what the job has used, if it ran long enough to be sampled."""
    last = run.last_rented
    if last is None or (used := last.usage) is None:
        return None
    count, parts = run.plan.terms.gpu_count, []
    if used.gpus_used is not None and used.gpus_used < count > 1:
        parts.append(f"{used.gpus_used} of {count} GPUs")
    if used.mean_gpu_percent is not None:
        watts = f" at {used.mean_watts:.0f} W" if used.mean_watts else ""
        parts.append(f"{used.mean_gpu_percent:.0f}% of the GPU time{watts}")
    if used.peak_gpu_memory:
        parts.append(f"up to {size(used.peak_gpu_memory)} of VRAM")
    if used.mean_cpus is not None:
        parts.append(f"{used.mean_cpus:.1f} CPUs")
    if used.peak_ram:
        parts.append(f"up to {size(used.peak_ram)} of RAM")
    return f"The job used {', '.join(parts)}." if parts else None


def _place(lease: Lease) -> str:
    """On a user's machines, the host or the nodes say more than the pod's name."""
    is_a_machine = providers.capabilities(lease.endpoint).is_a_machine
    return (is_a_machine and (lease.offer.machine or lease.region)) or str(lease.pod_id)


def _result(attempt: Attempt) -> str:
    if attempt.reason is Reason.FINISHED:
        return f"exit {attempt.job_exit_code}" if attempt.job_exit_code else "succeeded"
    if attempt.reason is Reason.REJECTED:
        return f"rejected ({attempt.blame})"
    return attempt.reason or attempt.phase
