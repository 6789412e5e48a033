"""What a host that works lacks of what was paid for, going by the first gate's measurements."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from podguard_entrypoint.probes import download_rate
from podguard_entrypoint.probes.download_rate import DownloadSource, Rate
from podguard_entrypoint.report import report_from_json
from podguard_entrypoint.rules.performance import POWER

from ..checks.models import hub_from_home
from ..plumbing import transport
from ..plumbing.units import size
from ..providers.base import SHARE_OF_NOMINAL_RAM
from ..records.spec import Spec
from ..resolving.indexes import without_logins

_SHARE_OF_NOMINAL_CPUS = 0.8  # providers keep a part of each share for themselves
_SLOW_FOR_ANYONE = 5e6
_WORTH_OF_FULL_POWER = 2


class Shortfall(NamedTuple):
    message: str
    is_the_hosts: bool = True
    """False if another host might do no better."""
    matters_to_others: bool = True
    """Whether other runs should shun the host too."""
    worth: float = math.inf
    """The most that a better host may cost, as a multiple of this one's price."""


def shortfalls_in(gate: dict[str, Any], spec: Spec) -> Iterator[Shortfall]:
    terms, ram, cpus = spec.terms, gate.get("_ram_bytes"), gate.get("_cpus")
    caps = (f.message for f in report_from_json(gate).findings if f.check == POWER)
    yield from (Shortfall(message, worth=_WORTH_OF_FULL_POWER) for message in caps)
    if ram and ram < terms.min_ram_gb * 1e9 * SHARE_OF_NOMINAL_RAM:
        message = f"The pod has {size(ram)} of RAM, and --min-ram asks for {terms.min_ram_gb:g} GB."
        yield Shortfall(message, matters_to_others=False)
    if cpus and cpus < terms.min_cpus * _SHARE_OF_NOMINAL_CPUS:
        message = f"The pod has {cpus:.3g} CPUs, and --min-cpus asks for {terms.min_cpus}."
        yield Shortfall(message, matters_to_others=False)
    for source, rate in zip(spec.task.sources, gate.get("_downloads", ()), strict=False):
        if shortfall := _of_a_download(DownloadSource(**source), Rate(**rate), spec):
            yield shortfall


def _of_a_download(source: DownloadSource, rate: Rate, spec: Spec) -> Shortfall | None:
    """Judge a measurement. The source may be at fault and not the host, so try it from here.

    The public index and the hub are taken to be fast, since our own line may not be.
    """
    floor, url = spec.terms.min_download * 1e6, _url_from_home(source, spec)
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
        return Shortfall(f"{message} {excuse}", is_the_hosts=False)
    return Shortfall(message, matters_to_others=(rate.bytes_per_second or 0) < _SLOW_FOR_ANYONE)


def _url_from_home(source: DownloadSource, spec: Spec) -> str:
    index = download_rate.index_in(os.environ) or download_rate.PYPI
    return source.url or (index if source.kind == "index" else hub_from_home(spec.task.env))


def _answers_here(url: str) -> bool:
    try:
        transport.request("HEAD", without_logins(url), timeout=download_rate.TIMEOUT)
    except transport.NoAnswerError:
        return False
    return True
