"""Vast.ai's API."""

from __future__ import annotations

import operator
import re
import time
from collections.abc import Callable
from typing import Any

from ..pod import SimulatedMachine, SimulatedPod
from ..world import ACCOUNT_KEY, World
from .exchange import HttpRequest, Reply
from .vast_bodies import (
    FIRST_OFFER,
    LOWEST_BID_SHARE,
    STORAGE_COST,
    charges,
    invalid,
    offer_row,
    refusal,
    searchable,
    shown,
)

_GAPS = {"create": 4.5, "destroy": 3, "show": 2, "list": 1, "state": 1}
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    **{name: getattr(operator, name) for name in ("eq", "gt", "lt")},
    "neq": operator.ne,
    "gte": operator.ge,
    "lte": operator.le,
    "in": lambda value, values: value in values,
    "notin": lambda value, values: value not in values,
}
_FIRST_INSTANCE = 500_000


class SimulatedVast:
    def __init__(self, world: World, url: str) -> None:
        self._world = world
        self._url = url
        self._last_call: dict[tuple[str, str], float] = {}

    def handle(self, request: HttpRequest) -> Reply:
        world, path = self._world, request.path
        if log := re.fullmatch(r"/api/logs/(\d+)", path):
            return self._log(log[1], request)
        if not path.endswith("/"):
            return Reply(308, headers={"Location": f"{path}/"})
        own = next((pod for pod in world.living if pod.key == request.key), None)
        if own and path == f"/api/v0/instances/{own.id}/":
            if request.method == "DELETE" and world.strikes("pod-key-refused"):
                return refusal(403, "auth_error", "Unauthorized")
            return self._on_instance(request, own, "pod")
        if request.key != ACCOUNT_KEY or world.strikes("expired-key"):
            return refusal(404 if "bundles" in path else 401, "auth_error", "Invalid user key")
        if "bundles" not in path and world.strikes("two-factor"):
            return refusal(401, "auth_error", "This action requires Two Factor Authentication")
        if "asks" not in path and world.strikes("outage"):
            return Reply(502, b"<html>Bad gateway</html>")
        name, answer = self._route(request)
        gap = _GAPS.get(name, 0) * world.scenario.call_gap_scale
        is_too_soon = time.time() - self._last_call.get((name, request.key), 0) < gap
        if is_too_soon or world.strikes("rate-limit"):
            return Reply(429, b"API requests too frequent")
        self._last_call[name, request.key] = time.time()
        return answer()

    def _route(self, request: HttpRequest) -> tuple[str, Callable[[], Reply]]:
        world = self._world
        match request.method, request.path.strip("/").split("/")[1:]:
            case "POST", ["v0", "bundles"]:
                return "search", lambda: self._search(request.json)
            case "PUT", ["v0", "asks", offer]:
                return "create", lambda: self._create(int(offer), request.json)
            case "GET", ["v1", "instances"]:
                return "list", lambda: self._list(request.query)
            case "GET", ["v0", "instances"]:
                return "list", lambda: refusal(410, "deprecated_endpoint")
            case "GET", ["v0", "users", "current"]:
                return "user", lambda: Reply(200, {"credit": world.balance})
            case "GET", ["v0", "charges"]:
                return "charges", lambda: charges(list(world.pods.values()), request.query)
            case "POST", ["v0", "commands", "schedule_job"]:
                return "schedule", lambda: self._schedule(request.json)
            case "PUT", ["v0", "instances", "request_logs", number]:
                url = f"{self._url}/api/logs/{number}"
                return "logs", lambda: Reply(200, {"success": True, "result_url": url})
            case method, ["v0", "instances", number]:
                name = {"GET": "show", "DELETE": "destroy"}.get(method, "state")
                return name, lambda: self._on_instance(request, world.visible(number), "account")
        return "other", lambda: refusal(404, "not_found")

    def _search(self, query: dict[str, Any]) -> Reply:
        if self._world.strikes("search-quota"):
            return Reply(429, {"error": "search_quota_exceeded"}, {"Retry-After": "40000"})
        machines = [m for m in self._world.machines if m.gpu.stock != "NONE"]
        count = int(query.get("num_gpus", {}).get("eq", 1))
        rows = [
            offer_row(m, count, query.get("type") == "bid", query.get("allocated_storage", 8))
            for m in machines
        ]
        for name, tests in query.items():
            for test, wanted in tests.items() if isinstance(tests, dict) else ():
                rows = [row for row in rows if _passes(searchable(row).get(name), test, wanted)]
        for name, direction in reversed(query.get("order", [["dph_total", "asc"]])):
            rows.sort(key=lambda row: row.get(name) or 0, reverse=direction == "desc")
        return Reply(200, {"offers": rows[: min(query.get("limit", 64), 512)]})

    def _create(self, offer: int, body: dict[str, Any]) -> Reply:
        world = self._world
        count, number = divmod(offer, FIRST_OFFER)
        machine = next((m for m in world.machines if m.number == number), None)
        body = {key: value for key, value in body.items() if value is not None}
        if mistake := invalid(body):
            return mistake
        if world.strikes("create-fails"):
            return Reply(502, b"Bad gateway")
        if machine is None or world.strikes("no-capacity"):
            return refusal(400, "invalid_args", "error 404/3603: no_such_ask")
        if world.strikes("declined"):
            return refusal(400, "invalid_args", "this machine cannot take the instance")
        price = machine.gpu.price * count
        if world.balance < price:
            return refusal(400, "insufficient_credit", "Your account lacks credit")
        is_outbid = body.get("price", price) < price * LOWEST_BID_SHARE
        if is_outbid and body.get("cancel_unavail"):
            return refusal(410, "no_such_ask")
        pod = self._instance(machine, count, body)
        late = world.strikes("create-late")
        world.add(pod, late=late)
        if is_outbid or world.strikes("bid-left-behind"):
            pod.stop("fault")
            return Reply(200, {"success": False})
        if late or world.strikes("create-500"):
            return Reply(502, b"Bad gateway")
        answer = {"success": True, "new_contract": int(pod.id), "instance_api_key": pod.key}
        return Reply(200, answer, ending="never" if world.strikes("create-timeout") else "whole")

    def _instance(
        self, machine: SimulatedMachine, count: int, body: dict[str, Any]
    ) -> SimulatedPod:
        pod_id = str(_FIRST_INSTANCE + len(self._world.pods))
        env = body.get("env", {})
        words = [*filter(None, [body.get("onstart")]), *body.get("args", [])]
        given = words if body.get("runtype") == "args" else []
        pod = SimulatedPod(
            id=pod_id,
            name=body.get("label", ""),
            machine=machine,
            count=count,
            price=body.get("price", machine.gpu.price * count) + STORAGE_COST * body["disk"] / 720,
            image_name=body["image"],
            image=self._world.scenario.image(body["image"]),
            command=given or ["sleep", "86400"],
            env={n: v for n, v in env.items() if not n.startswith("-p ") and _arrives(v)},
            ports=[int(name.rpartition(":")[2]) for name in env if name.startswith("-p ")],
            disk_gb=body["disk"],
            root=self._world.root / pod_id,
            volume=None,
            mount="/workspace",
            request=body,
            keeps_disk_when_stopped=True,
        )
        pod.env |= {"CONTAINER_ID": pod_id, "CONTAINER_API_KEY": pod.key, "GPU_COUNT": str(count)}
        return pod

    def _list(self, query: dict[str, str]) -> Reply:
        world = self._world
        if world.strikes("deprecated"):
            return Reply(200, {"error": "deprecated_endpoint", "instances": []})
        after = int(query.get("after_token", 0))
        rest = [pod for pod in world.living if world.visible(pod.id) and int(pod.id) > after]
        page = rest[: min(int(query.get("limit", 25)), 25, world.scenario.page_size)]
        token = page[-1].id if len(rest) > len(page) else None
        rows = list(map(shown, page))
        return Reply(200, {"success": True, "instances": rows, "next_token": token})

    def _on_instance(self, request: HttpRequest, pod: SimulatedPod | None, caller: str) -> Reply:
        world = self._world
        if request.method == "GET":  # some hosts show their ports only in the list
            hidden = {"ports": None} if pod and pod.machine.number % 2 == 0 else {}
            return Reply(200, {"instances": pod and shown(pod) | hidden})
        if pod is None:
            return refusal(404, "no_such_instance")
        action = "delete" if request.method == "DELETE" else request.json["state"]
        faults = {"delete": "delete-fails", "stopped": "stop-refused", "running": "start-refused"}
        if world.strikes(faults[action]) or (action == "running" and pod.was_outbid):
            return refusal(200, "unavailable", "Required resources are currently unavailable")
        if action == "stopped":
            pod.stop(caller)
        elif action == "running" and pod.state in ("stopped", "dead"):
            pod.restart(wipe=False)
        elif action == "delete" and not world.strikes("delete-ignored"):
            world.delete(pod, caller)
        return Reply(200, {"success": True})

    def _schedule(self, job: dict[str, Any]) -> Reply:
        """Take a call to make later. Here that is at its start, and not on the next hour."""
        target = re.fullmatch(r"/api/v0/instances/(\d+)/", job.get("api_endpoint", ""))
        pod = self._world.visible(target[1]) if target else None
        if pod is None or not job.get("start_time", 0) < job.get("end_time", 0):
            return refusal(400, "invalid_args")
        if (job["request_method"], job["request_body"]) == ("PUT", {"state": "stopped"}):
            pod.stop_at = job["start_time"]
        return Reply(200, {"success": True})

    def _log(self, number: str, request: HttpRequest) -> Reply:
        pod = self._world.visible(number)
        if pod is None or request.key:  # this stands for another host, which must never see a key
            return Reply(403, b"AccessDenied")
        if not pod.starts:
            return Reply(200, f"Error response from daemon: No such container: C.{pod.id}".encode())
        return Reply(200, "\n".join(pod.container_log).encode())


def _passes(value: Any, test: str, wanted: Any) -> bool:
    """Apply one filter of a search. Vast.ai's own client sends numbers as text."""
    if value is None:
        return False
    if type(value) in (int, float):
        wanted = list(map(float, wanted)) if isinstance(wanted, list) else float(wanted)
    return _OPERATORS[test](value, wanted)


def _arrives(value: str) -> bool:
    """Whether a variable reaches the container.

    Users have seen variables dropped whose values hold white space.
    """
    return not re.search(r"\s", value)
