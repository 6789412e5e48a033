"""The agent's port. It is public, so without the lease's secret it only ever says 401."""

from __future__ import annotations

import hmac
import os
import socket
import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Callable

from ..files.local import remove_path
from ..protocol import calls, wire
from ..protocol.messages import Failure
from .handlers import Handlers

BodyReader = Callable[[BaseHTTPRequestHandler], bytes]


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(
        self,
        address: tuple[str, int] | str,
        secret_hash: str,
        pem: str | None,
        handlers: Handlers,
        on_contact: Callable[[int, str], None],
        read_body: BodyReader,
    ) -> None:
        """A path as the address makes it a socket in a folder that others cannot enter."""
        if isinstance(address, str):
            self.address_family = socket.AF_UNIX
        super().__init__(address, _Handler)  # type: ignore[arg-type]
        self.secret_hash = secret_hash
        self.handlers = handlers
        self.read_body = read_body
        self.on_contact = on_contact
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            # Shaking hands in the request's own thread keeps a silent caller from blocking others.
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def server_bind(self) -> None:
        if self.address_family != socket.AF_UNIX:
            super().server_bind()
            return
        folder, name = os.path.split(str(self.server_address))
        path = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}/{name}"  # its own may be too long
        remove_path(path)
        self.socket.bind(path)
        os.chmod(path, 0o666)  # in a container we are root, and the steward is not

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Say nothing: strangers and broken connections are routine on a public port."""


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = 60

    def setup(self) -> None:
        super().setup()
        if self.server.address_family != socket.AF_UNIX:
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def do_POST(self) -> None:
        given = wire.checksum(self.headers.get("Authorization", "").encode())
        if not hmac.compare_digest(given, self.server.secret_hash):
            self.send_error(401)
            return
        verb = self.path.rpartition("/")[2]
        self.server.on_contact(int(self.headers.get("Content-Length", 0)), verb)
        message = self.server.read_body(self)
        if wire.checksum(message) != self.headers.get(wire.CHECKSUM_HEADER):
            self.close_connection = True
            self._answer(400, wire.pack(Failure("the request was damaged")))
            return
        try:
            status, answer = 200, wire.pack(self._dispatch(message))
        except Exception as error:  # the launcher shows it; the agent must live on
            status, answer = 422, wire.pack(Failure.of(error))
        self.server.on_contact(len(answer), verb)
        self._answer(status, answer)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.close_connection = True
        self.send_response_only(401)
        self.send_header("Content-Length", "0")
        self.send_header("Connection", "close")
        self.end_headers()

    def _dispatch(self, message: bytes) -> object:
        prefix, _, verb = self.path.rpartition("/")
        if prefix != f"/v{wire.VERSION}" or verb not in calls.BY_VERB:
            raise LookupError(f"there is no {self.path}")
        return self.server.handlers.answer(wire.unpack(calls.BY_VERB[verb], message))

    def _answer(self, status: int, message: bytes) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(len(message)))
        self.send_header(wire.CHECKSUM_HEADER, wire.checksum(message))
        self.end_headers()
        self.wfile.write(message)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: requests would push the lines that matter out of the provider's log."""
