"""The gates of a job's nodes, each connected to the first, telling each other what they find."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import selectors
import socket
import struct
import time
from typing import Any, Sequence

from ..probes.files import read_text
from .membership import Membership

_GREETING = "podguard-nodes-1"
_CONNECT, _RETRY, _MARGIN = 5.0, 0.2, 10.0
_LONGEST_MESSAGE = 16 << 20
_ADDRESS_OF_AN_INTERFACE = 0x8915  # SIOCGIFADDR


class AbsentNodesError(Exception):
    def __init__(self, ranks: Sequence[int], detail: str = "") -> None:
        super().__init__(detail)
        self.ranks = ranks


class _Peer:
    """Lines of JSON over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_MARGIN)
        self.connection = connection
        self._buffer = b""

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # which the next wait for it shows
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def take(self) -> Any:
        """Read what has come, and return it if it is whole. Raises OSError or ValueError."""
        block = self.connection.recv(1 << 16)
        self._buffer += block
        if not block or len(self._buffer) > _LONGEST_MESSAGE:
            raise ConnectionError("the connection was closed")
        if not self._buffer.endswith(b"\n"):
            return None
        line, self._buffer = self._buffer, b""
        return json.loads(line)


class Meeting:
    """Making one waits for all nodes. That and `share` raise AbsentNodesError on every node."""

    def __init__(self, member: Membership) -> None:
        self._member = member
        self._peers: dict[int, _Peer] = {}
        try:
            if member.rank:
                self._join()
            else:
                self._welcome()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for peer in self._peers.values():
            peer.connection.close()

    @property
    def head_address(self) -> str:
        """As this node reaches it, whatever its name may mean here."""
        peer = self._peers.get(0)
        return _plain(peer.connection.getpeername()[0]) if peer else self._own_address

    @property
    def interface(self) -> str | None:
        """The one by which this node reaches the others."""
        return interface_with(self._own_address)

    def share(self, value: Any, timeout: float) -> list[Any]:
        """Return every node's value, by rank."""
        if self._member.rank:
            self._peers[0].send([value])
            return self._from_the_head(timeout + _MARGIN)
        came, deadline = {0: value}, time.monotonic() + timeout
        with selectors.DefaultSelector() as selector:
            for rank, peer in self._peers.items():
                selector.register(peer.connection, selectors.EVENT_READ, rank)
            while selector.get_map() and (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    with contextlib.suppress(OSError, ValueError):
                        if (message := self._peers[key.data].take()) is None:
                            continue
                        came[key.data] = message[0]
                    selector.unregister(key.fileobj)
        return self._announce(came)

    @property
    def _own_address(self) -> str:
        return _plain(next(iter(self._peers.values())).connection.getsockname()[0])

    def _welcome(self) -> None:
        member, deadline = self._member, time.monotonic() + self._member.timeout
        with listen(member.port) as listener, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while len(self._peers) < member.nodes - 1 and (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    if key.data is None:
                        peer = _Peer(listener.accept()[0])
                        selector.register(peer.connection, selectors.EVENT_READ, peer)
                    elif not self._hear_out(key.data):
                        selector.unregister(key.fileobj)
                        key.data.connection.close()
        self._announce(dict.fromkeys([0, *self._peers]))

    def _hear_out(self, peer: _Peer) -> bool:
        """Return False for a stranger, and for a node that has left again."""
        try:
            if (message := peer.take()) is not None:
                greeting, nodes, rank = message
                if (greeting, nodes) != (_GREETING, self._member.nodes) or not 0 < rank < nodes:
                    return False
                self._peers[rank] = peer
        except (OSError, ValueError, TypeError):
            self._peers = {rank: each for rank, each in self._peers.items() if each is not peer}
            return False
        return True

    def _announce(self, came: dict[int, Any]) -> list[Any]:
        absent = [rank for rank in range(self._member.nodes) if rank not in came]
        values = [came[rank] for rank in sorted(came)]
        for peer in self._peers.values():
            peer.send([absent, values])
        if absent:
            raise AbsentNodesError(absent)
        return values

    def _join(self) -> None:
        member, deadline = self._member, time.monotonic() + self._member.timeout
        while not self._peers:
            try:  # its name may not exist yet
                self._peers[0] = _Peer(
                    socket.create_connection((member.head, member.port), _CONNECT)
                )
            except (OSError, UnicodeError) as error:
                if time.monotonic() >= deadline:
                    raise AbsentNodesError([0], f"port {member.port}: {error}") from None
                time.sleep(_RETRY)
        self._peers[0].send([_GREETING, member.nodes, member.rank])
        self._from_the_head(member.timeout + _MARGIN)

    def _from_the_head(self, timeout: float) -> list[Any]:
        head, message = self._peers[0], None
        head.connection.settimeout(timeout)
        try:
            while message is None:
                message = head.take()
            absent, values = message
        except (OSError, ValueError, TypeError) as error:
            raise AbsentNodesError([0], str(error)) from None
        if absent:
            raise AbsentNodesError(absent)
        return list(values)


def listen(port: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def unused_port() -> int:
    with listen(0) as listener:
        return int(listener.getsockname()[1])


def interface_with(address: str) -> str | None:
    import fcntl

    packed = ipaddress.ip_address(address.partition("%")[0]).packed
    for words in map(str.split, read_text("/proc/net/if_inet6").splitlines()):
        if words[0] == packed.hex():
            return words[-1]
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                request = struct.pack("256s", os.fsencode(name))
                if fcntl.ioctl(probe, _ADDRESS_OF_AN_INTERFACE, request)[20:24] == packed:
                    return name
    return None


def _plain(address: str) -> str:
    return address[len("::ffff:") :] if address.startswith("::ffff:") else address
