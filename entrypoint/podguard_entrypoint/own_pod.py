"""The rented pod that this process runs in, which its own key can stop or delete."""

from __future__ import annotations

import json
import os
import re
from typing import Any, Mapping, NamedTuple

from .gate.facts import Rental

_REFUSAL = rb'"success": *false|"errors": *\[\s*{'  # either may come with a 200


class ApiCall(NamedTuple):
    method: str
    url: str
    body: Any = None


class SelfTermination(NamedTuple):
    """The calls with which a pod may end itself. One API may refuse a key that another takes."""

    key_variable: str
    deletes: tuple[ApiCall, ...]
    stops: tuple[ApiCall, ...]

    @classmethod
    def from_json(cls, text: str) -> SelfTermination:
        """Read what the launcher sent, with this pod's variables in place of each `${NAME}`."""
        key_variable, *groups = json.loads(os.path.expandvars(text))
        deletes, stops = (tuple(ApiCall(*call) for call in group) for group in groups)
        return cls(key_variable, deletes, stops)

    def stop(self) -> bool:
        """End the GPU's bill and keep the volume. Return whether the provider agreed."""
        return any(map(self._ask, self.stops))

    def delete(self) -> bool:
        """Destroy the pod and all but its network volumes. Return whether the provider agreed."""
        return any(map(self._ask, self.deletes))

    def _ask(self, call: ApiCall) -> bool:
        from . import web

        key = os.environ.get(self.key_variable, "")
        status, answer = web.request(call.method, call.url, call.body, key)
        return 200 <= status < 300 and not re.search(_REFUSAL, answer)


def on_runpod(base: str, pod: str) -> SelfTermination:
    url, graphql = f"{base}/v2/pods/{pod}", f"{base}/graphql"
    argument = f'(input:{{podId:"{pod}"}})'
    deletes = (
        ApiCall("DELETE", url),
        ApiCall("POST", f"{url}/action", {"action": "terminate"}),
        ApiCall("POST", graphql, {"query": f"mutation{{podTerminate{argument}}}"}),
    )
    stops = (
        ApiCall("POST", f"{url}/action", {"action": "stop"}),
        ApiCall("POST", graphql, {"query": f"mutation{{podStop{argument}{{id}}}}"}),
    )
    return SelfTermination("RUNPOD_API_KEY", deletes, stops)


def on_vast(base: str, pod: str) -> SelfTermination:
    url = f"{base}/api/v0/instances/{pod}/"
    stop = ApiCall("PUT", url, {"state": "stopped"})
    return SelfTermination("CONTAINER_API_KEY", (ApiCall("DELETE", url),), (stop,))


class OwnPod(NamedTuple):
    provider: str
    id: str
    termination: SelfTermination
    gpus: int
    stop_erases_the_disk: bool


def rental(env: Mapping[str, str]) -> Rental | None:
    """Return what was paid for, if this is a rented pod with GPUs."""
    pod = recognise(env)
    return Rental(pod.gpus, fresh=os.getpid() == 1) if pod and pod.gpus else None


def recognise(env: Mapping[str, str]) -> OwnPod | None:
    """Return the pod that these variables belong to, for an entrypoint that no launcher tells."""
    if env.get("RUNPOD_POD_ID"):
        base = (env.get("RUNPOD_API_BASE_URL") or "https://api.runpod.io").rstrip("/")
        provider, pod = "RunPod", env["RUNPOD_POD_ID"]
        termination = on_runpod(base, pod)
    elif env.get("CONTAINER_ID") and ("VAST_CONTAINERLABEL" in env or "CONTAINER_API_KEY" in env):
        base = (env.get("VAST_URL") or "https://console.vast.ai").rstrip("/")
        provider, pod = "Vast.ai", env["CONTAINER_ID"]
        termination = on_vast(base, pod)
    else:
        return None
    count = env.get("RUNPOD_GPU_COUNT") or env.get("GPU_COUNT") or ""
    gpus = int(count) if count.isdigit() else 1
    return OwnPod(provider, pod, termination, gpus, stop_erases_the_disk=provider == "RunPod")
