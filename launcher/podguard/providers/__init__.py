"""The places that rent GPUs, behind the one interface in `base.py`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.web import is_url

from ..plumbing.clock import Clock, Patience

if TYPE_CHECKING:
    from .base import Provider

_RUNPOD_API = "https://api.runpod.io"
_RUNPOD_PROXY = "https://{pod}-{port}.proxy.runpod.net"
_VAST_API = "https://console.vast.ai"


@dataclass(frozen=True)
class Endpoint:
    """Where a run's provider is. It is stored with the run, and so holds no key."""

    name: str
    url: str = ""
    proxy: str = ""
    scenario: str = ""
    """For the simulator, the scenario's text."""

    @classmethod
    def from_environment(cls, name: str) -> Endpoint:
        env = os.environ
        if name == "sim":
            from ..sim.scenario import chosen_text

            return cls(name, scenario=chosen_text())
        if name == "docker":
            return cls(name, env.get("DOCKER_HOST", ""))
        if name == "vast":
            return cls(name, _url("VAST_URL", _VAST_API))
        proxy = _url("PODGUARD_RUNPOD_PROXY_URL", _RUNPOD_PROXY)
        return cls(name, _url("RUNPOD_API_BASE_URL", _RUNPOD_API), proxy)


def connect(
    endpoint: Endpoint, clock: Clock | None = None, patience: Patience | None = None
) -> Provider:
    """Return a provider. Only the simulator is started by this; no request is sent yet."""
    from . import keys

    if endpoint.name == "docker":
        from .docker import DockerProvider

        return DockerProvider(endpoint.url)
    registry = None
    if endpoint.name == "sim":
        from ..sim.daemon import ensure_running

        endpoint, key = ensure_running(endpoint.scenario)
        registry = endpoint.url
    else:
        key = keys.require(endpoint.name)
    pacing = (clock or Clock(), patience or Patience())
    if endpoint.name == "vast":
        from .vast import Vast, VastApi

        return Vast(VastApi(endpoint.url, key, *pacing), registry)
    from .runpod import RunPod, RunPodApi

    return RunPod(RunPodApi(endpoint.url, key, *pacing), endpoint.proxy, registry)


def _url(variable: str, default: str) -> str:
    url = (os.environ.get(variable) or default).rstrip("/")
    if not is_url(url):
        raise UsageError(f"{variable} must be a URL that starts with https:// or http://")
    return url
