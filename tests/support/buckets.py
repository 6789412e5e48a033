"""A real S3 server on loopback, a way to it that can go wrong, and a client other than ours."""

import contextlib
import http.client
import json
import secrets
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import botocore.session
from botocore.config import Config
from obstore.store import S3Store

from . import eventually, parts

KEY, SECRET = "AKIAOWNER", "the-secret-of-the-buckets-owner"
READER, READERS_SECRET = "AKIAREADER", "the-secret-of-a-reader"
PUBLIC = "public"
_IDENTITIES = [
    ("owner", KEY, SECRET, ["Admin", "Read", "Write", "List"]),
    ("reader", READER, READERS_SECRET, ["Read", "List"]),
    ("anonymous", None, None, [f"Read:{PUBLIC}", f"List:{PUBLIC}"]),
]
_SERVICES = ("master", "volume", "filer", "s3")


@contextlib.contextmanager
def s3_server():
    """Start SeaweedFS, and yield its port once it takes writes."""
    program = parts.part("s3/bin/weed")
    identities = [
        {"name": name, "actions": actions}
        | ({"credentials": [{"accessKey": key, "secretKey": secret}]} if key else {})
        for name, key, secret, actions in _IDENTITIES
    ]
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        names = [f"-{each}.port{kind}" for each in _SERVICES for kind in ("", ".grpc")]
        ports = dict(zip(names, _unused_ports(len(names)), strict=True))
        command = [program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=50", "-master.telemetry=false"]
        command += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
        command += [f"-{each}.localSocket={folder}/{each}.sock" for each in ("filer", "s3")]
        command += [f"{name}={port}" for name, port in ports.items()]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            eventually(lambda: _is_ready(ports["-s3.port"]), timeout=180)
            _keep_empty_folders(ports["-filer.port"])
            yield ports["-s3.port"]
        finally:
            process.kill()
            process.wait()


def _keep_empty_folders(port):
    """SeaweedFS clears them up later, and then deletes an object that has taken one's place."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as filer:
        headers = {"Seaweed-X-Amz-Allow-Empty-Folders": "true"}
        filer.request("PUT", "/buckets/work?tagging", headers=headers)
        assert filer.getresponse().status == 202


def _unused_ports(count):
    """Return ports below those that the kernel hands out, which any connection might take."""
    ports = set()
    while len(ports) < count:
        port = 10_000 + secrets.randbelow(20_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return ports


def owners_client(port):
    return botocore.session.Session().create_client(
        *("s3", "us-east-1"),
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=Config(retries={"total_max_attempts": 1}, read_timeout=20),
    )


def _is_ready(port):
    with contextlib.suppress(Exception):
        socket.create_connection(("127.0.0.1", port)).close()
        client = owners_client(port)
        for name in ("work", PUBLIC):
            with contextlib.suppress(client.exceptions.ClientError):
                client.create_bucket(Bucket=name)
            client.put_object(Bucket=name, Key="ready", Body=bytes(100_000))
        return True
    time.sleep(0.3)
    return False


class Folder:
    """A prefix of its own in a bucket, as obstore sees it."""

    def __init__(self, port, bucket="work"):
        self.port, self.bucket, self.prefix = port, bucket, secrets.token_hex(6)
        self.url = f"s3://{bucket}/{self.prefix}"
        self._store = S3Store(
            bucket,
            prefix=self.prefix,
            endpoint=f"http://127.0.0.1:{port}",
            access_key_id=KEY,
            secret_access_key=SECRET,
            region="us-east-1",
            client_options={"allow_http": True, "timeout": "5m"},
        )

    def write(self, files):
        for name, content in files.items():
            self._store.put(name, content.encode() if isinstance(content, str) else content)

    def names(self, folder=None):
        rows = self._store.list(folder).collect()
        return sorted(row["path"].removeprefix(f"{folder}/") for row in rows)

    def stream(self, name):
        return self._store.get(name).stream()

    def read(self, name):
        return bytes(self._store.get(name).bytes())

    def delete(self, name):
        self._store.delete(name)

    def objects(self, folder):
        """Return the results under their keys as the store spells them, which obstore escapes."""
        client, prefix = owners_client(self.port), f"{self.prefix}/{folder}/"
        rows = client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", ())
        keys = [row["Key"] for row in rows if not row["Key"].startswith(f"{prefix}.podguard/")]
        return {
            key.removeprefix(prefix): client.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            for key in keys
        }

    def results(self, folder):
        names = (name for name in self.names(folder) if not name.startswith(".podguard/"))
        return {name: self.read(f"{folder}/{name}") for name in names}


def settings_for(url, key=KEY, secret=SECRET):
    return {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}


class Gateway(ThreadingHTTPServer):
    """Passes requests on to the server, unless `fault(method, path)` names what befalls one.

    That is `refused`, `error`, `stall`, `cut`, `unanswered`, `garbled` or `late` (a proxy gives
    up, and the store does the work once `may_go_on` is set). Like RunPod's store, it cannot delete
    several objects at once. Like many it takes none of the newer checksums, and like some it gives
    a range a checksum that is not the range's.
    """

    request_queue_size = 64

    def __init__(self, port, pem=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = port, f"http{'s' * bool(pem)}://127.0.0.1:{self.server_port}"
        self.fault, self.calls, self.closed = lambda *_: None, [], threading.Event()
        self.may_go_on = threading.Event()
        if pem:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Say nothing of a client that hangs up."""

    def paths(self, method, ending=""):
        paths = (path.partition("?")[0] for each, path in self.calls if each == method)
        return [path for path in paths if path.endswith(ending)]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, length = self.server, int(self.headers.get("Content-Length", 0))
        server.calls.append((self.command, unquote(self.path)))
        fault = server.fault(self.command, unquote(self.path))
        self.close_connection = bool(fault)
        if fault == "cut" and length:
            return self.rfile.read(length // 2)
        body = self.rfile.read(length)
        is_modern = any("checksum-crc" in f"{k} {v}".lower() for k, v in self.headers.items())
        if len(body) < length or fault == "stall":
            return server.closed.wait(60)
        if is_modern or urlsplit(self.path).query == "delete":
            return self._refuse(501, "NotImplemented")
        if fault in ("refused", "error"):
            return self._refuse(
                *{"refused": (403, "AccessDenied"), "error": (503, "SlowDown")}[fault]
            )
        if fault == "late":
            self._send(524, {"Content-Length": 0, "Connection": "close"}, b"")
            return server.may_go_on.wait(60) and self._pass_on(body, "unanswered")
        if fault == "garbled" and body:
            body = bytes([body[0] ^ 1]) + body[1:]
        return self._pass_on(body, fault)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _pass_on(self, body, fault):
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        link = http.client.HTTPConnection("127.0.0.1", self.server.target, timeout=100)
        with contextlib.closing(link):
            link.request(self.command, self.path, body or None, headers)
            response = link.getresponse()
            answer = response.read()
        if fault != "unanswered":
            passed = {k: v for k, v in response.getheaders() if k != "Transfer-Encoding"}
            if response.status == 206 and "x-amz-checksum-mode" in self.headers:
                passed["x-amz-checksum-crc32"] = "AAAAAA=="
            passed.setdefault("Content-Length", len(answer))
            self._send(
                response.status, passed, answer[: len(answer) // 2 if fault == "cut" else None]
            )

    def _refuse(self, status, code):
        body = f"<Error><Code>{code}</Code><Message>Not now.</Message></Error>".encode()
        self._send(status, {"Content-Length": len(body)}, body)

    def _send(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
