"""A Slurm cluster, here or behind a login host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from podguard_entrypoint.errors import UsageError

from ...model.offer import Endpoint
from .. import machines
from ..registration import Registration

if TYPE_CHECKING:
    from ..provider import Provider


def _hosts(given: Sequence[str]) -> Sequence[str]:
    if given[1:]:
        raise UsageError("--provider slurm takes one --host, the cluster's login host")
    return machines.checked(given) or [""]


def _connect(endpoint: Endpoint, *_: object) -> Provider:
    from .provider import SlurmProvider

    return SlurmProvider(endpoint)


REGISTRATION = Registration(
    "slurm",
    lambda _: Endpoint("slurm"),
    _connect,
    capabilities=replace(machines.OF_A_MACHINE, queues=True, spans_nodes=True),
    reach=machines.reach,
    variables=("SLURM_CONF",),
    hosts=_hosts,
)
