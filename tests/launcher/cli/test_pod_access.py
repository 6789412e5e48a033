"""`cp`, `port` and `exec` in a pod that runs or is kept, and the order of a job's output."""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from podguard.providers.sim.scenario import Fault
from podguard.providers.sim.world import ACCOUNT_KEY
from podguard.system.transport import free_port
from tests.support import eventually, write
from tests.support.rentals import PODGUARD, only_pod, podguard, results, run_job, start, start_job

pytestmark = pytest.mark.slow

MAKES = """\
import os
os.makedirs("out/deep"), open("out/deep/a", "w").write("a"), open("b.txt", "w").write("b")
os.symlink("deep/a", "out/link")
"""
ECHOES = """\
import socket, socketserver, sys
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b"bye")
server = socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Echo)
print("ready"), server.serve_forever()
"""


@pytest.fixture
def pod(cloud):
    """The name of a run whose pod is kept."""
    simulator = cloud()
    assert run_job(MAKES, "--keep", "10m", "--name", "it").returncode == 0
    yield simulator
    podguard("cancel", "it")


def files_in(folder):
    return {
        str(p.relative_to(folder)): p.read_text() for p in Path(folder).rglob("*") if p.is_file()
    }


def in_the_pod(command):
    return podguard("exec", "it", "--", "sh", "-c", command).stdout


def test_cp_out_of_a_pod_follows_the_rules_of_docker_cp(pod):
    write({"../to/mine": "stays", "../to/b.txt": "old"})
    for source, target in [
        ("b.txt", ""),
        ("b.txt", "c"),
        ("out", ""),
        ("out", "new"),
        ("out/.", ""),
    ]:
        done = podguard("cp", f"it:{source}", f"../to/{target}")
        assert done.returncode == 0, done.stderr
    tree = {f"{top}{name}": "a" for top in ("", "out/", "new/") for name in ("deep/a", "link")}
    assert files_in("../to") == {"mine": "stays", "b.txt": "b", "c": "b", **tree}
    assert "Copied 2 files" in done.stderr


def test_cp_into_a_pod_and_back_through_a_bad_proxy(pod):
    content, odd = os.urandom(9_000_000), "a b;$é"
    write({"../from/big": content, f"../from/sub/{odd}": "x", "../tool": "#!/bin/sh\necho hi"})
    os.chmod("../tool", 0o755)
    pod.world.faults = [Fault("proxy-cut", times=2, skip=3), Fault("proxy-502", times=2, skip=9)]
    for source, target in [("../from", "it:out"), ("../tool", "it:"), ("it:out/from", "../back")]:
        assert podguard("cp", source, target).returncode == 0
    assert in_the_pod("./tool; cat out/deep/a") == "hi\na"
    assert (Path("../back/big").read_bytes(), os.listdir("../back/sub")) == (content, [odd])


def test_a_bad_cp_or_port_gets_one_line_and_changes_nothing(pod):
    write({"../to/out": "a file", "../to/deep/a/mine": "1", "../key": ACCOUNT_KEY})
    before = files_in("../to")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "cp it:nope .": "nope is not there in the pod",
            "cp nope it:": "nope is not there",
            "cp other:a .": "there is no run 'other'",
            "cp a b": "must be RUN:PATH",
            "cp it:a it:b": "must be RUN:PATH",
            "cp it:b.txt ../no/such": "there is no folder",
            "cp job.py it:no/": "there is no folder",
            "cp it:out ../to": "is in the way",
            "cp it:out/. ../to": "is in the way",
            "cp ../to it:b.txt": "is in the way",
            "cp ../key it:": "holds your account key",
            "port it http": "is no port",
            "port it 70000": "is no port",
            f"port it {taken.getsockname()[1]}:80": "is in use",
        }
        for line, words in cases.items():
            done = podguard(*line.split())
            assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
            assert words in done.stderr
    assert files_in("../to") == before
    podguard("cancel", "it")
    assert "has no running pod" in podguard("cp", "it:b.txt", ".").stderr


def test_cp_takes_a_growing_log_and_does_not_disturb_the_results(cloud):
    cloud()
    source = """if 1:
        import os, time
        log = open("progress", "wb", 0)
        log.write(bytes(3_000_000)), print("ready")
        while not os.path.exists("stop"): log.write(b"x"), time.sleep(0.001)"""
    process, run_id = start_job(source)
    assert podguard("cp", f"{run_id}:progress", "..").returncode == 0
    write({"../stop": ""})
    podguard("cp", "../stop", f"{run_id}:")
    process.communicate()
    assert results()["progress"].startswith(Path("../progress").read_bytes())
    assert (process.returncode, os.path.getsize("../progress") >= 3_000_000) == (0, True)


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_port_carries_many_connections_whole_and_ends_with_the_pod(cloud, provider):
    def echo(data):
        with (
            socket.create_connection(("127.0.0.1", local), 60) as link,
            ThreadPoolExecutor() as pool,
        ):
            pool.submit(lambda: (link.sendall(data), link.shutdown(socket.SHUT_WR)))
            return link.makefile("rb").read()

    simulator, remote = cloud(provider=provider), free_port()
    job, run_id = start_job(ECHOES, "--", remote)
    ports_before = dict(only_pod(simulator).port_map)
    forwarder = start(run_id, f"0:{remote}", command="port")
    host, local = forwarder.stdout.readline().split()[0].split(":")[1:]
    simulator.world.faults = [Fault("proxy-cut", times=3, skip=20), Fault("proxy-524", skip=40)]
    messages = [os.urandom(size) for size in (0, 1, 70_000, 3_000_000) * 2]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(echo, messages)) == [data + b"bye" for data in messages]
    assert (host, only_pod(simulator).port_map) == ("//127.0.0.1", ports_before)
    podguard("cancel", run_id), job.communicate()
    assert (forwarder.communicate()[1].count("\n"), forwarder.returncode) == (1, 85)


def test_port_says_when_nothing_listens_and_goes_on(pod):
    local = free_port()
    forwarder = start("it", f"{local}:{free_port()}", command="port")
    forwarder.stdout.readline()
    with socket.create_connection(("127.0.0.1", local)) as link:
        assert link.recv(1) == b""
    assert "nothing in the pod answers on port" in forwarder.stderr.readline()
    forwarder.send_signal(signal.SIGINT)
    assert ("Traceback" in forwarder.communicate()[1], forwarder.returncode) == (False, 130)


def test_exec_follows_the_size_of_the_window(pod):
    def resize(lines, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    ours, theirs = os.openpty()
    resize(24, 80)
    script = "stty size; until stty size | grep '50 132'; do sleep 0.1; done"
    command = [*PODGUARD, "exec", "-it", "it", "--", "sh", "-c", script]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs) as process,
        open(ours, "rb", 0) as screen,
    ):
        assert screen.readline().strip() == b"24 80"
        resize(50, 132)
        eventually(lambda: process.send_signal(signal.SIGWINCH) or process.poll() == 0)
        assert screen.readline().strip() == b"50 132"
    os.close(theirs)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such pipes")
def test_the_two_streams_arrive_in_the_order_written_and_stay_apart(cloud):
    cloud()
    source = """if 1:
        import os, time
        for n in range(5000): os.write(1, b"flood\\n")
        time.sleep(3)
        for n in range(3000): os.write(1 + (n % 3 > 0), b"%d\\n" % n)
        os.system("echo reopened > /dev/stderr")"""
    write({"job.py": source})
    merged = subprocess.run(
        [*PODGUARD, "run", "job.py", "--name", "it"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    printed = merged.stdout.partition("The job starts.\n")[2].partition("podguard:")[0].split()
    assert printed == ["flood"] * 5000 + [*map(str, range(3000)), "reopened"]
    assert podguard("logs", "it").stdout.split()[5000:] == [*map(str, range(0, 3000, 3))]


def test_a_job_that_makes_its_output_non_blocking_loses_none_of_it(cloud):
    cloud()
    source = (
        "import os, time; os.set_blocking(1, False); time.sleep(2)\nfor n in range(5000): print(n)"
    )
    assert run_job(source).stdout.split() == [*map(str, range(5000))]
