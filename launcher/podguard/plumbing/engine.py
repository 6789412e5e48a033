"""The connection to a Docker engine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from podguard_entrypoint.errors import PodguardError

from ..exit_codes import EXIT_PROVIDER
from . import engine_over_ssh
from .transport import describe

if TYPE_CHECKING:
    import docker

_TIMEOUT = 600
_SOCKETS = ("/var/run/docker.sock", "~/.docker/run/docker.sock")


class NoEngineError(PodguardError):
    exit_code = EXIT_PROVIDER


def chosen(variables: Mapping[str, str]) -> str:
    """Return the engine that the `docker` command would use, or nothing for the default one."""
    return variables.get("DOCKER_HOST") or _of_context(variables.get("DOCKER_CONTEXT"))


def config_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("DOCKER_CONFIG") or "~/.docker"))


def address(host: str) -> str | None:
    """Return where an engine might be, without the cost of importing the SDK."""
    sockets = (os.path.expanduser(path) for path in _SOCKETS)
    default = next((f"unix://{path}" for path in sockets if os.path.exists(path)), None)
    return host or os.environ.get("DOCKER_HOST") or default


def connect(host: str) -> docker.DockerClient:
    import docker

    where = address(host)
    if where is None:
        raise NoEngineError("no Docker engine was found; start one, or set DOCKER_HOST")
    relay = None
    try:
        if where.startswith("ssh://"):
            relay = engine_over_ssh.relay_to(where)
            return docker.DockerClient(relay.address, timeout=_TIMEOUT)
        if tls := _certificates_for(where):
            return docker.DockerClient(where, timeout=_TIMEOUT, tls=tls)
        return docker.from_env(environment={**os.environ, "DOCKER_HOST": where}, timeout=_TIMEOUT)
    except (docker.errors.DockerException, OSError, ValueError) as error:
        why = (relay and relay.complaint) or describe(error)
        raise NoEngineError(f"cannot reach the Docker engine at {where}: {why}") from None


def machine_of(host: str) -> str | None:
    """Return the name of the machine on which a remote engine publishes its ports."""
    where = urlsplit(host)
    if where.scheme == "ssh":
        return engine_over_ssh.host_name(host)
    return where.hostname if where.scheme in ("tcp", "http", "https") else None


def _of_context(name: str | None) -> str:
    if not (config_folder() / "contexts").is_dir():
        return ""
    from docker import ContextAPI

    try:
        context = ContextAPI.get_context(name)
    except Exception as error:  # the SDK raises Exception itself for a damaged context
        raise NoEngineError(f"cannot read the Docker context: {error}") from None
    if name and context is None:
        raise NoEngineError(f"there is no Docker context {name!r}")
    return (context.Host or "") if context and context.Name != "default" else ""


def _certificates_for(host: str) -> docker.TLSConfig | None:
    """Return those of a context for this engine, which need not be the current one any more."""
    from docker import ContextAPI

    with contextlib.suppress(Exception):  # a damaged context must not keep a run from its engine
        for context in ContextAPI.contexts() if (config_folder() / "contexts").is_dir() else ():
            if context.Host == host and context.TLSConfig:
                return context.TLSConfig
    return None
