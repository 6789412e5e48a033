"""The pod's side of `podguard port` and `podguard ssh`: sockets, carried by ordinary calls."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from typing import Callable

from ..protocol.messages import MAX_WAIT, TUNNEL_PIECE, Received

_FORGOTTEN_AFTER = 300
_WAIT = MAX_WAIT / 2  # for its turn, and again for the socket


class _Turns:
    """Lets calls that travel side by side go on in the order of their positions."""

    def __init__(self) -> None:
        self.position = 0
        self._waiting: dict[int, threading.Event] = {}

    def wait_for(self, position: int) -> None:
        event = self._waiting.setdefault(position, threading.Event())
        if position <= self.position or event.wait(_WAIT):
            self._waiting.pop(position, None)

    def move_to(self, position: int) -> None:
        self.position = position
        if event := self._waiting.get(position):
            event.set()


class Tunnel:
    """Many calls may be under way in each direction, and any of them can be repeated."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_WAIT)
        self._socket = connection
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._reads, self._writes = _Turns(), _Turns()
        self._unconfirmed: dict[int, bytes] = {}
        self.last_used = time.monotonic()

    def read(self, number: int, confirmed: int) -> Received:
        """Return the piece with this number, if it comes in time. An empty one is the end."""
        self.last_used, pieces = time.monotonic(), self._unconfirmed
        for done in [each for each in list(pieces) if each < confirmed]:
            pieces.pop(done, None)
        self._reads.wait_for(number)
        if number == self._reads.position and self._reading.acquire(timeout=_WAIT):
            try:
                if number == self._reads.position:
                    pieces[number] = self._receive()
                    self._reads.move_to(number + 1)
            except socket.timeout:
                pass
            finally:
                self._reading.release()
        piece = pieces.get(number)
        return Received(piece == b"", piece or b"")

    def write(self, offset: int, data: bytes) -> int:
        """Pass on as much as the server takes, and return its total. No bytes means their end."""
        self.last_used = time.monotonic()
        self._writes.wait_for(offset)
        with self._writing:
            written = self._writes.position
            if offset <= written < offset + len(data):
                with contextlib.suppress(socket.timeout):
                    self._writes.move_to(written + self._socket.send(data[written - offset :]))
            elif not data:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_WR)
            return self._writes.position

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(TUNNEL_PIECE)
        except socket.timeout:
            raise
        except OSError:
            return b""


class Tunnels:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, Tunnel] = {}

    def __getitem__(self, name: str) -> Tunnel:
        return self._open[name]

    def open(self, name: str, make: Callable[[], Tunnel]) -> None:
        for other, tunnel in list(self._open.items()):
            if time.monotonic() - tunnel.last_used > _FORGOTTEN_AFTER:
                self.close(other)
        with self._lock:
            if name not in self._open:
                self._open[name] = make()

    def close(self, name: str) -> None:
        if tunnel := self._open.pop(name, None):
            tunnel.close()


def to_port(port: int) -> Tunnel:
    connection = socket.create_connection(("localhost", port), MAX_WAIT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Tunnel(connection)
