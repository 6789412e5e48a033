"""The pod's side of `podguard port`: connections to its own ports, carried by ordinary calls."""

from __future__ import annotations

import contextlib
import socket
import threading
import time

from ..protocol.messages import MAX_WAIT

_BLOCK = 1 << 20
_FORGOTTEN_AFTER = 300


class Tunnel:
    """Offsets count the bytes of each direction, so that any call can be repeated."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("localhost", port), MAX_WAIT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._unconfirmed, self._confirmed, self._written = b"", 0, 0
        self._has_ended = False
        self.last_used = time.monotonic()

    def read(self, offset: int) -> tuple[bytes, bool]:
        """Return what the server has sent from an offset on, and whether it will send no more."""
        with self._reading:
            self.last_used = time.monotonic()
            if offset > self._confirmed:
                self._unconfirmed, self._confirmed = b"", offset
            if not (self._unconfirmed or self._has_ended):
                try:
                    self._unconfirmed = self._socket.recv(_BLOCK)
                    self._has_ended = not self._unconfirmed
                except socket.timeout:
                    pass
                except OSError:
                    self._has_ended = True
            return self._unconfirmed, self._has_ended

    def write(self, offset: int, data: bytes) -> int:
        """Pass on as much as the server takes, and return its total. No bytes means their end."""
        with self._writing:
            self.last_used, rest = time.monotonic(), data[self._written - offset :]
            with contextlib.suppress(socket.timeout):
                self._written += self._socket.send(rest) if rest else 0
            if not data:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_WR)
            return self._written

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Tunnels:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, Tunnel] = {}

    def __getitem__(self, name: str) -> Tunnel:
        return self._open[name]

    def open(self, name: str, port: int) -> None:
        for other, tunnel in list(self._open.items()):
            if time.monotonic() - tunnel.last_used > _FORGOTTEN_AFTER:
                self.close(other)
        with self._lock:
            if name not in self._open:
                self._open[name] = Tunnel(port)

    def close(self, name: str) -> None:
        if tunnel := self._open.pop(name, None):
            tunnel.close()
