"""A provider like a cluster: its requests queue, its pods cannot stop, and none has a public port.

A pod is a process on a simulated card. Requests reach its agent through the pipes of another
process, as they would through `ssh -W`.
"""

import http.client
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from podguard.model.offer import Endpoint
from podguard.providers.connection import AgentReply
from podguard.providers.provider import Capabilities, Pod, PodState
from podguard.providers.registration import Registration
from podguard.system.transport import NoAnswerError, free_port

from . import machines
from .toy_provider import Toy

HOLD = Path("../hold-the-queue")
"""While this file exists, no request leaves the queue."""
_RELAY = """
import os, socket, sys, threading
port = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
def inwards():
    while data := os.read(0, 1 << 16):
        port.sendall(data)
threading.Thread(target=inwards, daemon=True).start()
while data := port.recv(1 << 16):
    sys.stdout.buffer.write(data), sys.stdout.flush()
os._exit(0)
"""


class Tunnel:
    def __init__(self, _endpoint, address, _fingerprint):
        self._port = address.removeprefix("node:")

    def post(self, path, headers, body, timeout):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-I", "-S", "-c", _RELAY, self._port]
            relay = subprocess.Popen(
                command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL
            )
        connection = http.client.HTTPConnection("node")
        connection.sock = ours
        ours.settimeout(timeout)
        try:
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            return AgentReply(response.status, response.headers, response.read())
        except (OSError, http.client.HTTPException) as error:
            raise NoAnswerError(repr(error)) from None
        finally:
            connection.close(), relay.kill(), relay.wait()


class Cluster(Toy):
    title = "The cluster"

    def __init__(self, endpoint, *_):
        super().__init__(endpoint)
        self._looks = {}

    def offers(self, terms, hints):
        return [replace(offer, price=0) for offer in super().offers(terms, hints)]

    def create(self, request):
        request = replace(request, env=request.env | machines.card())
        self._requests[request.name], self._ports[request.name] = request, free_port()
        self._looks[request.name] = 0
        return Pod(request.name, request.name, PodState.QUEUED)

    def get(self, pod, *, urgent=False):
        if pod not in self._requests:
            return None
        self._looks[pod] += 1
        if pod not in self._processes:
            if self._looks[pod] < 3 or HOLD.exists():
                return Pod(pod, pod, PodState.QUEUED, message="Resources")
            super().start(pod)
        return Pod(pod, pod, PodState.RUNNING, address=f"node:{self._ports[pod]}")

    def start(self, pod):
        raise AssertionError("a pod of the cluster cannot be started")

    def stop(self, pod):
        raise AssertionError("a pod of the cluster cannot be stopped")

    def delete(self, pod):
        super().stop(pod)
        return bool(self._requests.pop(pod, None))


def registration():
    """Return one whose pods outlast a connection to it."""
    cluster = Cluster(Endpoint("cluster"))
    capabilities = Capabilities(
        can_stop=False, ends_itself=False, queues=True, is_free=True, answers_at_once=True
    )
    return Registration(
        "cluster", lambda _: Endpoint("cluster"), lambda *_: cluster, None, capabilities, Tunnel
    )
