"""A whole provider from outside the package. Its pods are processes of this machine."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from podguard.model.offer import Endpoint, Offer
from podguard.providers.provider import Capabilities, Pod, PodState, Provider
from podguard.providers.registration import KeySource, Registration
from podguard.system.transport import free_port
from podguard_entrypoint.own_pod import ApiCall, SelfTermination


class Toy(Provider):
    title = "Toy"

    def __init__(self, endpoint, *_):
        self._url = endpoint.url
        self._requests, self._ports, self._processes = {}, {}, {}

    def accept(self, terms):
        return terms

    def offers(self, terms, hints):
        return [Offer("only", "NVIDIA A40", "sm_86", 48, 0.1)]

    def create(self, request):
        self._requests[request.name], self._ports[request.name] = request, free_port()
        self.start(request.name)
        return self.get(request.name)

    def get(self, pod, *, urgent=False):
        if pod not in self._requests:
            return None
        state = PodState.RUNNING if pod in self._processes else PodState.STOPPED
        return Pod(pod, pod, state, address=f"http://127.0.0.1:{self._ports[pod]}")

    def pods(self, *, as_a_poll=False):
        return list(map(self.get, self._requests))

    def logs(self, pod):
        return Path(f"../{pod}.log").read_text()

    def start(self, pod):
        request = self._requests[pod]
        os.makedirs(disk := os.path.abspath(f"../{pod}.disk"), exist_ok=True)
        own = {"PATH": os.environ["PATH"], "HOME": disk, "TMPDIR": disk, "TOY_POD": pod}
        own |= {
            "TOY_POD_KEY": "the pod's",
            "PODGUARD_POD_DIR": os.path.abspath(f"../{pod}.volume/.podguard/run/attempt-1"),
        }
        own |= {"PODGUARD_POD_HOST": "127.0.0.1", "PODGUARD_POD_PORT": str(self._ports[pod])}
        with open(f"../{pod}.log", "ab") as log:
            self._processes[pod] = subprocess.Popen(
                request.command, env=request.env | own, stdout=log, start_new_session=True
            )

    def stop(self, pod):
        if process := self._processes.pop(pod, None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def delete(self, pod):
        self.stop(pod)
        return bool(self._requests.pop(pod, None))

    def self_termination(self):
        url = self._url + "/pods/${TOY_POD}"
        return SelfTermination(
            "TOY_POD_KEY", (ApiCall("DELETE", url),), (ApiCall("POST", f"{url}/stop"),)
        )


REGISTRATION = Registration(
    "toy",
    lambda variables: Endpoint("toy", variables.get("TOY_URL", "")),
    Toy,
    KeySource("TOY_KEY", "set TOY_KEY"),
    Capabilities(answers_at_once=True),
    variables=("TOY_URL",),
)
