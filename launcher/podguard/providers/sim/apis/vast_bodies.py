"""The bodies that Vast.ai's API accepts and answers with."""

from __future__ import annotations

import json
from typing import Any

from ..pod import SimulatedMachine, SimulatedPod
from ..scenario import cards
from .exchange import Reply

STORAGE_COST = 0.15
LOWEST_BID_SHARE = 0.5
FIRST_OFFER = 9000


def refusal(status: int, error: str, message: str = "") -> Reply:
    return Reply(status, {"success": False, "error": error, "msg": message})


def invalid(body: dict[str, Any]) -> Reply | None:
    env = body.get("env", {})
    if len(json.dumps(body.get("args", []))) > 16384:
        return refusal(400, "invalid_args", "len(args) > 16384")
    if not isinstance(env, dict) or any(len(value) > 256 for value in env.values()):
        return refusal(400, "invalid_args", "invalid env")
    if len(json.dumps(env)) > 32768:
        return refusal(400, "invalid_args", "total length > 32KB")
    return refusal(400, "invalid_args", "disk is too small") if body.get("disk", 0) < 8 else None


def offer_row(machine: SimulatedMachine, count: int, bidding: bool, disk: float) -> dict[str, Any]:
    gpu, host, card = machine.gpu, machine.host, cards()[machine.gpu.id]
    lowest_bid = gpu.price * count * LOWEST_BID_SHARE
    rent = lowest_bid if bidding else gpu.price * count
    return {
        "id": FIRST_OFFER * count + machine.number,
        "machine_id": machine.number,
        "gpu_name": card["nickname"],
        "gpu_arch": "nvidia",
        "cpu_arch": "amd64",
        "compute_cap": card["sm"] * 10,
        "gpu_ram": card["vram_gb"] * 1024 - 12,
        "gpu_max_power": host.watts,
        "num_gpus": count,
        "cuda_max_good": float(host.cuda),
        "driver_version": host.driver if machine.number % 2 else None,  # any field may be null
        "disk_space": 500,
        "cpu_ram": host.ram_gb * 1000 - 300,
        "cpu_cores_effective": float(host.cpus),
        "reliability": host.reliability,
        "inet_down": host.megabits,
        "duration": host.contract_hours * 3600,
        "dlperf": card["sm"] * card["vram_gb"] ** 0.5,  # made up
        "dlperf_per_dphtotal": card["sm"] * card["vram_gb"] ** 0.5 / rent,
        "score": card["sm"] / rent,  # made up
        "min_bid": lowest_bid,
        "dph_base": rent,
        "dph_total": rent + STORAGE_COST * disk / 720,
        "storage_cost": STORAGE_COST,
        "inet_down_cost": gpu.traffic_price,
        "inet_up_cost": gpu.upload_price,
        # Many a machine in someone's home is verified too.
        "verification": "verified" if gpu.cloud == "secure" or machine.number % 2 else "unverified",
        "hosting_type": int(gpu.cloud == "secure"),
        "direct_port_count": 10,
        "geolocation": f"Somewhere, {host.datacenter[:2]}",
        "rentable": True,
        "rented": False,
    }


def searchable(row: dict[str, Any]) -> dict[str, Any]:
    return row | {
        "verified": row["verification"] == "verified",
        "external": False,
        "datacenter": row["hosting_type"] == 1,
        "geolocation": row["geolocation"][-2:],
    }


def charges(pods: list[SimulatedPod], query: dict[str, str]) -> Reply:
    if "day" not in json.loads(query.get("select_filters", "{}")):
        return refusal(400, "invalid_args", "select_filters needs a day")
    rows = [
        {
            "type": "instance",
            "source": f"instance-{pod.id}",
            "amount": round(pod.charge, 3),
            "metadata": {"label": pod.name},
        }
        for pod in pods
    ]
    return Reply(200, {"success": True, "results": rows, "next_token": None})


def shown(pod: SimulatedPod) -> dict[str, Any]:
    goal = "stopped" if pod.state == "stopped" else "running"
    ports = {f"{port}/tcp": [{"HostPort": str(to)}] for port, to in pod.port_map.items()}
    return {
        "id": int(pod.id),
        "label": pod.name,
        "machine_id": pod.machine.number,
        "actual_status": {"starting": "loading", "running": "running"}.get(pod.state, "exited"),
        **dict.fromkeys(("intended_status", "cur_state", "next_state"), goal),
        "status_msg": pod.system_log[-1],
        "public_ipaddr": "127.0.0.1\n",
        "ports": ports or None,
        "dph_total": pod.price,
        "start_date": pod.created,
        "gpu_name": cards()[pod.machine.gpu.id]["nickname"],
        "num_gpus": pod.count,
        "image_uuid": pod.image_name,
        "extra_env": [list(pair) for pair in pod.request.get("env", {}).items()],
    }
