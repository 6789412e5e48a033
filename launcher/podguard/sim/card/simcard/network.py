"""Publishes a pod's ports on loopback, as a container runtime would on its host."""

from __future__ import annotations

from typing import Any

from . import settings


def patch(socket: Any) -> None:
    bind = socket.socket.bind

    def bind_published(self: Any, address: Any) -> None:
        is_public = isinstance(address, tuple) and address[0] in ("", "0.0.0.0")
        ports = settings().get("ports", {})
        bind(self, ("127.0.0.1", ports.get(str(address[1]), address[1])) if is_public else address)

    socket.socket.bind = bind_published
