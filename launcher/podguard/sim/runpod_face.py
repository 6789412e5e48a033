"""RunPod's REST API v2."""

from __future__ import annotations

import json
import re
import secrets
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from .pod import Pod
from .scenario import Gpu, cards, level
from .wire import Reply, Request
from .world import ACCOUNT_KEY, World

_MAX_BODY = 102_400
_FIELDS = {
    *("name", "image", "gpu", "cloud", "dataCenterIds", "disk", "mounts", "ports", "env", "args"),
    *(
        "entrypoint",
        "cmd",
        "registry",
        "startSsh",
        "startJupyter",
        "globalNetworking",
        "templateId",
    ),
}
_GPU_FIELDS = {
    "id",
    "count",
    "minCudaVersion",
    "allowedCudaVersions",
    "minRamPerGpu",
    "minVcpuCountPerGpu",
}
_NO_CAPACITY = "There are no longer any instances available with the requested specifications."


def problem(status: int, detail: str, **more: Any) -> Reply:
    body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail, **more}
    return Reply(status, body, {"Content-Type": "application/problem+json"})


class RunPodFace:
    def __init__(self, world: World) -> None:
        self._world = world
        self._recent: list[float] = []

    def handle(self, request: Request) -> Reply:
        world = self._world
        if request.headers.get("User-Agent", "").startswith("Python-urllib"):
            return Reply(403, b"error code: 1010")
        own = next((pod for pod in world.living if pod.key == request.key), None)
        if own:
            match = re.fullmatch(rf"/v2/pods/{own.id}(/action)?", request.path)
            return (
                self._on_pod(request, own, match[1] or "", "pod")
                if match
                else problem(403, "forbidden")
            )
        if request.key != ACCOUNT_KEY or world.strikes("expired-key"):
            return problem(
                401, "invalid or expired API key" if request.key else "missing bearer token"
            )
        quota, now = world.scenario.calls_per_minute, time.time()
        self._recent = [at for at in self._recent if at > now - 60]
        reset = int(self._recent[0] + 61 - now) if self._recent else 60
        if len(self._recent) >= quota or world.strikes("rate-limit"):
            reply = problem(429, "rate limit exceeded for the minute window")
            reply.headers["Retry-After"] = str(reset if len(self._recent) >= quota else 1)
        else:
            self._recent.append(now)
            reply = self._route(request)
        reply.headers["RateLimit"] = f'"minute";r={quota - len(self._recent)};t={reset}'
        reply.headers["RateLimit-Policy"] = f'"minute";q={quota};w=60'
        return reply

    def _route(self, request: Request) -> Reply:
        world = self._world
        if request.body and request.method in ("GET", "DELETE"):
            return problem(422, "validation failed", errors=["this request takes no body"])
        if request.method != "POST" and world.strikes("outage"):
            return Reply(502, b"<html><body>Bad gateway</body></html>")
        match request.method, request.path.split("/")[2:]:
            case "GET", ["catalog", "gpus"]:
                return self._catalogue(request.query)
            case "GET", ["billing", "balance"]:
                return Reply(200, {"balanceAmount": world.balance, "billingMode": "PREPAID"})
            case "GET", ["network-volumes", name]:
                return self._volume(name)
            case "GET", ["pods"]:
                return self._list(request.query)
            case "POST", ["pods"]:
                return self._create(request)
            case _, ["pods", pod_id, *rest] if pod := world.visible(pod_id):
                return self._on_pod(request, pod, "/".join(["", *rest]), "account")
        return problem(404, "not found")

    def _catalogue(self, query: dict[str, str]) -> Reply:
        if ("include" in query) != ("product" in query):
            return problem(400, "include and product must be given together")
        cloud = query.get("cloud", "SECURE").lower()
        return Reply(
            200, {"gpus": [_type(g, cloud, "include" in query) for g in self._world.scenario.gpus]}
        )

    def _volume(self, name: str) -> Reply:
        for volume in self._world.scenario.volumes:
            if volume.id == name:
                facts = {"name": name, "size": 100, "dataCenter": volume.datacenter}
                return Reply(200, {"id": name, "type": "STANDARD", **facts})
        return problem(404, "network volume not found")

    def _list(self, query: dict[str, str]) -> Reply:
        pods = sorted(
            (p for p in self._world.living if self._world.visible(p.id)), key=lambda p: p.id
        )
        cursor = query.get("cursor", "after:")
        if not cursor.startswith("after:"):
            return problem(422, "validation failed", errors=["invalid cursor"])
        rest = [pod for pod in pods if pod.id > cursor[6:]]
        page = rest[: min(int(query.get("limit", 1000)), self._world.scenario.page_size)]
        more = len(rest) > len(page)
        paging = {"nextCursor": f"after:{page[-1].id}" if more else None, "hasNextPage": more}
        return Reply(
            200, {"pods": [_shown(p) | {"runtime": None} for p in page], "pagination": paging}
        )

    def _create(self, request: Request) -> Reply:
        world, body = self._world, request.json
        if refusal := _invalid(request) or self._refusal(body):
            return refusal
        gpu, mounts = body["gpu"], body.get("mounts", {})
        mount = mounts.get("persistent") or (mounts.get("network") or [{}])[0]
        places = {v.datacenter for v in world.scenario.volumes if v.id == mount.get("volumeId")}
        machines = [
            machine
            for machine in world.machines
            if (machine.gpu.id, machine.gpu.cloud)
            == (gpu["id"], body.get("cloud", "SECURE").lower())
            and machine.gpu.stock != "NONE"
            and level(machine.host.cuda) >= level(gpu.get("minCudaVersion", ""))
            and machine.host.datacenter in (body.get("dataCenterIds") or [machine.host.datacenter])
            and ("volumeId" not in mount or machine.host.datacenter in places)
        ]
        if not machines or "count" not in gpu or world.strikes("no-capacity"):
            return problem(400, _NO_CAPACITY)
        machine = world.least_used(machines)
        if world.balance < machine.gpu.price * gpu["count"]:
            return problem(402, "insufficient balance")
        pod_id = secrets.token_hex(7)
        root = world.root / pod_id
        volume = (
            world.root / f"volume-{mount['volumeId']}" if "volumeId" in mount else root / "volume"
        )
        pod = Pod(
            id=pod_id,
            name=body["name"],
            machine=machine,
            count=gpu["count"],
            price=machine.gpu.price * gpu["count"],
            image_name=body["image"],
            image=world.scenario.image(body["image"]),
            command=[*body.get("entrypoint", []), *body.get("cmd", [])] or ["sleep", "86400"],
            env=dict(body.get("env", {})),
            ports=[int(port.split("/")[0]) for port in body.get("ports", [])],
            disk_gb=body.get("disk", 20),
            root=root,
            volume=volume if mount else None,
            mount=mount.get("path", "/workspace"),
            request=body,
        )
        pod.env |= {
            "RUNPOD_POD_ID": pod_id,
            "RUNPOD_API_KEY": pod.key,
            "RUNPOD_GPU_COUNT": str(pod.count),
        }
        late = world.strikes("create-late")
        world.add(pod, late=late)
        if late or world.strikes("create-500"):
            return problem(500, "internal error")
        return Reply(
            201, _shown(pod), ending="never" if world.strikes("create-timeout") else "whole"
        )

    def _refusal(self, body: dict[str, Any]) -> Reply | None:
        if self._world.scenario.image(body["image"]) is None:
            return problem(422, f"the image {body['image']} was not found in its registry")
        if self._world.strikes("forbidden-gpu"):
            return problem(403, "this account cannot use the requested GPU pool")
        return problem(503, "try again later") if self._world.strikes("create-fails") else None

    def _on_pod(self, request: Request, pod: Pod, rest: str, caller: str) -> Reply:
        world = self._world
        action = (request.json or {}).get("action") if rest == "/action" else None
        if (request.method, rest) == ("GET", ""):
            return Reply(200, _shown(pod))
        if (request.method, rest) == ("GET", "/logs"):
            return _logs(pod, request.query)
        if (request.method, rest) == ("DELETE", "") or action == "terminate":
            if world.strikes("delete-fails"):
                return problem(500, "internal error")
            if not world.strikes("delete-ignored"):
                world.delete(pod, caller)
            return Reply(204)
        if action not in _shown(pod)["actions"]:
            return (
                problem(409, f"cannot {action} this pod now")
                if action
                else problem(404, "not found")
            )
        if world.strikes(f"{action}-refused"):
            return problem(400, "There are not enough free GPUs on the host machine.")
        if action == "stop":
            pod.stop(caller)
        else:
            pod.restart(wipe=True)
        return Reply(200, _shown(pod))


def _invalid(request: Request) -> Reply | None:
    body = request.json
    if len(request.body) > _MAX_BODY:
        return problem(413, "request body too large")
    if not isinstance(body, dict) or not isinstance(body.get("gpu"), dict):
        return problem(422, "validation failed", errors=["expected an object with a gpu"])
    errors = [f"missing {name}" for name in ("name", "image") if name not in body]
    errors += [
        f"unexpected {n}" for n in (body.keys() - _FIELDS) | (body["gpu"].keys() - _GPU_FIELDS)
    ]
    errors += ["too many variables"] * (len(body.get("env", {})) > 50)
    if errors:
        return problem(422, "validation failed", errors=errors)
    if len(body.get("mounts", {})) > 1:
        return problem(400, "persistent and network mounts cannot be combined")
    return None


def _type(gpu: Gpu, cloud: str, with_stock: bool) -> dict[str, Any]:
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
        "maxCount": dict.fromkeys(clouds, 8),
    }
    centres, levels = ({getattr(h, name) for h in gpu.hosts} for name in ("datacenter", "cuda"))
    stocks = {
        "availability": stock,
        "dataCenters": [{"id": c, "name": c, "availability": stock} for c in sorted(centres)],
        "cudaVersions": [{"version": v, "available": stock != "NONE"} for v in sorted(levels)],
    }
    return row | stocks if with_stock else row


def _shown(pod: Pod) -> dict[str, Any]:
    body, stopped = pod.request, pod.state == "stopped"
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
        "gpu": {"id": pod.machine.gpu.id, "count": pod.count, "vcpuCount": 8, "memory": 50},
        "ssh": {"proxy": None, "direct": None},
        "template": None,
        "cost": 0 if stopped else pod.price,
        "locked": False,
        "runtime": {"uptime": int(time.time() - pod.up_since) + 1} if pod.up_since else None,
        "createdAt": _stamp(pod.created),
        "startedAt": _stamp(pod.up_since) if pod.up_since else None,
        "globalNetworking": {"enabled": False},
    }


def _logs(pod: Pod, query: dict[str, str]) -> Reply:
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
