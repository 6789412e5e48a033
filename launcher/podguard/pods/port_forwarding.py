"""Carries connections to a port on this machine's loopback on to a port in the pod."""

from __future__ import annotations

import secrets
import socket
import socketserver
import threading
from collections.abc import Callable

from podguard_entrypoint.protocol import calls

from ..system.trace import passing_over
from .channel import AgentError, PodGoneError, RetryingChannel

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
            channel.call(calls.TunnelOpen(self._name, self.server.remote))
        except (AgentError, PodGoneError):
            self.server.on_refusal()
            return
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sender = threading.Thread(target=self._send, daemon=True)
        sender.start()
        with passing_over(*_FAILURES):
            self._receive()
            sender.join()  # a server may have said all, and still be listening
        self._close()

    def _receive(self) -> None:
        offset, has_ended = 0, False
        while not has_ended:
            has_ended, data = self.server.channel.call(calls.TunnelRead(self._name, offset))
            self.request.sendall(data)
            offset += len(data)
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
        return self.server.channel.call(calls.TunnelWrite(self._name, offset, data)).written

    def _close(self) -> None:
        with passing_over(*_FAILURES):
            self.server.channel.call(calls.TunnelClose(self._name))
