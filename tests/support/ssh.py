"""OpenSSH's own clients, set up with the block that `podguard ssh --config` prints."""

import contextlib
import os
import socket
import struct
import subprocess
from pathlib import Path

from podguard.system.transport import free_port

from . import eventually, parts, run
from .rentals import podguard

ECHO = """\
import socket, sys
with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    print("listening", flush=True)
    with server.accept()[0] as connection:
        connection.sendall(connection.recv(100).upper())
"""


def config():
    parts.program("ssh")
    path = Path(os.environ["PODGUARD_HOME"]).with_name("ssh_config")
    path.write_text(podguard("ssh", "--config").stdout)
    return path


def ssh(*arguments, **options):
    return run("ssh", "-F", config(), *arguments, **options)


def scp(*arguments):
    return run("scp", "-F", config(), *arguments)


def rsync(*arguments):
    return run(parts.program("rsync"), "-e", f"ssh -F {config()}", *arguments)


def through_socks(host, text):
    """Have a server on the pod's loopback answer a text, by way of `ssh -D`, as VS Code does."""
    near, far = free_port(), free_port()
    command = ["ssh", "-F", config(), "-T", "-D", str(near), host, f"python - {far}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdin.write(ECHO.encode())
        client.stdin.close()
        assert client.stdout.readline() == b"listening\n"
        with eventually(lambda: _connected(near)) as connection, connection.makefile("rb") as file:
            connection.sendall(b"\5\1\0")
            assert file.read(2) == b"\5\0"
            connection.sendall(b"\5\1\0\1\x7f\0\0\1" + struct.pack("!H", far))
            assert file.read(10)[:2] == b"\5\0"
            connection.sendall(text.encode())
            return file.read().decode()


def check_all_clients(host):
    data = os.urandom(3_000_000)
    Path("../sent").mkdir()
    Path("../sent/data").write_bytes(data)
    done = ssh(host, "cat; echo err >&2; exit 7", input="typed")
    assert (done.returncode, done.stdout) == (7, "typed"), done.stderr
    for copy, options in ((scp, []), (scp, ["-O"]), (rsync, ["-a"])):
        name = f"by-{copy.__name__}{''.join(options)}"
        for ends in (("../sent/data", f"{host}:{name}"), (f"{host}:{name}", f"../{name}")):
            done = copy(*options, *ends)
            assert done.returncode == 0, done.stderr
        assert Path("..", name).read_bytes() == data
    assert through_socks(host, "hello") == "HELLO"


def _connected(port):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port))
