"""Carries connections to a port on this machine's loopback on to a port in the pod."""

from __future__ import annotations

import contextlib
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable

from .channel import AgentError
from .retrying_channel import PodGoneError, RetryingChannel

_BLOCK = 1 << 18
_FAILURES = (AgentError, PodGoneError, OSError)


class Forwarder(socketserver.ThreadingTCPServer):
    """Listens on a local port, and forwards each connection to the pod.

    Raises OSError if the local port cannot be had. Port 0 takes any that is free.
    """

    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 64

    def __init__(
        self, channel: RetryingChannel, local: int, remote: int, on_refusal: Callable[[], None]
    ) -> None:
        super().__init__(("127.0.0.1", local), _Connection)
        self.channel, self.remote, self.on_refusal = channel, remote, on_refusal


class _Connection(socketserver.BaseRequestHandler):
    server: Forwarder
    request: socket.socket

    def handle(self) -> None:
        self._name, channel = secrets.token_hex(8), self.server.channel
        try:
            channel.call("tunnel_open", tunnel=self._name, port=self.server.remote)
        except (AgentError, PodGoneError):
            return self.server.on_refusal()
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sender = threading.Thread(target=self._send, daemon=True)
        sender.start()
        with contextlib.suppress(*_FAILURES):
            self._receive()
            sender.join()  # a server may have said all, and still be listening
        return self._close()

    def _receive(self) -> None:
        offset, has_ended = 0, False
        while not has_ended:
            answer, data = self.server.channel.call("tunnel_read", tunnel=self._name, offset=offset)
            self.request.sendall(data)
            offset, has_ended = offset + len(data), answer["has_ended"]
        self.request.shutdown(socket.SHUT_WR)

    def _send(self) -> None:
        offset = 0
        try:
            while data := self.request.recv(_BLOCK):
                while data:
                    written = self._write(offset, data)
                    offset, data = written, data[written - offset :]
            self._write(offset, b"")
        except AgentError:
            pass  # the server takes no more, and what it has answered is still to be read
        except (PodGoneError, OSError):
            self._close()

    def _write(self, offset: int, data: bytes) -> int:
        answer, _ = self.server.channel.call("tunnel_write", data, tunnel=self._name, offset=offset)
        return int(answer["written"])

    def _close(self) -> None:
        with contextlib.suppress(*_FAILURES):
            self.server.channel.call("tunnel_close", tunnel=self._name)
