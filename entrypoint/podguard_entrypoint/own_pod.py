"""The rented pod that this process runs in, which its own key can stop or delete."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from .facts import Rental


class OwnPod(NamedTuple):
    provider: str
    id: str
    key: str
    url: str
    gpus: int

    def stop(self) -> bool:
        """End the GPU's bill and keep the volume. Return whether the provider agreed."""
        if self.provider == "RunPod":
            return self._ask("POST", f"{self.url}/action", {"action": "stop"})
        return self._ask("PUT", self.url, {"state": "stopped"})

    def delete(self) -> bool:
        """Destroy the pod and all but its network volumes. Return whether the provider agreed."""
        return self._ask("DELETE", self.url)

    def _ask(self, method: str, url: str, body: Any = None) -> bool:
        from . import web

        status, answer = web.request(method, url, body, self.key)
        return 200 <= status < 300 and b'"success":false' not in answer.replace(b" ", b"")


def rental(env: Mapping[str, str]) -> Rental | None:
    """Return what was paid for, if this is a rented pod with GPUs."""
    pod = recognise(env)
    return Rental(pod.gpus) if pod and pod.gpus else None


def recognise(env: Mapping[str, str]) -> OwnPod | None:
    count = env.get("RUNPOD_GPU_COUNT") or env.get("GPU_COUNT") or ""
    gpus = int(count) if count.isdigit() else 1
    if env.get("RUNPOD_POD_ID"):
        base = (env.get("RUNPOD_API_BASE_URL") or "https://api.runpod.io").rstrip("/")
        pod, key = env["RUNPOD_POD_ID"], env.get("RUNPOD_API_KEY", "")
        return OwnPod("RunPod", pod, key, f"{base}/v2/pods/{pod}", gpus)
    if env.get("CONTAINER_ID") and ("VAST_CONTAINERLABEL" in env or "CONTAINER_API_KEY" in env):
        base = (env.get("VAST_URL") or "https://console.vast.ai").rstrip("/")
        pod, key = env["CONTAINER_ID"], env.get("CONTAINER_API_KEY", "")
        return OwnPod("Vast.ai", pod, key, f"{base}/api/v0/instances/{pod}/", gpus)
    return None
