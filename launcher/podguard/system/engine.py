"""The connection to a Docker engine, also one behind `ssh://` and the user's own `ssh`."""

from __future__ import annotations

import os
import shlex
import socketserver
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from podguard_entrypoint.errors import PodguardError

from ..exit_codes import EXIT_PROVIDER
from .trace import passing_over
from .transport import describe

if TYPE_CHECKING:
    import docker

_TIMEOUT = 600
_SOCKETS = ("/var/run/docker.sock", "~/.docker/run/docker.sock")


class Relay(socketserver.ThreadingUnixStreamServer):
    """A local socket that leads each connection through an `ssh` of its own, as `docker` does."""

    daemon_threads = True

    def __init__(self, url: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="podguard")
        self.address = f"unix://{self._folder.name}/engine"
        path = urlsplit(url).path.rstrip("/")
        host = ["--host", f"unix://{path}"] if path else []
        self.command = [*_ssh(url), f"docker {shlex.join([*host, 'system', 'dial-stdio'])}"]
        self.complaint = ""
        """Why the latest `ssh` failed, if it did."""
        super().__init__(self.address.removeprefix("unix://"), _Connection)
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            try:
                failed = subprocess.call(
                    self.server.command,
                    stdin=self.request,
                    stdout=self.request,
                    stderr=errors,
                    start_new_session=True,
                )
            except OSError as error:
                self.server.complaint = f"cannot run ssh: {error.strerror}"
                return
            errors.seek(0)
            self.server.complaint = errors.read().strip().rpartition("\n")[2] if failed else ""


@cache
def relay_to(url: str) -> Relay:
    return Relay(url)


def host_name(url: str) -> str | None:
    """Return the machine's own name, for which the URL may give an alias."""
    done = subprocess.run(_ssh(url, "-G"), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    settings = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
    return settings.get("hostname") or urlsplit(url).hostname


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
            relay = relay_to(where)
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
        return host_name(host)
    return where.hostname if where.scheme in ("tcp", "http", "https") else None


def _ssh(url: str, *options: str) -> list[str]:
    """A supervisor has no terminal, so `ssh` may ask nothing."""
    parts = urlsplit(url)
    command = ["ssh", *options, "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"]
    if parts.username:
        command += ["-l", unquote(parts.username)]
    if parts.port:
        command += ["-p", str(parts.port)]
    return [*command, "--", parts.hostname or ""]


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

    with passing_over(Exception):  # a damaged context must not keep a run from its engine
        for context in ContextAPI.contexts() if (config_folder() / "contexts").is_dir() else ():
            if context.Host == host and context.TLSConfig:
                return context.TLSConfig
    return None
