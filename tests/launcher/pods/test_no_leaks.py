"""No pod bills unattended: deadlines outside and inside it, and deletes that are confirmed."""

import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import Fault
from podguard.system.clock import Clock
from tests.support import eventually, write
from tests.support.rentals import (
    PODGUARD,
    SLEEPS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    said,
    start_job,
    supervise_here,
    supervisor_of,
    wait_for,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("option", "value"), [("--timeout", "1s"), ("--budget", "0.001")])
def test_limits_fire_after_the_command_was_killed(cloud, option, value):
    simulator = cloud()
    process, run_id = start_job(SLEEPS, option, value)
    process.kill()
    process.communicate()
    eventually(lambda: not simulator.world.living)
    done = podguard("attach", run_id)
    assert done.returncode == 86
    assert option in done.stderr
    assert results() == {"partial": b"x"}


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_without_a_launcher_the_pod_stops_itself_and_attach_collects(cloud, provider):
    simulator = cloud(provider=provider, faults=(Fault("start-refused"),))
    source = f"print('ready')\n{wait_for('../go')}print('later'); open('result', 'a').write('x')"
    process, run_id = start_job(source, "--linger", "2s")
    time.sleep(1)  # the command notes twice a second how much it has shown
    kill_the_launcher(process, run_id)
    Path("../go").touch()
    pod = only_pod(simulator)
    eventually(lambda: (pod.state, pod.ended_by) == ("stopped", "pod"))
    time.sleep(6)
    done = podguard("attach", run_id)
    (attempt,) = podguard_json("attach", run_id)["attempts"]
    assert attempt["billed_seconds"] < pod.deleted - pod.created - 4, "the stop is not billed"
    assert done.returncode == 0, done.stderr
    assert done.stdout == "later\n"
    assert results() == {"result": b"x"}


def test_restarts_do_not_reset_the_pods_own_clock(cloud):
    simulator = cloud()
    process, run_id = start_job(SLEEPS, "--linger", "4s", "--timeout", "3s")
    kill_the_launcher(process, run_id)
    pod = only_pod(simulator)

    (state,) = pod.workspace.glob("**/state.json")
    eventually(lambda: '"ending": "timeout"' in state.read_text())

    def restart_until_stopped():
        with simulator.world.lock:
            if pod.up_since and time.time() - pod.up_since > 3.5:
                pod.restart(wipe=True)
            return pod.state == "stopped"

    eventually(restart_until_stopped)
    assert pod.starts > 1
    assert (podguard("attach", run_id).returncode, results()) == (86, {"partial": b"x"})


def test_the_loader_deletes_its_pod_if_nobody_comes(cloud):
    simulator = cloud(faults=(Fault("proxy-404", times=10**6),))
    write({"job.py": ""})
    with subprocess.Popen([*PODGUARD, "run", "job.py", "--boot-timeout", "3s"]) as process:
        eventually(lambda: simulator.world.pods)
        kill_the_launcher(process, only_pod(simulator).name.split("-")[1])
    eventually(lambda: only_pod(simulator).state == "deleted")
    assert only_pod(simulator).ended_by == "pod"


def test_a_pod_that_cannot_be_deleted_is_remembered_until_a_sweep(cloud):
    simulator = cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}")
    simulator.world.faults += [
        Fault("expired-key", times=10**6),
        Fault("delete-fails", times=10**6),
    ]
    Path("../go").touch()
    errors = process.communicate()[1]
    assert process.returncode == 88
    assert only_pod(simulator).id in errors.splitlines()[-1]
    assert [run["status"] for run in podguard_json("ps")["runs"]] == ["pod-not-gone"]
    simulator.world.faults.clear()
    assert podguard("sweep").returncode == 0
    assert podguard("attach", run_id).returncode == 0


def test_a_key_that_never_saw_the_pod_cannot_confirm_that_it_is_gone(cloud, serve):
    simulator = cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}")
    kill_the_launcher(process, run_id)
    store = Store()
    stored = store.find(run_id)
    real = stored.plan.endpoint
    other_account = serve(lambda _: (404, {}, b'{"detail": "not found"}'))
    stored.plan = replace(stored.plan, endpoint=replace(real, url=other_account))
    stored.leases[0].endpoint = stored.plan.endpoint
    store.save(stored)
    Path("../go").touch()
    other_key = {"RUNPOD_API_KEY": "another-accounts-key"}
    done = podguard("attach", run_id, env=other_key)
    assert done.returncode == 88
    assert "another key" in done.stderr
    os.kill(supervisor_of(run_id), signal.SIGKILL)  # or it would go on trying beside the sweep
    swept = podguard_json("sweep", env=other_key)["actions"][0]
    assert swept["action"] == "failed"
    assert "another key" in swept["message"]
    assert only_pod(simulator).state == "running"
    stored = store.find(run_id)
    stored.plan, stored.leases[0].endpoint = replace(stored.plan, endpoint=real), real
    store.save(stored)
    assert podguard("attach", run_id).returncode == 0


def test_a_finished_job_is_not_run_again_on_a_pod_that_has_forgotten_it(cloud):
    simulator = cloud()
    diary = Path("../diary").absolute()
    source = f"open({str(diary)!r}, 'a').write('ran')"
    with mock.patch("podguard.supervisor.results.Copies.finish", side_effect=OSError("no room")):
        assert supervise_here(source).outcome == "uncollected"
    shutil.rmtree(only_pod(simulator).workspace / ".podguard")
    done = podguard("attach", "id")
    assert "lost its record of the job" in done.stderr
    assert (done.returncode, diary.read_text(), only_pod(simulator).state) == (85, "ran", "stopped")
    assert podguard("cancel", "--discard", "id").returncode == 0


def test_a_kept_pod_that_falls_silent_is_stopped_for_what_exec_may_have_written(cloud):
    simulator = cloud()

    class SilentOnceKept(Clock):
        def sleep(self, seconds):
            if "The pod is kept" in said() and not simulator.world.faults:
                simulator.world.faults.append(Fault("proxy-502", times=10**6))
                Store().request_cancel("id", signal.SIGTERM)
            super().sleep(seconds)

    options = ("--setup", "false", "--keep-on-failure", "1h")
    assert supervise_here("", *options, clock=SilentOnceKept()).outcome == "uncollected"
    assert only_pod(simulator).state == "stopped"
    assert podguard("cancel", "--discard", "id").returncode == 0
