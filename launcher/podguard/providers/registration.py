"""What podguard must know of a provider before it talks to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.web import is_url

from ..model.offer import Endpoint
from ..system.clock import Clock, Timeouts
from .connection import Connection, HttpConnection
from .provider import Capabilities, Provider


@dataclass(frozen=True)
class KeySource:
    """Where an account's key is kept, and what to tell a user who lacks one."""

    variable: str
    if_missing: str
    if_refused: str = "Check that the key may create pods."
    in_files: Callable[[], Iterable[object]] = tuple
    """Yields what the provider's own tools have stored as the key."""
    how_to_store: str = ""
    """Completes "For slots to find it, ..."."""

    @property
    def is_set(self) -> bool:
        return any(self.from_environment()) or any(self.from_files())

    def require(self) -> str:
        key = next(self.from_environment(), None) or next(self.from_files(), None)
        if key is None:
            raise UsageError(self.if_missing)
        if not (key.isascii() and key.isprintable()) or " " in key:
            raise UsageError("your account key holds spaces or characters that no key has")
        return key

    def from_environment(self) -> Iterator[str]:
        if key := os.environ.get(self.variable, "").strip():
            yield key

    def from_files(self) -> Iterator[str]:
        return (key.strip() for key in self.in_files() if isinstance(key, str) and key.strip())


@dataclass(frozen=True)
class Registration:
    """All that the rest of podguard knows of one provider. Making it must import nothing slow."""

    name: str
    locate: Callable[[Mapping[str, str]], Endpoint]
    """Finds the provider, given the user's variables."""
    connect: Callable[[Endpoint, str, Clock, Timeouts], Provider]
    """Is given the account's key, or an empty one if there is no `key`. Sends no request yet."""
    key: KeySource | None = None
    capabilities: Capabilities = Capabilities()
    reach: Callable[[Endpoint, str, str | None], Connection] = HttpConnection
    """Is given a pod's address and the fingerprint of its certificate. It has no key."""
    variables: tuple[str, ...] = ()
    """The user's variables that affect it, apart from podguard's own. A schedule keeps them."""
    gpu_names: Callable[[], Iterable[str]] = tuple
    """Yields the provider's own names for GPUs, which --gpu accepts as they are."""
    hosts: Callable[[Sequence[str]], Sequence[str]] | None = None
    """Is given the names in --host, and returns those of its endpoints. Raises UsageError."""

    def endpoints(
        self, variables: Mapping[str, str], hosts: Sequence[str], folder: str
    ) -> list[Endpoint]:
        """`folder` is where a machine is to keep its runs."""
        endpoint = self.locate(variables)
        if self.capabilities.is_a_machine:
            endpoint = replace(endpoint, folder=folder)
        return [replace(endpoint, url=h) for h in self.hosts(hosts)] if self.hosts else [endpoint]

    def open(self, endpoint: Endpoint, key: str, clock: Clock, timeouts: Timeouts) -> Provider:
        provider = self.connect(endpoint, key, clock, timeouts)
        if not hasattr(provider, "capabilities"):  # the simulator has those of what it imitates
            provider.capabilities = self.capabilities
        return provider


def url_in(variables: Mapping[str, str], name: str, default: str) -> str:
    url = (variables.get(name) or default).rstrip("/")
    if not is_url(url):
        raise UsageError(f"{name} must be a URL that starts with https:// or http://")
    return url
