"""The places that rent GPUs. A name leads to a registration, and that to a `Provider`."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from podguard_entrypoint.errors import UsageError

from ..model.offer import Endpoint
from ..system import trace
from ..system.clock import Clock, Timeouts
from . import docker, local, runpod, sim, slurm, ssh, vast
from .provider import Capabilities
from .registration import Registration

if TYPE_CHECKING:
    from .provider import Provider

_BUILT_IN = tuple(each.REGISTRATION for each in (runpod, vast, local, ssh, slurm, docker, sim))
FOR_HOSTS = ssh.REGISTRATION.name
"""The provider that is meant by --host alone."""
_TRACED = (
    "accept",
    "offers",
    "create",
    "get",
    "pods",
    "logs",
    "stop",
    "start",
    "delete",
    "balance",
)
_LONGEST_TRACE = 800
_REGISTERED: dict[str, Registration] = {each.name: each for each in _BUILT_IN}


def register(registration: Registration) -> None:
    _REGISTERED[registration.name] = registration


def registered() -> list[Registration]:
    return list(_REGISTERED.values())


def named(name: str) -> Registration:
    if name not in _REGISTERED:
        raise UsageError(f"there is no provider {name!r}; choose from {', '.join(_REGISTERED)}")
    return _REGISTERED[name]


def listed(names: str) -> list[Registration]:
    """Return the providers of a list such as `runpod,vast`."""
    words = dict.fromkeys(word.strip().lower() for word in names.split(",") if word.strip())
    chosen = [named(word) for word in words or [names]]
    for each in chosen:
        can = each.capabilities
        if len(chosen) > 1 and (can.is_simulated or can.uses_local_images or can.spans_nodes):
            raise UsageError(f"the provider {each.name} cannot be combined with another")
    return chosen


def capabilities(endpoint: Endpoint) -> Capabilities:
    """A stored run may name a provider that we lack, which is then taken to be a usual one."""
    known = _REGISTERED.get(endpoint.name)
    return known.capabilities if known else Capabilities()


def is_simulated(endpoint: Endpoint) -> bool:
    return capabilities(endpoint).is_simulated


def connect(
    endpoint: Endpoint, clock: Clock | None = None, timeouts: Timeouts | None = None
) -> Provider:
    """Return a provider that holds the account's key."""
    registration = named(endpoint.name)
    key = registration.key.require() if registration.key else ""
    trace.hide(key)
    provider = registration.open(endpoint, key, clock or Clock(), timeouts or Timeouts())
    for name in _TRACED:
        setattr(provider, name, partial(_traced, endpoint.name, name, getattr(provider, name)))
    return provider


def _traced(provider: str, name: str, call: Callable[..., Any], *given: Any, **more: Any) -> Any:
    """Make a call to a provider, and put it into the debug log with what came of it."""
    began, outcome = time.monotonic(), {}
    try:
        result = call(*given, **more)
        outcome = {"result": repr(result)[:_LONGEST_TRACE]}
        return result
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}"}
        raise
    finally:
        seconds, arguments = round(time.monotonic() - began, 3), [*map(repr, given)]
        trace.note(f"{provider}.{name}", arguments=arguments, seconds=seconds, **outcome)
