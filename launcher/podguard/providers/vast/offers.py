"""Searches of Vast.ai's market, and the whole price of what they find."""

from __future__ import annotations

import math
from typing import Any

from podguard_entrypoint import versions
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate import targets
from podguard_entrypoint.gate.tables import cuda, gpus

from ... import data
from ...model.offer import SHARE_OF_NOMINAL_RAM, Offer, Terms
from ...system.trace import passing_over
from ..provider import Hints
from .doubts import doubts, filters

_ROWS = 64  # an account may read 20,000 a day
_HOURS_A_MONTH = 720
_BID_OVER_LOWEST = 1.15
_CPUS = {"x86_64": "amd64", "aarch64": "arm64"}
# A search returns only its first rows, so Vast.ai's own measure of speed picks them.
_ORDERS = {
    "price": ["dph_total", "asc"],
    "value": ["dlperf_per_dphtotal", "desc"],
    "speed": ["dlperf", "desc"],
}


def names_for(hints: Hints) -> list[str]:
    """Return Vast.ai's names for the GPUs that the user named, in any of their sizes."""
    if not hints.is_named:
        return []
    names = []
    for name in data.load("vast_gpus")["names"]:
        model = gpus.identify(name)
        sizes = (model and model.vram_gb) or (0,)
        offers = (Offer("", name, model and model.arch, size, 0) for size in sizes)
        if any(map(hints.is_named, offers)):
            names.append(name)
    return names


def search_body(terms: Terms, hints: Hints, names: list[str]) -> dict[str, Any]:
    body: dict[str, Any] = {
        "type": "bid" if terms.spot else "on-demand",
        "limit": _ROWS,
        "order": [_ORDERS["price" if hints.is_loose else hints.prefer]],
        "allocated_storage": terms.disk_gb,
        "rentable": {"eq": True},
        "rented": {"eq": False},
        "num_gpus": {"eq": terms.gpu_count},
        "disk_space": {"gte": terms.disk_gb},
        "direct_port_count": {"gte": 1},
        "gpu_ram": {"gte": hints.min_vram_gb * 900},
    }
    if hints.max_vram_gb:
        body["gpu_ram"]["lte"] = hints.max_vram_gb * 1100
    capabilities = [targets.capability(arch) for arch in hints.archs]
    if capabilities and (0, 0) not in capabilities:
        body["compute_cap"] = {"in": [major * 100 + minor * 10 for major, minor in capabilities]}
    optional: dict[str, dict[str, Any]] = {
        "gpu_name": {"in": names},
        "verified": {"eq": terms.cloud == "secure" or None},
        "datacenter": {"eq": terms.cloud == "secure" or None},
        "cuda_max_good": {"gte": float(versions.show(hints.min_cuda) or 0)},
        "cpu_arch": {"eq": _CPUS.get(hints.cpu or "")},
        "machine_id": {"notin": [int(machine) for machine in hints.avoided_machines]},
        "geolocation": {"in": list(terms.regions)},
        "cpu_ram": {"gte": terms.min_ram_gb * 1000 * SHARE_OF_NOMINAL_RAM},
        "cpu_cores_effective": {"gte": terms.min_cpus},
    }
    if not hints.is_loose:
        optional = filters(terms, hints) | _without_empty(optional)
        optional["dph_total"] = {"lte": _ceiling(hints) if hints.prefer != "price" else None}
    return body | _without_empty(optional)


def _ceiling(hints: Hints) -> float | None:
    return hints.max_price if math.isfinite(hints.max_price or 0) else None


def _without_empty(tests: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: test for name, test in tests.items() if all(test.values())}


def offers_in(rows: list[dict[str, Any]], terms: Terms, hints: Hints) -> list[Offer]:
    return [offer for row in rows if (offer := _offer(row, rows, terms, hints))]


def _offer(
    row: dict[str, Any], market: list[dict[str, Any]], terms: Terms, hints: Hints
) -> Offer | None:
    """Return None for a row that does not meet the terms, which the search does not guarantee."""
    country = str(row.get("geolocation") or "").rpartition(",")[2].strip()
    rent = row.get("min_bid") if terms.spot else row.get("dph_base") or row.get("dph_total")
    if not (
        rent
        and row.get("num_gpus") == terms.gpu_count
        and (row.get("disk_space") or 0) >= terms.disk_gb
        and (row.get("direct_port_count") or 0) >= 1
        and (terms.cloud != "secure" or _is_secure(row))
        and (not terms.regions or country in terms.regions)
    ):
        return None
    disk = (row.get("storage_cost") or 0) * terms.disk_gb / _HOURS_A_MONTH
    if terms.spot:
        ceiling = hints.max_price - disk if hints.max_price else rent * _BID_OVER_LOWEST
        rent = max(rent, int(min(rent * _BID_OVER_LOWEST, ceiling) * 1e4) / 1e4)
    return Offer(
        id=str(row["id"]),
        gpu=row.get("gpu_name") or "unknown",
        arch=_arch(row),
        vram_gb=round((row.get("gpu_ram") or 0) / 1024),
        price=rent + disk,
        stock="one",
        regions=(country,) if country else (),
        cuda=_driver_level(row),
        machine=str(row["machine_id"]) if row.get("machine_id") else None,
        cpu="aarch64" if row.get("cpu_arch") == "arm64" else "x86_64",
        bid=rent if terms.spot else None,
        traffic_cost=(row.get("inet_down_cost") or 0) * hints.download_gb,
        traffic_price=row.get("inet_down_cost") or 0,
        upload_price=row.get("inet_up_cost") or 0,
        ram_gb=(row.get("cpu_ram") or 0) / 1000 or None,
        cpus=row.get("cpu_cores_effective"),
        doubts=tuple(doubts(row, market, country, terms, hints)),
    )


def _is_secure(row: dict[str, Any]) -> bool:
    """Whether an offer is a verified machine in a data centre.

    A row need not say whether it is in a data centre, but 0 says that it is not.
    """
    return row.get("verification") == "verified" and row.get("hosting_type") != 0


def _arch(row: dict[str, Any]) -> str | None:
    if row.get("compute_cap") and row.get("gpu_arch") != "amd":
        return f"sm_{row['compute_cap'] // 10}"
    model = gpus.identify(row.get("gpu_name") or "")
    return model.arch if model else None


def _driver_level(row: dict[str, Any]) -> versions.Version:
    level = versions.parse(str(row.get("cuda_max_good") or ""))
    stated = [(*level, 0)[:2]] if level else []
    with passing_over(UsageError):
        stated.append(cuda.parse_driver(str(row.get("driver_version"))).cuda)
    return min(stated, default=())
