"""Carries connections to a port on this machine's loopback on to a port in the pod."""

from __future__ import annotations

import socket
import socketserver
from collections.abc import Callable

from podguard_entrypoint.protocol import calls

from ..system.trace import passing_over
from .channel import AgentError, PodGoneError, RetryingChannel
from .tunnel import FAILURES, RemoteSocket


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
        channel, tunnel = self.server.channel, RemoteSocket(self.server.channel)
        try:
            channel.call(calls.TunnelOpen(tunnel.name, self.server.remote))
        except (AgentError, PodGoneError):
            self.server.on_refusal()
            return
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sender = tunnel.send_in_the_background(self.request.recv)
        with passing_over(*FAILURES):
            for data in tunnel.received():
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_WR)
            sender.join()  # a server may have said all, and still be listening
        tunnel.close()
