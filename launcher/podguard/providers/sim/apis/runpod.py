"""RunPod's REST API v2, and the HTTP proxy through which a pod's port is public."""

from __future__ import annotations

import contextlib
import http.client
import re
import secrets
import time
from dataclasses import replace
from typing import Any

from ..pod import SimulatedMachine, SimulatedPod
from ..scenario import PROXY_FAULTS, cards, level
from ..world import ACCOUNT_KEY, World
from .exchange import HttpRequest, Reply
from .runpod_bodies import bill, gpu_type, invalid, logs, problem, shown

_SLOW_LOG = 5
_NO_CAPACITY = (
    "There are no longer any instances available with the requested specifications.",
    "There are no instances currently available",
)
PROXY_ROUTE = re.compile(r"/proxy/(\w+)-(\d+)(/.*)")
PROXY_TEMPLATE = "/proxy/{pod}-{port}"
_CHUNK = 16384
_OWN_HEADERS = ("host", "connection", "content-length")


class SimulatedRunPod:
    def __init__(self, world: World) -> None:
        self._world = world
        self._recent: list[float] = []

    def handle(self, request: HttpRequest) -> Reply:
        world = self._world
        is_a_script = request.headers.get("User-Agent", "").startswith("Python-urllib")
        if is_a_script or world.strikes("cloudflare"):
            return Reply(403, b"error code: 1010")
        own = next((pod for pod in world.living if pod.key == request.key), None)
        if own:
            return self._from_pod(request, own)
        if not request.key:
            return problem(401, "missing bearer token")
        if request.key != ACCOUNT_KEY or world.strikes("expired-key"):
            return problem(401, "invalid or expired API key")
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

    def _from_pod(self, request: HttpRequest, own: SimulatedPod) -> Reply:
        """Answer a request that carries a pod's own key.

        A pod's key reaches only that pod. Where REST has refused it, GraphQL has taken it.
        """
        if request.path == "/graphql":
            query = "".join((request.json or {}).get("query", "").split())
            call = re.match(rf'mutation{{pod(Terminate|Stop)\(input:{{podId:"{own.id}"}}\)', query)
            if not call:
                return Reply(200, {"errors": [{"message": "Unauthorized"}]})
            if call[1] == "Terminate":
                self._world.delete(own, "pod")
            else:
                own.stop("pod")
            return Reply(200, {"data": {f"pod{call[1]}": None}})
        match = re.fullmatch(rf"/v2/pods/{own.id}(/action)?", request.path)
        if not match or self._world.strikes("pod-key-refused"):
            return problem(403, "access denied")
        return self._on_pod(request, own, match[1] or "", "pod")

    def _route(self, request: HttpRequest) -> Reply:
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
            case "GET", ["billing", "pods"]:
                return bill([p for p in world.pods.values() if p.id == request.query.get("podId")])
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
        rows = [gpu_type(gpu, cloud, "include" in query) for gpu in self._world.scenario.gpus]
        return Reply(200, {"gpus": rows})

    def _volume(self, name: str) -> Reply:
        for volume in self._world.scenario.volumes:
            if volume.id == name:
                facts = {"name": name, "size": 100, "dataCenter": volume.datacenter}
                return Reply(200, {"id": name, "type": "STANDARD", **facts})
        return problem(404, "network volume not found")

    def _list(self, query: dict[str, str]) -> Reply:
        world = self._world
        pods = sorted((pod for pod in world.living if world.visible(pod.id)), key=lambda p: p.id)
        cursor = query.get("cursor", "after:")
        if not cursor.startswith("after:"):
            return problem(422, "validation failed", errors=["invalid cursor"])
        rest = [pod for pod in pods if pod.id > cursor[6:]]
        page = rest[: min(int(query.get("limit", 1000)), world.scenario.page_size)]
        has_next = len(rest) > len(page)
        paging = {
            "nextCursor": f"after:{page[-1].id}" if has_next else None,
            "hasNextPage": has_next,
        }
        rows = [shown(pod) | {"runtime": None} for pod in page]
        return Reply(200, {"pods": rows, "pagination": paging})

    def _create(self, request: HttpRequest) -> Reply:
        world, body = self._world, request.json
        if refusal := invalid(request) or self._refusal(body):
            return refusal
        gpu, machines = body["gpu"], self._machines_for(body)
        if not machines or "count" not in gpu or world.strikes("no-capacity"):
            return problem(400, _NO_CAPACITY[len(world.calls) % 2])
        machine = world.least_used(machines)
        if world.balance < machine.gpu.price * gpu["count"]:
            return problem(402, "insufficient balance")
        pod = self._new_pod(machine, body)
        late = world.strikes("create-late")
        world.add(pod, late=late)
        if late or world.strikes("create-500"):
            return problem(500, "internal error")
        ending = "never" if world.strikes("create-timeout") else "whole"
        return Reply(201, shown(pod), ending=ending)

    def _machines_for(self, body: dict[str, Any]) -> list[SimulatedMachine]:
        world, gpu, volume = self._world, body["gpu"], _mount(body).get("volumeId")
        places = {each.datacenter for each in world.scenario.volumes if each.id == volume}
        return [
            machine
            for machine in world.machines
            if machine.gpu.id == gpu["id"]
            and machine.gpu.cloud == body.get("cloud", "SECURE").lower()
            and machine.gpu.stock != "NONE"
            and machine.host.ram_gb >= gpu.get("minRamPerGpu", 0) * gpu.get("count", 1)
            and machine.host.cpus >= gpu.get("minVcpuCountPerGpu", 0) * gpu.get("count", 1)
            and level(machine.host.cuda) >= level(gpu.get("minCudaVersion", ""))
            and machine.host.datacenter in (body.get("dataCenterIds") or [machine.host.datacenter])
            and (volume is None or machine.host.datacenter in places)
        ]

    def _new_pod(self, machine: SimulatedMachine, body: dict[str, Any]) -> SimulatedPod:
        world, gpu, mount = self._world, body["gpu"], _mount(body)
        pod_id = secrets.token_hex(7)
        root = world.root / pod_id
        network = mount.get("volumeId")
        volume = world.root / f"volume-{network}" if network else root / "volume"
        pod = SimulatedPod(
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
        return pod

    def _refusal(self, body: dict[str, Any]) -> Reply | None:
        if self._world.scenario.image(body["image"]) is None:
            return problem(422, f"the image {body['image']} was not found in its registry")
        if body["gpu"]["id"] not in cards() or self._world.strikes("unknown-gpu"):
            return problem(422, f"Unknown GPU type: {body['gpu']['id']}")
        if self._world.strikes("forbidden-gpu"):
            return problem(403, "access denied")
        if self._world.strikes("declined"):
            return problem(400, "the pod could not be deployed")
        return problem(503, "try again later") if self._world.strikes("create-fails") else None

    def _on_pod(self, request: HttpRequest, pod: SimulatedPod, rest: str, caller: str) -> Reply:
        world = self._world
        action = (request.json or {}).get("action") if rest == "/action" else None
        if (request.method, rest) == ("GET", ""):
            return Reply(200, shown(pod))
        if (request.method, rest) == ("GET", "/logs"):
            reply = logs(pod, request.query)
            return replace(reply, delay=_SLOW_LOG) if world.strikes("slow-log") else reply
        if (request.method, rest) == ("DELETE", "") or action == "terminate":
            if world.strikes("delete-fails"):
                return problem(500, "internal error")
            if not world.strikes("delete-ignored"):
                world.delete(pod, caller)
            return Reply(204)
        if not action:
            return problem(404, "not found")
        if action not in shown(pod)["actions"]:
            return problem(409, f"cannot {action} this pod now")
        if world.strikes(f"{action}-refused"):
            return problem(400, "There are not enough free GPUs on the host machine.")
        if action == "stop":
            pod.stop(caller)
        else:
            pod.restart(wipe=True)
        return Reply(200, shown(pod))


def forward(world: World, request: HttpRequest) -> Reply:
    pod_id, port, path = PROXY_ROUTE.findall(request.path)[0]
    with world.lock:
        pod = world.pods.get(pod_id)
        target = pod.port_map.get(int(port)) if pod else None
        faults = {kind for kind in PROXY_FAULTS if target and world.strikes(kind)}
    if not target or "proxy-404" in faults:
        return Reply(404, b"404 page not found")
    if "proxy-502" in faults:
        return Reply(502, b"<html>Bad gateway</html>")
    headers = {k: v for k, v in request.headers.items() if k.lower() not in _OWN_HEADERS}
    link = http.client.HTTPConnection("127.0.0.1", target, timeout=100)
    chunks = (request.body[at : at + _CHUNK] for at in range(0, len(request.body), _CHUNK))
    sent = chunks if "proxy-chunks" in faults else request.body
    try:
        with contextlib.closing(link):
            link.request(request.method, path, sent, headers)
            response = link.getresponse()
            body = response.read()
    except (OSError, http.client.HTTPException):
        return Reply(502, b"<html>Bad gateway</html>")
    if "proxy-524" in faults:  # the pod has acted, but its answer is lost
        return Reply(524, b"<html>A timeout occurred</html>")
    passed = {k: v for k, v in response.getheaders() if k.lower() not in _OWN_HEADERS}
    return Reply(response.status, body, passed, "cut" if "proxy-cut" in faults else "whole")


def _mount(body: dict[str, Any]) -> dict[str, Any]:
    mounts = body.get("mounts", {})
    return dict(mounts.get("persistent") or (mounts.get("network") or [{}])[0])
