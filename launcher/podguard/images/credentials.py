"""Registry logins, from Docker's config file and its credential helpers."""

from __future__ import annotations

import base64
import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from podguard_entrypoint.errors import UsageError

from ..plumbing import text
from .reference import DOCKER_HUB
from .source import UnreadableImageError

_HUB_SERVER = "https://index.docker.io/v1/"
_HELPER_TIMEOUT = 5
IDENTITY_TOKEN = "<token>"


class Login(NamedTuple):
    user: str
    secret: str

    @property
    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


def login_for(registry: str) -> Login | None:
    path = Path(os.environ.get("DOCKER_CONFIG") or "~/.docker").expanduser() / "config.json"
    if not path.is_file():
        return None
    server = _HUB_SERVER if registry == DOCKER_HUB else registry
    try:
        config = json.loads(text.read(path))
        helper = _entry(config.get("credHelpers"), server) or config.get("credsStore")
        return (helper and _ask_helper(helper, server)) or _stored(config, server)
    except (UsageError, ValueError, AttributeError, TypeError):
        raise UnreadableImageError(f"{path} is not a valid Docker config") from None


def _entry(table: dict[str, Any] | None, server: str) -> Any:
    def host(name: str) -> str:
        return name.split("://")[-1].split("/")[0].removeprefix("index.")

    return next(
        (value for name, value in (table or {}).items() if host(name) == host(server)), None
    )


def _stored(config: dict[str, Any], server: str) -> Login | None:
    entry = _entry(config.get("auths"), server) or {}
    if entry.get("identitytoken"):
        return Login(IDENTITY_TOKEN, entry["identitytoken"])
    if entry.get("auth"):
        return Login(*base64.b64decode(entry["auth"]).decode().partition(":")[::2])
    return Login(entry["username"], entry.get("password", "")) if entry.get("username") else None


def _ask_helper(helper: str, server: str) -> Login | None:
    try:
        done = subprocess.run(
            [f"docker-credential-{helper}", "get"],
            input=server.encode(),
            capture_output=True,
            timeout=_HELPER_TIMEOUT,
            check=True,
        )
        answer = json.loads(done.stdout)
        return Login(answer["Username"], answer["Secret"])
    except (OSError, subprocess.SubprocessError, ValueError, KeyError):
        return None
