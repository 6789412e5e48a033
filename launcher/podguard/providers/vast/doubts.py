"""Which of Vast.ai's hosts are doubtful: as filters of a search, and as a verdict on a row."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from podguard_entrypoint import durations
from podguard_entrypoint.gate.rules.health import SHARE_OF_POWER

from ...model.offer import Doubt, Terms
from ..provider import Hints

_RELIABILITY = 0.95
_MEGABITS = 200  # hosts deliver as little as a fifth of what they advertise
_BEHIND_A_FIREWALL = "CN"
_REGISTRY_BEHIND_IT = re.compile(r"[^/]*(\.cn|aliyuncs\.com|tencentyun\.com|tencentcloudcr\.com)/")


def filters(terms: Terms, hints: Hints) -> dict[str, dict[str, Any]]:
    """Return the part of a search that leaves out the hosts with doubts."""
    return {
        "reliability": {"gte": _RELIABILITY},
        "inet_down": {"gte": _megabits(terms)},
        "duration": {"gte": hints.seconds},  # seconds, as its client sends; the spec says days
        "geolocation": {"notin": [_BEHIND_A_FIREWALL] if _is_cut_off(terms, hints) else []},
    }


def doubts(
    row: dict[str, Any], market: Sequence[dict[str, Any]], country: str, terms: Terms, hints: Hints
) -> Iterator[Doubt]:
    """Yield what speaks against an offer. A figure that it does not state is no doubt."""
    reliability = row.get("reliability") or row.get("reliability2")
    if country == _BEHIND_A_FIREWALL and _is_cut_off(terms, hints):
        yield Doubt(f"a place ({country}) from which the image may be out of reach", 4)
    if 0 < (row.get("duration") or 0) < hints.seconds:
        yield Doubt(f"a contract that ends in {durations.show(row['duration'])}", 2)
    if reliability and reliability < _RELIABILITY:
        yield Doubt(f"a reliability of {reliability:.1%}")
    if 0 < (row.get("inet_down") or 0) < _megabits(terms):
        yield Doubt(f"a line of {row['inet_down']:.0f} Mb/s")
    watts, usual = row.get("gpu_max_power") or 0, _usual_watts(row, market)
    if 0 < watts < usual * SHARE_OF_POWER:
        yield Doubt(f"a GPU capped at {watts:.0f} W, where others have {usual:.0f} W")


def _usual_watts(row: dict[str, Any], market: Sequence[dict[str, Any]]) -> float:
    """Return the upper quartile of a model's limits: many hosts lower it, and a few raise it."""
    alike = (each for each in market if each.get("gpu_name") == row.get("gpu_name"))
    limits = sorted(each["gpu_max_power"] for each in alike if each.get("gpu_max_power"))
    return float(limits[len(limits) * 3 // 4]) if limits else 0


def _megabits(terms: Terms) -> float:
    return max(_MEGABITS, 2 * 8 * terms.min_download)


def _is_cut_off(terms: Terms, hints: Hints) -> bool:
    """Whether hosts behind the firewall are to be avoided. A user who names regions knows best."""
    return not (terms.regions or _REGISTRY_BEHIND_IT.match(hints.image))
