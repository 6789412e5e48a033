"""A pod's network, as far as Python's sockets go: its published ports, and its line out."""

from __future__ import annotations

import errno
import os
import time
import weakref
from typing import Any

from . import gauges, settings

_SLOW_LINE = 270_000  # bytes a second
_outgoing: weakref.WeakSet[Any] = weakref.WeakSet()


def patch(module: Any) -> None:
    if module.__name__ == "ssl":
        _meter(module.SSLSocket, "read", lambda connection: not connection.server_side)
        _meter_sending(module.SSLSocket, "send", lambda _: True)  # its `sendall` calls this
        return
    if not settings().get("has_own_network"):
        _publish_ports(module.socket)
    _route(module.socket)
    for name in ("recv", "recv_into"):
        _meter(module.socket, name, _outgoing.__contains__)
    for name in ("send", "sendall"):
        _meter_sending(module.socket, name, _outgoing.__contains__)


def _publish_ports(kind: Any) -> None:
    """Put them on loopback, as a container runtime would on its host."""
    bind = kind.bind

    def bind_published(self: Any, address: Any) -> None:
        is_public = isinstance(address, tuple) and address[0] in ("", "0.0.0.0")
        ports = settings().get("ports", {})
        bind(self, ("127.0.0.1", ports.get(str(address[1]), address[1])) if is_public else address)

    kind.bind = bind_published


def _route(kind: Any) -> None:
    connect = kind.connect

    def connect_if_routed(self: Any, address: Any) -> None:
        if isinstance(address, tuple):
            if settings()["fault"] == "no-network":
                raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
            _outgoing.add(self)
        connect(self, address)

    kind.connect = connect_if_routed


def _meter(kind: Any, name: str, is_a_download: Any) -> None:
    read, is_slow = getattr(kind, name), settings()["fault"] == "slow-network"

    def read_from_the_line(self: Any, *arguments: Any, **options: Any) -> Any:
        result = read(self, *arguments, **options)
        if is_a_download(self):
            count = result if isinstance(result, int) else len(result)
            gauges.note_received(count)
            if is_slow:
                time.sleep(count / _SLOW_LINE)
        return result

    setattr(kind, name, read_from_the_line)


def _meter_sending(kind: Any, name: str, leaves_the_pod: Any) -> None:
    send = getattr(kind, name)

    def send_on_the_line(self: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        count = send(self, data, *arguments, **options)
        if leaves_the_pod(self):
            gauges.note_sent(memoryview(data).nbytes if count is None else count)
        return count

    setattr(kind, name, send_on_the_line)
