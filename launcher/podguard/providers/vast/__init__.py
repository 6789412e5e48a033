"""Vast.ai, a market of single machines that also sells them by bid."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ... import data
from ...model.offer import Endpoint
from ...system import text
from ...system.clock import Clock, Timeouts
from ..provider import BootTime, Capabilities
from ..registration import KeySource, Registration, url_in

if TYPE_CHECKING:
    from ..provider import Provider

_API = "https://console.vast.ai"


def _locate(variables: Mapping[str, str]) -> Endpoint:
    return Endpoint("vast", url_in(variables, "VAST_URL", _API))


def _connect(endpoint: Endpoint, key: str, clock: Clock, timeouts: Timeouts) -> Provider:
    from .api import VastApi
    from .provider import Vast

    return Vast(VastApi(endpoint.url, key, clock, timeouts))


def _stored_keys() -> Iterator[object]:
    folder = Path(os.path.expanduser(os.environ.get("XDG_CONFIG_HOME") or "~/.config"), "vastai")
    for path in (folder / "vast_api_key", Path("~/.vast_api_key").expanduser()):
        if path.is_file():
            yield text.read(path)


REGISTRATION = Registration(
    "vast",
    _locate,
    _connect,
    KeySource(
        "VAST_API_KEY",
        if_missing=(
            "no Vast.ai key: create one at https://cloud.vast.ai/manage-keys/ with the scopes "
            "misc, user_read, instance_read and instance_write, then set VAST_API_KEY"
        ),
        if_refused="Check that the key may create instances, with the scope instance_write.",
        in_files=_stored_keys,
        how_to_store="put the key in ~/.config/vastai/vast_api_key",
    ),
    variables=("VAST_URL",),
    gpu_names=lambda: data.load("vast_gpus")["names"],
    capabilities=Capabilities(
        has_volumes=False,
        needs_certificate=True,
        hides_doubtful_offers=True,
        own_images="vast",
        # Below the median, 69 s for 1.3 GB: the slow hosts are so slow that a race pays for itself.
        late_after=BootTime(40, 12),
    ),
)
