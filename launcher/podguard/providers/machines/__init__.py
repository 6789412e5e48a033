"""What the providers for a user's own machines share: `local`, `ssh` and `slurm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from podguard_entrypoint.errors import UsageError

from ...model.offer import Endpoint
from ..provider import Capabilities

if TYPE_CHECKING:
    from ..connection import Connection
    from ..provider import Provider

OF_A_MACHINE = Capabilities(ends_itself=False, is_free=True, is_a_machine=True, has_volumes=False)


def connect(endpoint: Endpoint, *_: object) -> Provider:
    from .provider import MachineProvider

    return MachineProvider(endpoint)


def reach(endpoint: Endpoint, address: str, _: str | None) -> Connection:
    from .link import RelayedConnection

    return RelayedConnection(endpoint, address)


def checked(hosts: Sequence[str]) -> Sequence[str]:
    """Raises UsageError for a name that `ssh` would take for something else."""
    for host in hosts:
        if host.startswith("-") or not host.isprintable() or " " in host:
            raise UsageError(f"--host takes what ssh does, such as me@server, not {host!r}")
    return hosts
