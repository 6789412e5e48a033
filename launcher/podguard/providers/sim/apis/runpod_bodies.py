"""The bodies that RunPod's API accepts and answers with."""

from __future__ import annotations

import json
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from ..pod import SimulatedPod
from ..scenario import GpuSpec, cards
from .exchange import HttpRequest, Reply

_MAX_BODY = 102_400
_FIELDS = {
    *("name", "image", "gpu", "cloud", "dataCenterIds", "disk", "mounts", "ports", "env", "args"),
    *("entrypoint", "cmd", "registry", "startSsh", "startJupyter", "globalNetworking"),
    "templateId",
}
_GPU_FIELDS = {
    *("id", "count", "minCudaVersion", "allowedCudaVersions"),
    *("minRamPerGpu", "minVcpuCountPerGpu"),
}


def problem(status: int, detail: str, **fields: Any) -> Reply:
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail, **fields}
    return Reply(status, body, {"Content-Type": "application/problem+json"})


def invalid(request: HttpRequest) -> Reply | None:
    body = request.json
    if len(request.body) > _MAX_BODY:
        return problem(413, "request body too large")
    if not isinstance(body, dict) or not isinstance(body.get("gpu"), dict):
        return problem(422, "validation failed", errors=["expected an object with a gpu"])
    errors = [f"missing {name}" for name in ("name", "image") if name not in body]
    errors += [
        f"unexpected {n}" for n in (body.keys() - _FIELDS) | (body["gpu"].keys() - _GPU_FIELDS)
    ]
    if len(body.get("env", {})) > 50:
        errors.append("too many variables")
    if errors:
        return problem(422, "validation failed", errors=errors)
    if len(body.get("mounts", {})) > 1:
        return problem(400, "persistent and network mounts cannot be combined")
    return None


def gpu_type(gpu: GpuSpec, cloud: str, with_stock: bool) -> dict[str, Any]:
    card = cards()[gpu.id]
    stock = gpu.stock if gpu.cloud == cloud else "NONE"
    clouds = ("secure", "community")
    row = {
        "id": gpu.id,
        "name": card["nickname"],
        "pool": None,
        "manufacturer": "NVIDIA",
        "memory": card["vram_gb"],
        **{name: gpu.cloud == name for name in clouds},
        "price": {name: gpu.price if gpu.cloud == name else 0.01 for name in clouds},
        "maxCount": {name: 8 if gpu.cloud == name else 0 for name in clouds},
    }
    centres, levels = ({getattr(h, name) for h in gpu.hosts} for name in ("datacenter", "cuda"))
    stocks = {
        "availability": stock,
        "dataCenters": [{"id": c, "name": c, "availability": stock} for c in sorted(centres)],
        "cudaVersions": [{"version": v, "available": stock != "NONE"} for v in sorted(levels)],
    }
    return row | stocks if with_stock else row


def shown(pod: SimulatedPod) -> dict[str, Any]:
    body, stopped = pod.request, pod.state in ("stopped", "dead")
    host = pod.machine.host
    start = {name: body.get(name, []) for name in ("entrypoint", "cmd")}
    return {
        "id": pod.id,
        "name": pod.name,
        "status": "EXITED" if stopped else "RUNNING",  # also while the image is being pulled
        "actions": ["start", "terminate"] if stopped else ["stop", "restart", "terminate"],
        "image": pod.image_name,
        "args": json.dumps(start),
        **start,
        "disk": pod.disk_gb,
        "mounts": body.get("mounts", {}),
        "ports": body.get("ports", []),
        "env": body.get("env", {}),
        "registry": body.get("registry"),
        "cloud": pod.machine.gpu.cloud.upper(),
        "dataCenterId": pod.machine.host.datacenter,
        "cudaVersion": pod.machine.host.cuda,
        "gpu": {
            "id": pod.machine.gpu.id,
            "count": pod.count,
            "vcpuCount": host.cpus,
            "memory": int(host.ram_gb),
        },
        "ssh": {"proxy": None, "direct": None},
        "template": None,
        "cost": 0 if stopped else pod.price,
        "locked": False,
        "runtime": {"uptime": int(time.time() - pod.up_since) + 1} if pod.up_since else None,
        "createdAt": _stamp(pod.created),
        "startedAt": _stamp(pod.up_since) if pod.up_since else None,
        "globalNetworking": {"enabled": False},
    }


def bill(pods: list[SimulatedPod]) -> Reply:
    def amounts(dollars: float) -> dict[str, float]:
        return {"totalAmount": dollars, "gpuAmount": dollars, "cpuAmount": 0, "diskAmount": 0}

    times = {"startTime": _stamp(time.time() - 86400), "endTime": _stamp(time.time())}
    metadata = {
        "query": {**times, "bucketSize": "day"},
        "recordCount": len(pods),
        "uniquePodCount": len(pods),
        "totals": amounts(sum(pod.charge for pod in pods)),
    }
    records = [{**times, "podId": pod.id, **amounts(pod.charge)} for pod in pods]
    return Reply(200, {"records": records, "metadata": metadata})


def logs(pod: SimulatedPod, query: dict[str, str]) -> Reply:
    sources = {"system": pod.system_log, "container": pod.container_log}
    now = _stamp(time.time())
    events = [
        f"id: {now}/{number}\ndata: {json.dumps({'ts': now, 'source': source, 'line': line})}\n\n"
        for source, lines in sources.items()
        if query.get("source", source) == source
        for number, line in enumerate(lines[-int(query.get("tail", 100)) :])
    ]
    body = "".join([": keep-alive\n\n", *events]).encode()
    return Reply(200, body, {"Content-Type": "text/event-stream"}, "open")


def _stamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
