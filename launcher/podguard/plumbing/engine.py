"""The connection to a Docker engine."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from podguard_entrypoint.errors import PodguardError

from ..exit_codes import EXIT_PROVIDER
from .transport import describe

if TYPE_CHECKING:
    import docker

_SOCKETS = ("/var/run/docker.sock", "~/.docker/run/docker.sock")


class NoEngineError(PodguardError):
    exit_code = EXIT_PROVIDER


def address(host: str = "") -> str | None:
    """Return where an engine might be, without the cost of importing the SDK."""
    sockets = (os.path.expanduser(path) for path in _SOCKETS)
    default = next((f"unix://{path}" for path in sockets if os.path.exists(path)), None)
    return host or os.environ.get("DOCKER_HOST") or default


def connect(host: str = "", timeout: int = 600) -> docker.DockerClient:
    import docker

    where = address(host)
    if where is None:
        raise NoEngineError("no Docker engine was found; start one, or set DOCKER_HOST")
    try:
        return docker.from_env(environment={**os.environ, "DOCKER_HOST": where}, timeout=timeout)
    except (docker.errors.DockerException, OSError) as error:
        raise NoEngineError(
            f"cannot reach the Docker engine at {where}: {describe(error)}"
        ) from None
