"""What a host that works lacks of what was paid for, going by the gates' measurements."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from podguard_entrypoint.gate.facts import DownloadSource, Rate
from podguard_entrypoint.gate.probes import download_rate
from podguard_entrypoint.gate.report import Finding, Report

from ..job.checks.models import hub_from_home
from ..job.resolution.indexes import without_logins
from ..model.offer import SHARE_OF_NOMINAL_RAM
from ..model.plan import Plan
from ..system import transport
from ..system.units import size

_SHARE_OF_NOMINAL_CPUS = 0.8  # providers keep a part of each share for themselves
_SLOW_FOR_ANYONE = 5e6


class Shortfall(NamedTuple):
    message: str
    is_host_fault: bool = True
    """False if another host might do no better."""
    matters_to_others: bool = True
    """Whether other runs should shun the host too."""
    worth: float = math.inf
    """The most that a better host may cost, as a multiple of this one's price."""


def shortfalls_in(gate: Report, plan: Plan) -> Iterator[Shortfall]:
    terms, ram, cpus = plan.terms, gate.survey.ram, gate.survey.cpus
    yield from shortfalls_of_gpus(gate.findings, plan, 0)
    if ram and ram < terms.min_ram_gb * 1e9 * SHARE_OF_NOMINAL_RAM:
        message = f"The pod has {size(ram)} of RAM, and --min-ram asks for {terms.min_ram_gb:g} GB."
        yield Shortfall(message, matters_to_others=False)
    if cpus and cpus < terms.min_cpus * _SHARE_OF_NOMINAL_CPUS:
        message = f"The pod has {cpus:.3g} CPUs, and --min-cpus asks for {terms.min_cpus}."
        yield Shortfall(message, matters_to_others=False)
    for source, rate in zip(plan.task.sources, gate.downloads, strict=False):
        if shortfall := _of_a_download(source, rate, plan):
            yield shortfall


def shortfalls_of_gpus(findings: Iterable[Finding], plan: Plan, start_up: float) -> list[Shortfall]:
    """Return the worst of what makes the GPUs poor. `start_up` is the time that a move repeats."""
    poor = [finding for finding in findings if finding.is_poor]
    if not poor:
        return []
    worst = min(poor, key=lambda finding: finding.share_of_speed or math.inf)
    checks = [finding.check for finding in poor]
    if "throttling" in checks:
        checks.append("speed")  # which the load would go on to find
    message = f"{worst.message} --allow {','.join(dict.fromkeys(checks))} accepts that."
    if not worst.share_of_speed:
        return [Shortfall(message)]
    time_here = plan.planned_time
    return [Shortfall(message, worth=time_here / (time_here * worst.share_of_speed + start_up))]


def _of_a_download(source: DownloadSource, rate: Rate, plan: Plan) -> Shortfall | None:
    """Judge a measurement. The source may be at fault and not the host, so try it from here.

    The public index and the hub are taken to be fast, since our own line may not be.
    """
    floor, url = plan.terms.min_download * 1e6, _url_from_home(source, plan)
    if rate.unreachable:
        message = f"The pod cannot reach {rate.host} ({rate.unreachable})."
    elif rate.bytes_per_second is not None and rate.bytes_per_second < floor:
        message = (
            f"The pod downloads from {rate.host} at {size(rate.bytes_per_second)}/s, "
            f"and --min-download asks for {size(floor)}/s."
        )
    else:
        return None
    excuse = None
    if rate.host != urlsplit(url).hostname:
        excuse = "That is a mirror which the pod's own settings name."
    elif rate.unreachable:
        excuse = None if _answers_here(url) else "Nor can this machine."
    elif source.url and (download_rate.measure(source, floor).bytes_per_second or 0) < floor:
        excuse = "That source is slow from here too."
    if excuse:
        return Shortfall(f"{message} {excuse}", is_host_fault=False)
    return Shortfall(message, matters_to_others=(rate.bytes_per_second or 0) < _SLOW_FOR_ANYONE)


def _url_from_home(source: DownloadSource, plan: Plan) -> str:
    index = download_rate.index_in(os.environ) or download_rate.PYPI
    return source.url or (index if source.kind == "index" else hub_from_home(plan.task.env))


def _answers_here(url: str) -> bool:
    try:
        transport.request("HEAD", without_logins(url), timeout=download_rate.TIMEOUT)
    except transport.NoAnswerError:
        return False
    return True
