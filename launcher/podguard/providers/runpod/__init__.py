"""RunPod, through its REST API v2."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...model.offer import Endpoint
from ...system import text
from ...system.clock import Clock, Timeouts
from ..provider import BootTime, Capabilities
from ..registration import KeySource, Registration, url_in

if TYPE_CHECKING:
    from ..provider import Provider

_API = "https://api.runpod.io"
_PROXY = "https://{pod}-{port}.proxy.runpod.net"
_KEY_FILE = "~/.runpod/config.toml"


def _locate(variables: Mapping[str, str]) -> Endpoint:
    proxy = url_in(variables, "PODGUARD_RUNPOD_PROXY_URL", _PROXY)
    return Endpoint("runpod", url_in(variables, "RUNPOD_API_BASE_URL", _API), proxy)


def _connect(endpoint: Endpoint, key: str, clock: Clock, timeouts: Timeouts) -> Provider:
    from .api import RunPodApi
    from .provider import RunPod

    return RunPod(RunPodApi(endpoint.url, key, clock, timeouts), endpoint.proxy)


def _stored_keys() -> Iterator[object]:
    path = Path(_KEY_FILE).expanduser()
    if path.is_file():
        config = text.read_toml(path)
        yield config.get("apikey") or config.get("apiKey")  # runpodctl's
        if isinstance(config.get("default"), dict):  # the Python SDK's
            yield config["default"].get("api_key")


REGISTRATION = Registration(
    "runpod",
    _locate,
    _connect,
    KeySource(
        "RUNPOD_API_KEY",
        if_missing=(
            "no RunPod key: create one at https://console.runpod.io/user/settings with the scopes "
            "catalog:read, pods:read and pods:write (and GraphQL read, for logs), then set "
            "RUNPOD_API_KEY; or try --provider sim"
        ),
        if_refused="Check that the key may create pods, with the scope pods:write.",
        in_files=_stored_keys,
        how_to_store=f'put apikey = "KEY" in {_KEY_FILE}',
    ),
    variables=("RUNPOD_API_BASE_URL",),
    # It bills the pull, so wait out the usual ones: 27 to 73 s for a tiny image, 165 s for 16 GB.
    capabilities=Capabilities(late_after=BootTime(75, 7), own_images="runpod"),
)
