"""Any machines that the system's `ssh` reaches."""

from __future__ import annotations

from collections.abc import Sequence

from podguard_entrypoint.errors import UsageError

from ...model.offer import Endpoint
from .. import machines
from ..registration import Registration


def _hosts(given: Sequence[str]) -> Sequence[str]:
    if not given:
        raise UsageError("--provider ssh needs --host, such as --host me@server")
    return machines.checked(given)


REGISTRATION = Registration(
    "ssh",
    lambda _: Endpoint("ssh"),
    machines.connect,
    capabilities=machines.OF_A_MACHINE,
    reach=machines.reach,
    hosts=_hosts,
)
