"""`podguard extend`, and the alert before a limit."""

import os
import signal
import time
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.pods import pool
from podguard.pods.pod import Accounts
from podguard.providers.sim.scenario import Fault, GpuSpec
from podguard.supervisor import kept_pods
from podguard.system.clock import Clock
from tests.support import eventually, write
from tests.support.rentals import (
    A40,
    SLEEPS,
    TIMEOUTS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    start,
    start_job,
    supervisor_of,
    wait_for,
)

pytestmark = pytest.mark.slow

A_TENTH_OF_A_CENT_A_SECOND = (GpuSpec(A40, 3.6),)
WORKS = "import time\nprint('ready')\nwhile True: open('step', 'w').write('x'), time.sleep(0.2)"


def extend(*words):
    done = podguard("extend", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(*words):
    done = podguard("extend", *words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(("option", "old", "new"), [("timeout", "8s", "1h"), ("budget", 0.012, 5)])
def test_the_pod_keeps_to_the_new_limit_without_its_launcher(cloud, option, old, new):
    cloud(gpus=A_TENTH_OF_A_CENT_A_SECOND)
    job = "print('ready'); import time; time.sleep(14)"
    process, run_id = start_job(job, "--gpu", "A40", f"--{option}", old)
    extend(f"--{option}", new)
    kill_the_launcher(process, run_id)
    time.sleep(14)
    assert podguard("attach").returncode == 0


def test_a_lower_limit_holds_too(cloud):
    cloud()
    process, _ = start_job(SLEEPS)
    extend("--timeout", "8s")
    assert "ended after 8s" in process.communicate()[1]


def test_a_run_whose_supervisor_has_died_is_extended(cloud):
    cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}", "--timeout", "1m")
    kill_the_launcher(process, run_id)
    assert "--timeout 2h, of which" in extend("--timeout", "2h")
    assert Store().find(run_id).plan.timeout == 7200
    podguard("cancel")


def test_keep_given_late_leaves_a_pod_that_is_as_new(cloud):
    simulator = cloud()
    job = f"open('made', 'w'); print('ready')\n{wait_for('../go')}"
    process, _ = start_job(job, "--setup", "touch of-setup")
    extend("--keep", "10m")
    Path("../go").touch()
    process.communicate()
    assert run_job("import os; print(os.listdir())").stdout == "['job.py']\n"
    assert len(simulator.world.pods) == 1


@pytest.mark.parametrize("launcher_dies", [False, True])
def test_a_waiting_pod_waits_longer_and_then_ends(cloud, launcher_dies):
    simulator = cloud()
    run_id = run_job("", "--keep", "6s").report["id"]
    assert "waits 14s from now" in extend("--keep", "14s")
    began = time.time()
    if launcher_dies:
        os.kill(supervisor_of(run_id), signal.SIGKILL)
    eventually(lambda: only_pod(simulator).state == "deleted")
    assert only_pod(simulator).deleted - began > 11
    assert podguard_json("ps", run_id)["runs"][0]["attempts"][0]["idle_seconds"] >= 13


def test_a_wait_that_the_budget_does_not_pay_is_refused(cloud):
    cloud(gpus=A_TENTH_OF_A_CENT_A_SECOND)
    run_job("", "--gpu", "A40", "--keep", "1m", "--budget", "0.5")
    assert "pays only for 7m" in refusal("--keep", "1h")
    extend("--keep", "1h", "--budget", "5")
    assert Store().all()[0].kept.lease.kept_until > time.time() + 3500
    podguard("cancel")


@pytest.mark.parametrize("budget", [["--budget", "0.03"], []])
def test_a_batchs_limits_hold_for_its_running_and_its_later_jobs(cloud, budget):
    cloud(gpus=A_TENTH_OF_A_CENT_A_SECOND)
    write({"job.py": "import time; print('ready', flush=True); time.sleep(14)"})
    options = ["--gpu", "A40", "--each", "n=1,2,3", "--parallel", "2", "--timeout", "10s"]
    process = start("job.py", *options, *budget, "--", "{n}")
    process.stdout.readline()
    assert "Batch" in extend("--timeout", "1h", "--budget", "5")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors


def test_a_budget_that_a_batch_gets_late_is_kept(cloud):
    simulator = cloud(gpus=A_TENTH_OF_A_CENT_A_SECOND)
    write({"job.py": SLEEPS})
    process = start("job.py", "--gpu", "A40", "--each", "n=1,2", "--parallel", "2", "--", "{n}")
    process.stdout.readline(), process.stdout.readline()
    job = Store().all()[0]
    assert f"podguard extend {job.batch}" in refusal(job.id, "--budget", "1")
    extend("--budget", "0.06")
    process.communicate()
    assert process.returncode == 86
    assert sum(pod.charge for pod in simulator.world.pods.values()) <= 0.06


def test_a_limit_that_has_passed_is_refused_and_the_job_goes_on(cloud):
    cloud(gpus=A_TENTH_OF_A_CENT_A_SECOND)
    process, run_id = start_job(SLEEPS, "--gpu", "A40")
    time.sleep(1)
    assert "has already passed" in refusal("--timeout", "1s")
    assert "is already spent" in refusal("--budget", "0.0001")
    assert "give --timeout" in refusal()
    assert podguard_json("ps")["runs"][0]["state"] == "running"
    podguard("cancel"), process.communicate()
    assert "has ended" in refusal(run_id, "--timeout", "1h")


def test_a_working_job_is_alerted_before_each_limit_also_a_new_one(cloud, webhook):
    cloud()
    url, posts = webhook
    process, run_id = start_job(WORKS, "--timeout", "24s", "--notify", url)
    assert f"podguard extend {run_id} --timeout" in eventually(lambda: posts)[0]["text"]
    extend("--timeout", "40s")
    process.communicate()
    assert [post.get("alert") for post in posts] == ["timeout-near", "timeout-near", None]


def test_a_working_job_is_alerted_before_its_budget_is_spent(cloud):
    cloud(gpus=A_TENTH_OF_A_CENT_A_SECOND)
    assert "--budget ends the job in" in run_job(WORKS, "--gpu", "A40", "--budget", "0.02").stderr


def test_keep_for_a_pod_that_is_being_deleted_is_refused(cloud):
    cloud(faults=(Fault("delete-fails", times=4),))
    process, run_id = start_job("print('ready')")
    eventually(lambda: Store().find(run_id).leases[0].state == "deleting")
    assert "no pod of it is waiting" in refusal(run_id, "--keep", "1h")
    process.communicate()


def test_late_writes_are_collected_although_the_lease_changes_just_then(cloud, monkeypatch):
    cloud()
    run_id = run_job("", "--keep", "10m").report["id"]
    podguard("exec", "--", "touch", "late")
    take = pool.take

    def take_after_a_change(*arguments):
        monkeypatch.setattr(pool, "take", take)
        Store().change_idle(Store().find(run_id).kept.lease)
        return take(*arguments)

    monkeypatch.setattr(pool, "take", take_after_a_change)
    kept_pods.collect(Store(), run_id, Accounts(Clock(), TIMEOUTS))
    assert results() == {"late": b""}
    podguard("cancel")
