"""The pod's start command: waits for one particular agent, and ends the pod if none takes over.

The launcher sends this file's text compressed, and the whole command has to stay under 4,000
characters. So it imports nothing of ours until the agent has come.
"""

import base64
import contextlib
import hashlib
import hmac
import json
import os
import ssl
import sys
import threading
import time
import urllib.request
import zipfile
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

arrived = threading.Event()


def setting(name: str) -> str:
    """Return a setting, which may be spread over several numbered variables."""
    return "".join(os.environ.get(f"PODGUARD_POD_{name}{n}", "") for n in ("", *range(20)))


def matches(data: bytes, name: str) -> bool:
    return hmac.compare_digest(hashlib.sha256(data).hexdigest(), setting(name))


def read_body(request: BaseHTTPRequestHandler) -> bytes:
    """Return a request's body, also if a proxy has cut it into chunks."""
    file, body = request.rfile, b""
    if "chunked" not in request.headers.get("Transfer-Encoding", "").lower():
        return file.read(min(abs(int(request.headers.get("Content-Length", 0))), 1 << 23))
    while 0 < (size := int(file.readline().split(b";")[0], 16)) <= (1 << 23) - len(body):
        body += file.read(size + 2)[:size]
    while file.readline().strip():
        pass
    return body


class Handler(BaseHTTPRequestHandler):
    timeout = 30
    agent = b""

    def do_POST(self) -> None:
        status = 401
        if matches(self.headers.get("Authorization", "").encode(), "SECRET"):
            body = read_body(self)
            with contextlib.suppress(zlib.error):  # any other call is not compressed
                body = zlib.decompress(body)
            status = 202 if matches(body, "AGENT") else 428  # the agent has yet to come
        self.send_response_only(status)
        self.send_header("Content-Length", "0")
        self.end_headers()
        if status == 202:
            Handler.agent = body
            arrived.set()


def receive(deadline: float) -> bool:
    """Return whether the agent is on the disk, having waited for it if it was not."""
    with contextlib.suppress(FileNotFoundError), open("agent.pyz", "rb") as stored:
        if matches(stored.read(), "AGENT"):
            return True
    with ThreadingHTTPServer((setting("HOST"), int(setting("PORT"))), Handler) as server:
        if setting("TLS"):
            with open("tls.pem", "wb") as file:
                file.write(base64.b64decode(setting("TLS")))
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain("tls.pem")
            server.socket = tls.wrap_socket(server.socket, True, False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        arrived.wait(deadline - time.monotonic())
        server.shutdown()
    with open("agent.pyz", "wb") as file:
        return bool(file.write(Handler.agent))


def hand_over() -> None:
    """Become the agent. Unpacked, each module is compiled once and not by every child."""
    sys.path[0] = setting("CODE") or os.path.expanduser("~/.podguard-agent")  # /tmp may be emptied
    if not setting("CODE"):  # a user's own machine has it already
        zipfile.ZipFile("agent.pyz").extractall(sys.path[0])

    from podguard_entrypoint.agent.main import main

    main(setting, read_body)


def tls_contexts() -> "list[ssl.SSLContext]":
    """Verify with the agent's roots. If no agent has come, nothing has run, and any server will do.

    The image may have no roots, and the pod's key can then do no more than end an empty pod.
    """
    verified = ssl.create_default_context()
    try:
        agent = zipfile.ZipFile(setting("DIR") + "/agent.pyz")
    except (OSError, zipfile.BadZipFile):
        return [verified, ssl._create_unverified_context()]
    with agent, contextlib.suppress(Exception):
        verified.load_verify_locations(cadata=agent.read("podguard_entrypoint/roots.pem").decode())
    return [verified]


def end_pod() -> None:
    """Delete the pod by any call that works. Stop it if none does, or if it may hold results."""
    key, deletes, stops = json.loads(os.path.expandvars(base64.b64decode(setting("ENDING"))))
    headers = {"Content-Type": "application/json", "User-Agent": "podguard"}
    headers["Authorization"] = "Bearer " + os.environ.get(key, "")
    keep = os.path.exists(setting("DIR") + "/../baseline.json") and not setting("LASTING")
    calls = stops if keep else deletes * 3 + stops
    contexts = tls_contexts()
    while True:
        for method, url, body in calls:
            data = body and json.dumps(body).encode()
            request = urllib.request.Request(url, data, headers, method=method)
            for context in contexts:
                with contextlib.suppress(Exception):
                    urllib.request.urlopen(request, timeout=20, context=context)
                    break
            time.sleep(2)


def main() -> None:
    deadline = time.monotonic() + float(setting("WAIT"))
    try:
        os.makedirs(setting("DIR"), 0o700, exist_ok=True)
        os.chdir(setting("DIR"))
        os.close(os.open("born", os.O_CREAT))  # its age is a clock that a restart does not reset
        deadline -= max(0, time.time() - os.path.getmtime("born"))
        if setting("CODE") or receive(deadline):
            hand_over()
    except Exception as error:
        print("podguard: the agent cannot run:", type(error).__name__, error, flush=True)
    finally:
        time.sleep(max(0, deadline - time.monotonic()))
        if setting("ENDING"):
            end_pod()


if __name__ == "__main__":
    main()
