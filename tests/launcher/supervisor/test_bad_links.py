"""A pod that is well, behind a link that is not. The supervisor runs here, with short waits."""

import os
import signal
import time
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.apis import runpod
from podguard.providers.sim.apis.exchange import Reply
from podguard.providers.sim.scenario import Fault
from podguard.supervisor import ownership
from podguard.supervisor.loop import supervise
from podguard.system.clock import Clock
from tests.support import write
from tests.support.rentals import SLEEPS, TIMEOUTS, only_pod, supervise_here

pytestmark = pytest.mark.slow


@pytest.fixture
def supervised(cloud):
    """Drive a run until it ends or is held, and afterwards give up what it holds."""
    yield supervise_here
    Store().request_cancel("id", signal.SIGTERM, discard=True)
    ownership.reopen(Store(), "id")
    supervise("id", Clock(), TIMEOUTS)


@pytest.fixture
def refuse(monkeypatch):
    """Make the proxy answer 502 to the requests that a condition picks."""
    forward = runpod.forward

    def install(condition):
        def picky(world, request):
            return Reply(502, b"Bad gateway") if condition(request) else forward(world, request)

        monkeypatch.setattr(runpod, "forward", picky)

    return install


def job_was_seen_running(_request=None):
    output = Path(os.environ["PODGUARD_HOME"], "runs/id/output-1")
    return output.exists() and b"ready" in output.read_bytes()


def test_an_upload_gets_through_a_proxy_that_limits_its_size(cloud, supervised, refuse):
    cloud()
    refuse(lambda request: len(request.body) > 1 << 20)
    write({"data": os.urandom(6 << 20)})
    assert supervised("").outcome == "succeeded"


def test_an_upload_that_never_gets_through_has_a_deadline(cloud, supervised, refuse):
    simulator = cloud()
    refuse(lambda request: request.path.endswith("/write"))
    assert supervised("", "--max-attempts", "1", port=5).outcome == "no-pod"
    assert only_pod(simulator).state == "deleted"


def test_a_pod_that_runs_out_of_our_reach_keeps_its_disk(cloud, supervised, refuse):
    simulator = cloud()
    refuse(job_was_seen_running)
    assert supervised(SLEEPS, "--restartable", unreachable=1).outcome == "uncollected"
    assert only_pod(simulator).state == "stopped"


def test_after_a_sleep_nobody_knows_that_the_job_had_not_finished(
    cloud, supervised, refuse, monkeypatch
):
    simulator = cloud(faults=(Fault("start-refused", times=10**6),))
    monkeypatch.setattr(runpod, "logs", lambda *_: Reply(403, {"detail": "missing scope"}))
    refuse(job_was_seen_running)

    class Laptop(Clock):
        slept = 0

        def now(self):
            return time.time() + self.slept

        def sleep(self, seconds):
            if job_was_seen_running() and not self.slept:
                self.slept = 300
                with simulator.world.lock:
                    only_pod(simulator).stop("fault")
            time.sleep(seconds)

    assert supervised(SLEEPS, "--restartable", clock=Laptop()).outcome == "uncollected"
    assert only_pod(simulator).state == "stopped"
