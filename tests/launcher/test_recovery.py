"""Bad hosts, deadlines, lost pods, and a launcher that is not there."""

import os
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
import urllib3

from podguard.records.store import Store
from podguard.sim.scenario import Fault, Gpu, Host, Image, Volume
from podguard.sim.world import ACCOUNT_KEY
from tests.support import eventually, run, write
from tests.support.rentals import (
    A40,
    PODGUARD,
    RTX_4090,
    podguard,
    podguard_json,
    results,
    run_job,
    start_job,
    supervisor_of,
    wait_for,
)

SLEEPS = "import time; open('partial', 'w').write('x'); print('ready'); time.sleep(600)"
RESUMES = """if 1:
    import os, time
    os.makedirs("state", exist_ok=True)
    if os.path.exists("state/step"):
        print("resumed from", open("state/step").read())
    else:
        with open("state/step", "w") as file: file.write("1")
        time.sleep(2)
        with open("state/step", "w") as file:
            file.write("half"); file.flush(); time.sleep(1.5); print("doomed"); time.sleep(600)"""


def blames(done):
    return [attempt["blame"] for attempt in done.report["attempts"]]


def only_pod(simulator):
    (pod,) = simulator.world.pods.values()
    return pod


def kill_the_launcher(process, run_id):
    process.kill()
    process.communicate()
    os.kill(supervisor_of(run_id), signal.SIGKILL)


@pytest.mark.parametrize("fault", ["unknown-error", "wrong-results", "missing-gpu", "restart-loop"])
def test_a_faulty_host_is_left_for_another(cloud, fault):
    cloud(gpus=(Gpu(A40, 0.4, hosts=(Host(fault=fault), Host())),))
    done = run_job("print('ran')")
    assert (done.stdout, blames(done)) == ("ran\n", ["host", None]), done.stderr


@pytest.mark.parametrize("fault", ["never-starts", "port-closed"])
def test_a_pod_that_never_answers_is_deleted_at_the_boot_timeout(cloud, fault):
    cloud(gpus=(Gpu(A40, 0.4, hosts=(Host(fault=fault),)),))
    done = run_job("", "--boot-timeout", "1s", "--max-attempts", "1")
    assert (done.returncode, "--boot-timeout" in done.report["message"]) == (85, True)


@pytest.mark.parametrize("elsewhere", [(), (Host(datacenter="US-TX-3", cuda="12.8"),)])
def test_when_the_same_bad_host_comes_back_it_changes_data_centre_or_model(cloud, elsewhere):
    bad = Host(fault="ecc")
    cloud(gpus=(Gpu(A40, 0.4, hosts=(bad, bad, *elsewhere)), Gpu(RTX_4090, 0.9)))
    done = run_job("")
    assert blames(done) == ["host", "host", None]
    assert done.report["attempts"][-1]["gpu"] == (A40 if elsewhere else RTX_4090)


def test_a_refused_container_raises_the_cuda_floor_and_keeps_the_model(cloud):
    hosts = (Host(cuda="12.4"), Host(cuda="12.6"), Host(cuda="12.8"))
    simulator = cloud(gpus=(Gpu(A40, 0.4, hosts=hosts),), images=(Image(require_cuda="12.8"),))
    done = run_job("", "--image", "registry.invalid/unreadable")
    assert blames(done) == ["driver", None]
    assert [p.request["gpu"].get("minCudaVersion") for p in simulator.world.pods.values()] == [
        None,
        "12.8",
    ]


def test_a_driver_too_old_for_torch_raises_the_floor(cloud):
    hosts = (Host(cuda="12.4"), Host(cuda="12.8"), Host(cuda="13.0"))
    cloud(gpus=(Gpu(A40, 0.4, hosts=hosts),), images=(Image(torch="2.9.1+cu130"),))
    assert blames(run_job("")) == ["driver", None]


@pytest.mark.parametrize(
    "image", [Image(python=False), Image(torch="2.4.1+cpu"), Image(private=True)]
)
def test_a_bad_image_stops_the_renting(cloud, image):
    cloud(images=(image,))
    done = run_job("")
    assert (done.returncode, blames(done)) == (83, ["image"]), done.stderr


def test_a_host_fault_in_mid_run_moves_the_job(cloud):
    cloud()
    source = "import os\nassert os.environ['PODGUARD_ATTEMPT'] == '2', 'uncorrectable ECC error'"
    done = run_job(source)
    assert (done.returncode, blames(done)) == (0, ["host", None])


@pytest.mark.parametrize("kind", ["pod-lost", "restart-wiped", "pod-stopped"])
def test_a_job_that_may_not_start_over_is_not_run_twice(cloud, kind):
    cloud(faults=(Fault(kind, when="ready", delay=1.5),))
    done = run_job(SLEEPS)
    assert (done.returncode, done.stdout, results()) == (85, "ready\n", {"partial": b"x"}), (
        done.stderr
    )


@pytest.mark.parametrize(
    ("provider", "kind", "spot"), [("runpod", "pod-lost", []), ("vast", "outbid", ["--spot"])]
)
def test_the_last_whole_checkpoint_comes_along(cloud, provider, kind, spot):
    cloud(provider=provider, boot_seconds=0.3, faults=(Fault(kind, when="doomed"),))
    done = run_job(RESUMES, "--checkpoint-dir", "state", *spot)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "resumed from 1"), done.stderr


def test_on_a_network_volume_a_finished_job_is_not_run_again_although_its_pod_was_lost(cloud):
    simulator = cloud(volumes=(Volume("vol"),))
    source = f"print('ready')\n{wait_for('../go')}open('runs', 'a').write('x')"
    process, run_id = start_job(source, "--volume", "vol", "--restartable")
    kill_the_launcher(process, run_id)
    Path("../go").touch()
    eventually(lambda: list(only_pod(simulator).workspace.glob("**/finished.json")))
    with simulator.world.lock:
        simulator.world.delete(only_pod(simulator), "fault")
    assert (podguard("attach", run_id).returncode, results()) == (0, {"runs": b"x"})


def test_bidding_ends_after_enough_interruptions(cloud):
    simulator = cloud(provider="vast", boot_seconds=0.3, faults=(Fault("outbid", times=9),))
    done = run_job(
        "import time; time.sleep(1)", "--spot", "--on-demand-after", "2", "--max-attempts", "1"
    )
    assert (done.returncode, done.report["interruptions"]) == (0, 2), done.stderr
    assert ["price" in pod.request for pod in simulator.world.pods.values()] == [True, True, False]


def test_a_faulty_machine_is_remembered_by_later_runs(cloud):
    cloud(provider="vast", gpus=(Gpu(A40, 0.4, hosts=(Host(fault="ecc"), Host())),))
    assert [blames(run_job("")) for _ in range(2)] == [["host", None], [None]]


def test_it_takes_the_next_model_when_one_is_sold_out(cloud):
    cloud(faults=(Fault("no-capacity"),))
    assert [attempt["gpu"] for attempt in run_job("").report["attempts"]] == [RTX_4090]


@pytest.mark.parametrize(("option", "value"), [("--timeout", "1s"), ("--budget", "0.001")])
def test_limits_fire_after_the_command_was_killed(cloud, option, value):
    simulator = cloud()
    process, run_id = start_job(SLEEPS, option, value)
    process.kill()
    process.communicate()
    eventually(lambda: not simulator.world.living)
    done = podguard("attach", run_id)
    assert (done.returncode, option in done.stderr, results()) == (86, True, {"partial": b"x"})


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
    assert (done.returncode, done.stdout, results()) == (0, "later\n", {"result": b"x"}), (
        done.stderr
    )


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


def test_a_lost_network_is_not_a_lost_pod(cloud):
    simulator = cloud()
    process, _ = start_job(f"print('ready')\n{wait_for('../go')}print('done')", "--restartable")
    simulator.offline = True
    time.sleep(3)
    Path("../go").touch()
    time.sleep(1)
    simulator.offline = False
    assert (process.communicate()[0], process.returncode, len(simulator.world.pods)) == (
        "done\n",
        0,
        1,
    )


def test_a_pod_that_cannot_be_deleted_stays_on_the_books_until_a_sweep(cloud):
    simulator = cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}")
    simulator.world.faults += [
        Fault("expired-key", times=10**6),
        Fault("delete-fails", times=10**6),
    ]
    Path("../go").touch()
    errors = process.communicate()[1]
    assert (process.returncode, only_pod(simulator).id in errors.splitlines()[-1]) == (88, True)
    assert [run["status"] for run in podguard_json("ps")["runs"]] == ["pod-not-gone"]
    simulator.world.faults.clear()
    assert podguard("sweep").returncode == 0
    assert podguard("attach", run_id).returncode == 0


def test_results_that_cannot_be_saved_stay_on_a_stopped_pod(cloud):
    simulator = cloud()
    process, run_id = start_job(
        f"print('ready')\n{wait_for('../go')}open('result', 'w').write('x')"
    )
    write({f"outputs/{run_id}": "a file in the way"})
    Path("../go").touch()
    assert ("podguard attach" in process.communicate()[1], only_pod(simulator).state) == (
        True,
        "stopped",
    )
    assert [action["action"] for action in podguard_json("sweep")["actions"]] == ["spared"]
    Path("outputs", run_id).unlink()
    assert (podguard("attach", run_id).returncode, results()) == (0, {"result": b"x"})


def test_detach_ps_logs_exec_and_cancel(cloud):
    cloud()
    run_id = run_job(SLEEPS, "--detach", "--env", "SECRET=s").stdout.splitlines()[-1]
    eventually(lambda: podguard("logs", run_id[:4]).stdout == "ready\n")
    assert [(run["id"], run["status"]) for run in podguard_json("ps")["runs"]] == [
        (run_id, "running")
    ]
    assert [action["action"] for action in podguard_json("sweep")["actions"]] == ["spared"]
    done = podguard(
        "exec", "-i", run_id, "--", "sh", "-c", "ls; cat; echo $SECRET >&2; exit 4", input="in"
    )
    assert (done.returncode, done.stdout, done.stderr) == (4, "job.py\npartial\nin", "s\n")
    assert podguard("exec", "-t", run_id, "test", "-t", "1").returncode == 0
    refused = podguard("exec", run_id, "touch", ACCOUNT_KEY)
    assert (refused.returncode, "account key" in refused.stderr) == (2, True)
    assert podguard_json("cancel", run_id)["outcome"] == "cancelled"
    assert (podguard_json("ps")["runs"], results()) == ([], {"partial": b"x"})
    assert podguard("logs", "-f", run_id).stdout == "ready\n"
    assert podguard("exec", run_id, "true").returncode == 2


def test_keep_on_failure_leaves_time_to_look(cloud):
    cloud()
    process, run_id = start_job("print('ready'); raise SystemExit(5)", "--keep-on-failure", "30m")
    eventually(lambda: podguard_json("ps")["runs"][0]["status"] == "kept for debugging")
    assert podguard("exec", run_id, "ls").stdout == "job.py\n"
    podguard("cancel", run_id)
    process.communicate()
    assert process.returncode == 5


def test_sweep_resumes_a_run_without_an_owner_and_spares_another_machines(cloud, tmp_path):
    simulator = cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}open('result', 'w')")
    kill_the_launcher(process, run_id)
    elsewhere = {"PODGUARD_HOME": str(tmp_path / "another-machine")}
    assert run(*PODGUARD, "run", "--", "true", env=elsewhere).returncode == 0
    assert podguard_json("sweep", env=elsewhere)["actions"] == []
    assert [action["action"] for action in podguard_json("sweep")["actions"]] == ["resumed"]
    Path("../go").touch()
    eventually(lambda: not simulator.world.living)
    assert results() == {"result": b""}


@pytest.mark.parametrize("stage", ["loader", "agent"])
def test_without_the_secret_the_port_gives_nothing_away(cloud, stage):
    simulator = cloud(faults=(Fault("proxy-404", times=10**6 * (stage == "loader")),))
    write({"job.py": SLEEPS})
    with subprocess.Popen([*PODGUARD, "run", "job.py"]) as process:
        pod = eventually(lambda: next((p for p in simulator.world.living if p.port_map), None))
        eventually(
            lambda: list(pod.workspace.glob("**/born" if stage == "loader" else "**/partial"))
        )
        time.sleep(0.3)
        url = f"http://127.0.0.1:{pod.port_map[8723]}"
        shown_by_provider = pod.request["env"]["PODGUARD_POD_SECRET"]
        for secret in ("", shown_by_provider, f"Bearer {shown_by_provider}"):
            for path in ("/v1/status", "/v1/dismiss", "/v1/agent", "/"):
                answer = urllib3.request(
                    "POST", url + path, headers={"Authorization": secret}, retries=False
                )
                assert (answer.status, answer.data) == (401, b"")
        assert pod.state == "running"
        process.terminate()


def test_a_failed_jobs_checkpoint_is_collected_whatever_collect_says(cloud):
    cloud()
    source = "import os; os.mkdir('state'); open('state/step', 'w'); open('a', 'w'); exit(1)"
    run_job(source, "--checkpoint-dir", "state", "--collect", "a")
    assert set(results()) == {"a", "state/step"}


def test_a_slow_pull_on_vast_is_not_a_fault(cloud):
    cloud(provider="vast", boot_seconds=2)
    assert blames(run_job("")) == [None]


def test_a_key_that_never_saw_the_pod_cannot_confirm_that_it_is_gone(cloud, serve):
    simulator = cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}")
    kill_the_launcher(process, run_id)
    store = Store()
    stored = store.find(run_id)
    real = stored.spec.endpoint
    other_account = serve(lambda _: (404, {}, b'{"detail": "not found"}'))
    stored.spec = replace(stored.spec, endpoint=replace(real, url=other_account))
    store.save(stored)
    Path("../go").touch()
    other_key = {"RUNPOD_API_KEY": "another-accounts-key"}
    done = podguard("attach", run_id, env=other_key)
    assert (done.returncode, "another key" in done.stderr) == (88, True)
    os.kill(supervisor_of(run_id), signal.SIGKILL)  # or it would go on trying beside the sweep
    swept = podguard_json("sweep", env=other_key)["actions"][0]
    assert (swept["action"], "another key" in swept["message"]) == ("failed", True)
    assert only_pod(simulator).state == "running"
    stored = store.find(run_id)
    stored.spec = replace(stored.spec, endpoint=real)
    store.save(stored)
    assert podguard("attach", run_id).returncode == 0


def test_wait_asks_again_for_what_was_sold_out(cloud):
    cloud(faults=(Fault("no-capacity", times=2),))
    done = run_job("", "--wait", "3s")
    assert (done.returncode, "Waiting up to" in done.stderr) == (0, True), done.stderr
