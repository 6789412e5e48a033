"""A Docker engine behind `ssh://`, reached with the system's `ssh` and the user's configuration."""

from __future__ import annotations

import shlex
import socketserver
import subprocess
import tempfile
import threading
from functools import cache
from urllib.parse import unquote, urlsplit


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


def _ssh(url: str, *options: str) -> list[str]:
    """A supervisor has no terminal, so `ssh` may ask nothing."""
    parts = urlsplit(url)
    command = ["ssh", *options, "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=30"]
    if parts.username:
        command += ["-l", unquote(parts.username)]
    if parts.port:
        command += ["-p", str(parts.port)]
    return [*command, "--", parts.hostname or ""]
