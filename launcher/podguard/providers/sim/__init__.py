"""A local RunPod and Vast.ai, for rehearsing jobs and testing without a GPU or an account.

Its pods are real processes that run the real start command, on a card that is put under them from
outside. It is modelled on the providers' behaviour and has rules of its own, so that
it can disagree with the rest of podguard. Nothing outside this package knows how it works.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...model.offer import Endpoint
from ...system.clock import Clock, Timeouts
from .. import runpod, vast
from ..provider import Capabilities
from ..registration import Registration

if TYPE_CHECKING:
    from ..provider import Provider


def _locate(variables: Mapping[str, str]) -> Endpoint:
    from .scenario import text_of

    return Endpoint("sim", scenario=text_of(variables.get("PODGUARD_SIM_SCENARIO")))


def _connect(endpoint: Endpoint, _key: str, clock: Clock, timeouts: Timeouts) -> Provider:
    """Start the scenario's simulator, and point the real provider's code at it."""
    from .daemon import ensure_running, keep_running_for

    imitated, key = ensure_running(endpoint.scenario)
    (real,) = (
        registration
        for registration in (runpod.REGISTRATION, vast.REGISTRATION)
        if registration.name == imitated.name
    )
    provider = real.open(imitated, key, clock, timeouts)
    provider.registry = imitated.url
    keep_running_for(provider, endpoint.scenario)
    return provider


REGISTRATION = Registration("sim", _locate, _connect, capabilities=Capabilities(is_simulated=True))
