"""Forks podguard's processes from one that has imported them, which saves half of a run's work.

A forked process gets the arguments, variables, folder and streams of its `client.py`, whose signals
it receives and whose exit status it gives. The quick tests start every process afresh.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path

CLIENT = (sys.executable, "-I", "-S", str(Path(__file__).with_name("client.py")))
ADDRESS = "TEST_WARM_SERVER"
_READ_AT_START_UP = ("PYTHON", "LC_", "LANG")
_MODULES = (
    *("cli.run", "cli.runs", "cli.watch", "cli.pod_access", "cli.display.plan", "service.resume"),
    *("service.launch", "supervisor.loop", "providers.runpod.provider", "providers.vast.provider"),
)


@contextlib.contextmanager
def running(address, env):
    command = [sys.executable, "-m", __name__, address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[3], **pipes) as server:
        assert server.stdout.readline() == b"ready\n"
        yield


def _warm_up():
    from podguard.system import documents, processes

    from ..records import attempt_of, run_of

    for name in _MODULES:
        importlib.import_module(f"podguard.{name}")
    sample = replace(run_of(), attempts=[attempt_of()])
    documents.loads(type(sample), documents.dumps(sample))
    processes.PYTHON_MODULE = CLIENT
    sys.path.remove(os.getcwd())
    gc.freeze()


def _start_up_settings(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START_UP)}


def _attend(client):
    """Start what a client asks for, pass its signals on, and tell it the exit status."""
    size, streams, *_ = socket.recv_fds(client, 8, 3)
    order = json.loads(client.recv(int(size), socket.MSG_WAITALL))
    if _start_up_settings(order["env"]) != _start_up_settings(os.environ):
        return client.sendall(b"cold")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        client.close()
        os._exit(_be(order, streams))
    for stream in streams:
        os.close(stream)

    def pass_signals_on():
        with contextlib.suppress(OSError):
            while number := client.recv(1):
                os.kill(pid, number[0])
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    return client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _be(order, streams):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(order["env"])
    os.chdir(order["folder"])
    time.tzset()
    sys.argv = order["arguments"]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush(), sys.stderr.flush()
    return code


def _serve(address):
    _warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address), listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if not os.fork():
                try:
                    listener.close()
                    _attend(client)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
