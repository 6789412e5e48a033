"""Serves a world on loopback."""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qsl, urlsplit

from .apis import runpod
from .apis.exchange import HttpRequest, Reply
from .apis.registry import SimulatedRegistry
from .apis.runpod import SimulatedRunPod
from .apis.vast import SimulatedVast
from .scenario import Scenario
from .world import ACCOUNT_KEY, LoggedCall, World

_TICK = 0.02
_STREAM_STAYS_OPEN = 30


class Simulator(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.proxy_url = self.url + runpod.PROXY_TEMPLATE
        self.world = World(scenario, Path(tempfile.mkdtemp(prefix="podguard-sim-")).resolve())
        self.last_request = time.time()
        self.offline = False
        """Whether callers other than pods find the network down."""
        self._registry = SimulatedRegistry(self.world)
        self._runpod, self._vast = SimulatedRunPod(self.world), SimulatedVast(self.world, self.url)
        self._closed = threading.Event()

    def __enter__(self) -> Simulator:
        threading.Thread(target=self.serve_forever, args=(_TICK,), daemon=True).start()
        threading.Thread(target=self._keep_time, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.shutdown()
        self.server_close()
        with self.world.lock:
            self.world.close()
        shutil.rmtree(self.world.root, ignore_errors=True)

    def answer(self, request: HttpRequest, target: str) -> Reply:
        self.last_request = time.time()
        from_pod = request.key.startswith("pod-")
        if self.offline and not from_pod:
            return Reply(0, ending="never")
        if runpod.PROXY_ROUTE.fullmatch(request.path):
            return runpod.forward(self.world, request)
        with self.world.lock:
            if SimulatedRegistry.ROUTE.fullmatch(request.path):
                return self._registry.handle(request)
            api = self._vast if request.path.startswith("/api/") else self._runpod
            reply = api.handle(request)
            caller = "account" if request.key == ACCOUNT_KEY else "pod" if from_pod else "stranger"
            call = LoggedCall(
                time.time(), request.method, target, caller, request.json, reply.status, reply.body
            )
            self.world.calls.append(call)
            return reply

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # callers hang up all the time
            super().handle_error(request, client_address)

    def _keep_time(self) -> None:
        while not self._closed.wait(_TICK):
            with self.world.lock, contextlib.suppress(FileNotFoundError):
                self.world.tick()


class _Handler(BaseHTTPRequestHandler):
    server: Simulator
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self) -> None:
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = cast(dict[str, str], self.headers)
        request = HttpRequest(self.command, url.path, dict(parse_qsl(url.query)), headers, body)
        reply = self.server.answer(request, self.path)
        time.sleep(reply.delay)
        self.close_connection |= reply.ending != "whole"
        if reply.ending == "never":
            return
        is_json = not isinstance(reply.body, bytes)
        data = json.dumps(reply.body).encode() if is_json else reply.body
        defaults = {"Content-Type": "application/json"} if is_json else {}
        length = {} if reply.ending == "open" else {"Content-Length": str(len(data))}
        self.send_response_only(reply.status)
        for name, value in (defaults | reply.headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if reply.ending == "cut" else data)
        if reply.ending == "open":
            self.connection.settimeout(_STREAM_STAYS_OPEN)
            self.connection.recv(1)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: the world's ledger records the calls."""
