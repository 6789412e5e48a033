"""Fixtures for tests that rent."""

import contextlib
import json
import os
import ssl
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from podguard.pods.start_command import new_certificate

from . import buckets, rentals
from .downloads import Downloads
from .indexes import Index
from .rentals import share_compiled_code
from .warm import server as warm

share_compiled_code()


@pytest.fixture
def cloud(monkeypatch):
    """Start a simulator. After every test, it must hold no pod but other people's."""
    with contextlib.ExitStack() as stack:
        started = []

        def start(**changes):
            started.append(stack.enter_context(rentals.simulator(**changes)))
            for name, value in rentals.settings_for(started[-1]).items():
                monkeypatch.setenv(name, value)
            return started[-1]

        yield start
        left = [pod for each in started for pod in each.world.living if "foreign" not in pod.name]
        assert [pod.name for pod in left] == []


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An empty package index, which pods use in place of PyPI."""
    with Index(tmp_path / "index") as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        yield server


@pytest.fixture
def serve(tmp_path):
    """Serve `answer(request) -> (status, headers, body)` on loopback, and return its URL."""
    with contextlib.ExitStack() as stack:

        def start(answer, tls=False):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                    status, headers, body = answer(self)
                    self.send_response_only(status)
                    for name, value in {**headers, "Content-Length": len(body)}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(body)

                do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            if tls:
                (tmp_path / "tls.pem").write_text(new_certificate()[0])
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(tmp_path / "tls.pem")
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http{'s' * tls}://127.0.0.1:{server.server_port}"

        yield start


@pytest.fixture
def webhook(serve):
    """Return a URL, and the list of what has been posted to it."""
    posts = []
    return serve(
        lambda request: (posts.append(json.loads(request.body)), (200, {}, b"ok"))[1]
    ), posts


@pytest.fixture
def downloads():
    """Start a server of large files."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Downloads(**options))


@pytest.fixture
def two_clouds(cloud, monkeypatch):
    """Start a RunPod and a Vast.ai, each from its own changes, and have runs use both."""

    def start(runpod, vast):
        both = cloud(provider="runpod", **runpod), cloud(provider="vast", **vast)
        for name, value in rentals.settings_for_both(*both).items():
            monkeypatch.setenv(name, value)
        return both

    return start


@pytest.fixture
def bucket(s3, monkeypatch):
    """An empty folder in a real bucket, which podguard reaches through its `gateway`."""
    folder = buckets.Folder(s3)
    with buckets.Gateway(s3) as folder.gateway:
        for name, value in buckets.settings_for(folder.gateway.url).items():
            monkeypatch.setenv(name, value)
        yield folder


@pytest.fixture(scope="session")
def warm_server():
    """Return a function that gives the server's address."""
    with ExitStack() as stack:
        address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")

        def start():
            if not os.path.exists(address):
                stack.enter_context(warm.running(address, os.environ))
            return address

        yield start


@pytest.fixture(autouse=True)
def warm_if_slow(request, isolated, monkeypatch, warm_server):
    if request.node.get_closest_marker("slow"):
        monkeypatch.setenv(warm.ADDRESS, warm_server())
