"""`sweep --account` and `cancel --discard POD`, once the launcher and its store are gone."""

import math
import os
import shutil
import time

import pytest

from podguard.model.store import Store
from podguard.pods import names
from podguard.providers.sim.apis.exchange import Reply
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec
from tests.support import eventually, write
from tests.support.records import run_of
from tests.support.rentals import (
    A40,
    SLEEPS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    start,
    start_job,
    strike,
)

pytestmark = pytest.mark.slow

STUCK = (GpuSpec(A40, 0.4, hosts=(HostSpec(fault="never-starts"),)),)


@pytest.fixture(params=["runpod", "vast"])
def account(request, cloud, monkeypatch):
    """Start a simulator, for which alone there is a key. What is left there is the test's own."""

    def started(**changes):
        simulators.append(cloud(provider=request.param, **changes))
        monkeypatch.delenv("VAST_API_KEY" if request.param == "runpod" else "RUNPOD_API_KEY")
        return simulators[-1]

    simulators = []
    yield started
    for each in simulators:
        with each.world.lock:
            each.world.close()


def lose_the_launcher(process, run_id):
    kill_the_launcher(process, run_id)
    shutil.rmtree(os.environ["PODGUARD_HOME"])


def lose_it_while_booting(simulator, limit="4s"):
    write({"job.py": ""})
    process = start("job.py", "--boot-timeout", limit)
    eventually(lambda: simulator.world.pods)
    lose_the_launcher(process, Store().all()[0].id)
    return only_pod(simulator)


def after_the_deadline(pod, *options):
    eventually(lambda: time.time() > names.read(pod.name).up_by)
    return podguard_json("sweep", "--account", *options)["actions"]


def test_a_pod_that_never_came_up_is_stopped_and_can_be_discarded(account):
    pod = lose_it_while_booting(account(gpus=STUCK))
    (listed,) = after_the_deadline(pod, "--dry-run")
    assert (listed["action"], listed["pod"], pod.state) == ("stopped", pod.id, "starting")
    assert 4 <= listed["age_seconds"] <= time.time() - pod.created + 2
    assert listed["cost_usd"] == pytest.approx(listed["age_seconds"] * pod.price / 3600, abs=2e-4)

    assert podguard("sweep").stdout == "Nothing to sweep.\n"
    assert f"podguard cancel --discard {pod.id}" in podguard("sweep", "--account").stdout
    assert pod.state == "stopped"
    assert (podguard("cancel", pod.id).returncode, pod.state) == (2, "stopped")
    assert (podguard("cancel", "--discard", pod.id).returncode, pod.state) == (0, "deleted")


def test_a_pod_that_still_has_time_is_spared(account):
    pod = lose_it_while_booting(account(gpus=STUCK), "10m")
    assert "left to come up" in podguard("sweep", "--account").stdout
    assert pod.state == "starting"


def test_a_pod_without_python_which_cannot_end_itself_is_stopped(account):
    pod = lose_it_while_booting(account(images=(ImageSpec(python=False),), boot_seconds=2))
    assert ([each["action"] for each in after_the_deadline(pod)], pod.state) == (
        ["stopped"],
        "stopped",
    )


@pytest.mark.parametrize("state", ["running", "starting"])
def test_a_working_job_and_a_restarting_pod_with_results_are_spared(account, state):
    simulator = account()
    lose_the_launcher(*start_job(SLEEPS, "--boot-timeout", "8s"))
    pod = only_pod(simulator)
    if state == "starting":
        with simulator.world.lock:
            strike(simulator, "restart")
            pod.start_at = math.inf
    assert ([each["action"] for each in after_the_deadline(pod)], pod.state) == (["spared"], state)
    assert list(pod.workspace.glob(".podguard/run/job/partial"))


def test_a_run_whose_supervisor_outlives_the_store_is_not_handed_to_a_second():
    supervisors = Store()
    supervisors.save(run := run_of())
    shutil.rmtree(os.environ["PODGUARD_HOME"])
    Store()
    supervisors.save(run)
    assert Store().all() == []


def test_a_pod_whose_log_cannot_be_read_is_spared(account, monkeypatch):
    simulator = account(gpus=STUCK)
    pod, answer = lose_it_while_booting(simulator), simulator.answer

    def without_logs(request, url):
        return Reply(403, {}) if "logs" in request.path else answer(request, url)

    simulator.answer = without_logs
    (listed,) = after_the_deadline(pod)
    assert (listed["action"], pod.state) == ("unchecked", "starting")


def test_a_strangers_pod_with_a_similar_name_is_neither_listed_nor_touched(account):
    pod = lose_it_while_booting(account(gpus=STUCK), "10m")
    ours = pod.name
    long_ago = ours.rpartition("-by-")[0] + "-by-20260101T000000Z"
    for pod.name in (long_ago, f"{ours}-copy", f"my-{ours}", "podguard-1a2b3c4d-1-5e3fd9c0"):
        assert podguard("sweep", "--account").stdout == "Nothing to sweep.\n"
        assert (podguard("cancel", "--discard", pod.id).returncode, pod.state) == (2, "starting")


def test_a_stop_that_is_refused_is_exit_88(account):
    pod = lose_it_while_booting(account(gpus=STUCK, faults=(Fault("stop-refused", times=999),)))
    eventually(lambda: time.time() > names.read(pod.name).up_by)
    assert podguard("sweep", "--account").returncode == 88


def test_a_pod_of_this_store_is_listed_once_and_cancelled_as_its_run(account):
    simulator = account()
    process, run_id = start_job(SLEEPS)
    (listed,) = podguard_json("sweep", "--account")["actions"]
    assert (listed["run"], listed["message"]) == (run_id, "its run is live")
    assert podguard_json("cancel", "--discard", only_pod(simulator).id)["id"] == run_id
    process.communicate()


def test_the_id_of_a_pod_that_a_run_has_left_does_not_end_the_run(account):
    hosts = (HostSpec(fault="ecc"), HostSpec())
    simulator = account(gpus=(GpuSpec(A40, 0.4, hosts=hosts),))
    process, run_id = start_job(SLEEPS)
    left, working = simulator.world.pods.values()
    assert (podguard("cancel", "--discard", left.id).returncode, working.state) == (2, "running")
    podguard("cancel", run_id), process.communicate()


def test_without_a_key_the_variables_are_named():
    done = podguard("sweep", "--account")
    assert (done.returncode, "RUNPOD_API_KEY or VAST_API_KEY" in done.stderr) == (2, True)


def test_a_name_fits_runpods_limit_and_gives_its_deadline_back():
    name = names.new("1a2b3c4d-1000", 100, 1_800_000_000.5)
    assert (len(name) <= 60, names.read(name)) == (True, ("1a2b3c4d-1000", 1_800_000_001))
