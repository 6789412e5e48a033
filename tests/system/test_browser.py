"""A real TensorBoard and a real WebSocket server in a pod, seen through `port` by Chromium."""

import contextlib
import os

import pytest

from podguard.system.transport import free_port
from tests.support import eventually, parts, run, write
from tests.support.rentals import podguard, start

pytestmark = [pytest.mark.slow, pytest.mark.heavy]

JOB = """\
import os, subprocess, sys, threading, time, urllib.request
from tensorboard.summary import Writer
from websockets.sync.server import serve
board, sockets = sys.argv[1:]
writer = Writer("logs/first-try")
for step in range(20):
    writer.add_scalar("training_loss", 1 / (step + 1), step)
writer.close()
options = ["--logdir=logs", "--host=127.0.0.1", f"--port={board}", "--load_fast=false"]
subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options])
def shout(connection):
    for message in connection:
        print(message), connection.send(message.upper())
while True:
    try:
        if b"first-try" in urllib.request.urlopen(f"http://127.0.0.1:{board}/data/runs").read():
            break
    except OSError:
        time.sleep(0.2)
with serve(shout, "127.0.0.1", int(sockets)) as server:
    print("ready"), server.serve_forever()
"""
# The page stays loading, on a script that is held up, for as long as the test needs it.
PAGE = """<script>
const socket = new WebSocket("{url}");
socket.onopen = () => socket.send("there");
socket.onmessage = (event) => {{ socket.onmessage = null; socket.send(event.data + " and back"); }};
</script><script src="/wait"></script>"""


def seen_in_chromium(url, *options):
    quiet = ("background-networking", "component-update", "sync", "quic", "gpu")
    done = run(
        parts.program("chromium"),
        *("--headless", "--no-first-run", "--user-data-dir=../browser", "--dump-dom"),
        *(f"--disable-{feature}" for feature in quiet),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["--no-sandbox"] * (os.geteuid() == 0),
        *(*options, url),
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def forwarded(port):
    forwarder = start("it", f"0:{port}", command="port")
    yield forwarder.stdout.readline().split()[0]
    forwarder.terminate()
    forwarder.communicate()


def test_tensorboard_opens_and_a_websocket_passes(cloud, serve):
    def answer(request):
        if request.path == "/wait":
            eventually(lambda: "THERE and back" in podguard("logs", "it").stdout)
        return 200, {"Content-Type": "text/html"}, page.encode()

    cloud()
    python, board, sockets = parts.part("tensorboard/bin/python"), free_port(), free_port()
    write({"job.py": JOB})
    job = start("--name", "it", "--", python, "job.py", board, sockets)
    try:
        assert job.stdout.readline() == "ready\n", job.communicate()
        with forwarded(board) as url:
            shown = seen_in_chromium(url, "--virtual-time-budget=20000", "--window-size=1400,900")
        assert ("training_loss" in shown, "first-try" in shown) == (True, True)
        with forwarded(sockets) as url:
            page = PAGE.format(url=url.replace("http", "ws"))
            seen_in_chromium(serve(answer))
    finally:
        podguard("cancel", "it")
    assert job.communicate()[0] == "there\nTHERE and back\n"
