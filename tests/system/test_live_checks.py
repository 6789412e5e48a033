"""`make test-live`, against the simulator."""

import sys

import pytest

from podguard.providers.sim.scenario import Fault, GpuSpec
from tests.live.assumptions import ALL, ONLY_ON_VAST
from tests.support import ROOT, run
from tests.support.rentals import A40

pytestmark = pytest.mark.slow


def live():
    return run(sys.executable, "-m", "tests.live", cwd=ROOT)


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_every_assumption_holds_of_the_simulator(cloud, provider):
    cloud(provider=provider, gpus=(GpuSpec(A40, 0.44, traffic_price=0),))
    done = live()
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("holds: ") == len(ALL) - len(ONLY_ON_VAST) * (provider != "vast")
    assert "has charged $" in done.stdout


def test_a_charge_that_differs_from_our_estimate_is_reported(cloud):
    cloud(provider="vast")  # whose simulator, unlike our estimate, bills no traffic for the image
    done = run(sys.executable, "-c", IMPATIENT.replace("soon.", "soon_after_its_end."), cwd=ROOT)
    assert (done.returncode, done.stdout.count("FAILS")) == (1, 1)
    assert "FAILS: the charge is close to our estimate" in done.stdout


def test_a_broken_assumption_is_reported_and_the_pod_deleted_all_the_same(cloud):
    cloud(faults=(Fault("stop-refused", times=99),))
    done = run(sys.executable, "-c", IMPATIENT, cwd=ROOT)
    assert done.returncode == 1
    assert "FAILS" in done.stdout
    assert "No pod is left" in done.stdout


IMPATIENT = """\
from tests.live import __main__ as live
live.LivePod.soon.__defaults__ = (0.1,)
raise SystemExit(live.main())
"""
