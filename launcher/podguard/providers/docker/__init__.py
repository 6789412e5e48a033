"""A Docker engine as a provider, for rehearsing a job on one's own GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...model.offer import Endpoint
from ..provider import Capabilities
from ..registration import Registration

if TYPE_CHECKING:
    from ..provider import Provider


def _locate(variables: Mapping[str, str]) -> Endpoint:
    from ...system import engine

    return Endpoint("docker", engine.chosen(variables))


def _connect(endpoint: Endpoint, *_: object) -> Provider:
    from .provider import DockerProvider

    return DockerProvider(endpoint.url)


REGISTRATION = Registration(
    "docker",
    _locate,
    _connect,
    variables=("DOCKER_HOST", "DOCKER_CONTEXT"),
    capabilities=Capabilities(
        ends_itself=False,
        is_free=True,
        uses_local_images=True,
        needs_certificate=True,
        answers_at_once=True,
    ),
)
