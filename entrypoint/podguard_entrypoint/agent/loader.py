"""The pod's start command: waits for one particular agent, and ends the pod if none comes.

The launcher sends this file's text without annotations and docstrings, and the whole command has
to stay under 4,000 characters. So it imports nothing of ours.
"""

import hashlib
import hmac
import os
import ssl
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Unpacked, each module is compiled once and not by every child. Setup may well empty /tmp.
START = (
    "import os,sys,zipfile;sys.path[0]=d=os.path.expanduser('~/.podguard-agent');"
    "zipfile.ZipFile(sys.argv[1]).extractall(d);"
    "from podguard_entrypoint.agent.main import main;main()"
)


def setting(name: str) -> str:
    return os.environ.get("PODGUARD_POD_" + name, "")


def matches(data: bytes, name: str) -> bool:
    return hmac.compare_digest(hashlib.sha256(data).hexdigest(), setting(name))


def start_agent() -> None:
    if os.path.exists("agent.pyz"):
        with open("agent.pyz", "rb") as file:
            if matches(file.read(), "AGENT"):
                path = os.path.abspath("agent.pyz")
                os.execv(sys.executable, [sys.executable, "-c", START, path])


class Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self) -> None:
        status = 401
        if matches(self.headers.get("Authorization", "").encode(), "SECRET"):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status = 428  # the agent has yet to come
            if matches(body, "AGENT"):
                with open("agent.pyz", "wb") as file:
                    file.write(body)
                status = 202
        self.send_response_only(status)
        self.send_header("Content-Length", "0")
        self.end_headers()
        if status == 202:
            start_agent()


def main() -> None:
    os.makedirs(setting("DIR"), 0o700, exist_ok=True)
    os.chdir(setting("DIR"))
    os.close(os.open("born", os.O_CREAT))  # its age is the clock, which a restart does not reset
    pem = "".join(setting(f"TLS{n}") for n in range(20)).replace("|", "\n")
    if pem:
        with open("tls.pem", "w") as file:
            file.write(pem)
    start_agent()
    server = ThreadingHTTPServer((setting("HOST"), int(setting("PORT"))), Handler)
    if pem:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain("tls.pem")
        server.socket = tls.wrap_socket(server.socket, True, False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    time.sleep(max(0, os.path.getmtime("born") + float(setting("WAIT")) - time.time()))
    while setting("URL"):
        key = os.environ.get(setting("KEY"), "")
        headers = {"Authorization": "Bearer " + key, "User-Agent": "podguard"}
        request = urllib.request.Request(
            setting("URL") % os.environ, None, headers, method="DELETE"
        )
        # The image may have no CA certificates, and this key can do nothing but end this pod.
        for context in (None, ssl._create_unverified_context()):
            try:
                urllib.request.urlopen(request, timeout=20, context=context)
                break
            except Exception as error:
                print("podguard: cannot delete this pod:", error, flush=True)
        time.sleep(10)


if __name__ == "__main__":
    main()
