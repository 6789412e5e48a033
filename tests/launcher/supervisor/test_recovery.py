"""Bad hosts, lost pods, and the checkpoint that comes along."""

import json
import os
import signal
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec, Volume
from tests.support import eventually
from tests.support.rentals import (
    A40,
    RTX_4090,
    SLEEPS,
    blames,
    kill_the_launcher,
    last_checkpoint,
    only_pod,
    podguard,
    results,
    run_job,
    start_job,
    wait_for,
)

pytestmark = pytest.mark.slow

RESUMES = """if 1:
    import glob, os, time
    os.makedirs("state", exist_ok=True)
    if os.path.exists("state/step"):
        print("resumed from", open("state/step").read())
    else:
        with open("state/step", "w") as file: file.write("1")
        while not glob.glob(os.environ["AT_HOME"] + "/*/state/step"): time.sleep(0.05)
        with open("state/step", "w") as file:
            file.write("half"); file.flush(); time.sleep(1.5)
            os.write(1, b"doomed\\n"); time.sleep(600)"""


@pytest.mark.parametrize("fault", ["unknown-error", "wrong-results", "missing-gpu", "restart-loop"])
def test_a_faulty_host_is_left_for_another(cloud, fault):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault=fault), HostSpec())),))
    done = run_job("print('ran')")
    assert (done.stdout, blames(done)) == ("ran\n", ["host", None]), done.stderr


@pytest.mark.parametrize("fault", ["never-starts", "port-closed"])
def test_a_pod_that_never_answers_is_deleted_at_the_boot_timeout(cloud, fault):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault=fault),)),))
    done = run_job("", "--boot-timeout", "1s", "--max-attempts", "1")
    assert done.returncode == 85
    assert "--boot-timeout" in done.report["message"]


@pytest.mark.parametrize("elsewhere", [(), (HostSpec(datacenter="US-TX-3", cuda="12.8"),)])
def test_when_the_same_bad_host_comes_back_it_changes_data_centre_or_model(cloud, elsewhere):
    bad = HostSpec(fault="ecc")
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(bad, bad, *elsewhere)), GpuSpec(RTX_4090, 0.9)))
    done = run_job("")
    assert blames(done) == ["host", "host", None]
    assert done.report["attempts"][-1]["gpu"] == (A40 if elsewhere else RTX_4090)


def test_a_refused_container_raises_the_cuda_floor_and_keeps_the_model(cloud):
    hosts = (HostSpec(cuda="12.4"), HostSpec(cuda="12.6"), HostSpec(cuda="12.8"))
    simulator = cloud(
        gpus=(GpuSpec(A40, 0.4, hosts=hosts),), images=(ImageSpec(require_cuda="12.8"),)
    )
    done = run_job("", "--image", "registry.invalid/unreadable")
    assert blames(done) == ["driver", None]
    floors = [p.request["gpu"].get("minCudaVersion") for p in simulator.world.pods.values()]
    assert floors == [None, "12.8"]


def test_a_driver_too_old_for_torch_raises_the_floor(cloud):
    hosts = (HostSpec(cuda="12.4"), HostSpec(cuda="12.8"), HostSpec(cuda="13.0"))
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=hosts),), images=(ImageSpec(torch="2.9.1+cu130"),))
    assert blames(run_job("")) == ["driver", None]


@pytest.mark.parametrize(
    "image", [ImageSpec(python=False), ImageSpec(torch="2.4.1+cpu"), ImageSpec(private=True)]
)
def test_a_bad_image_stops_the_renting(cloud, image):
    cloud(images=(image,))
    done = run_job("")
    assert (done.returncode, blames(done)) == (83, ["image"]), done.stderr


def test_a_host_fault_in_mid_run_moves_the_job(cloud):
    cloud()
    error = "RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    source = f"import os\nif os.environ['PODGUARD_ATTEMPT'] == '1': raise {error}"
    done = run_job(source)
    assert (done.returncode, blames(done)) == (0, ["host", None])


@pytest.mark.parametrize("kind", ["pod-lost", "restart-wiped", "pod-stopped"])
def test_a_job_that_may_not_start_over_is_not_run_twice(cloud, kind):
    cloud(faults=(Fault(kind, when="ready", delay=1.5),))
    done = run_job(SLEEPS)
    assert done.returncode == 85, done.stderr
    assert done.stdout == "ready\n"
    assert results() == {"partial": b"x"}


@pytest.mark.parametrize(
    ("provider", "kind", "spot"),
    [("runpod", "pod-lost", []), ("runpod", "restart", []), ("vast", "outbid", ["--spot"])],
)
def test_the_last_whole_checkpoint_comes_along(cloud, provider, kind, spot):
    cloud(provider=provider, boot_seconds=0.3, faults=(Fault(kind, when="doomed"),))
    at_home = f"--env=AT_HOME={Path('outputs').absolute()}"
    done = run_job(RESUMES, "--checkpoint-dir", "state", at_home, *spot)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "resumed from 1"), done.stderr


def test_checkpoints_on_a_network_volume_outrank_an_older_copy(cloud):
    simulator = cloud(volumes=(Volume("vol"),))
    source = f"""\
import os, sys, time
if os.path.exists("state"):
    sys.exit(print(*sorted(os.listdir("state"))))
os.mkdir("state"), open("state/1", "w").close(), print("ready")
{wait_for("../go")}open("state/2", "w").close()
{wait_for("../doom")}open("state/3", "w"), time.sleep(600)"""
    process, run_id = start_job(source, "--volume", "vol", "--checkpoint-dir", "state")
    eventually(lambda: last_checkpoint(Store().find(run_id)))
    kill_the_launcher(process, run_id)
    folder = only_pod(simulator).workspace / ".podguard" / run_id
    Path("../go").touch()
    notes = folder / ".podguard/checkpoint.json"
    eventually(lambda: "2" in json.loads(notes.read_text())["at_rest"])
    Path("../doom").touch()
    eventually(lambda: "3" in json.loads(notes.read_text())["open"])
    with simulator.world.lock:
        simulator.world.delete(only_pod(simulator), "fault")
    done = podguard("attach", run_id)
    assert done.stdout.endswith("1 2\n"), done.stderr
    assert "cut short" in done.stderr


def test_a_save_that_a_cancel_cut_short_is_kept_beside_the_last_whole_one(cloud):
    cloud()
    source = """if 1:
        import os, time
        os.mkdir("state"), open("state/step", "w").write("old"), print("ready")
        try: time.sleep(600)
        finally: open("state/step", "w").write("new?")"""
    process, run_id = start_job(source, "--checkpoint-dir", "state")
    eventually(lambda: last_checkpoint(Store().find(run_id)))
    process.send_signal(signal.SIGINT)
    assert "state.last-whole" in process.communicate()[1]
    assert results() == {"state/step": b"new?", "state.last-whole/step": b"old"}


def test_a_job_that_saves_and_fails_when_its_container_is_stopped_goes_on_from_that_save(cloud):
    cloud()
    source = """if 1:
        import os, signal, sys, time
        if os.path.exists("state"):
            sys.exit(print(open("state/model").read()))
        def save(*_):
            os.mkdir("state")
            for name in ("model", "optimiser"): open(f"state/{name}", "w").write("saved")
            sys.exit(1)  # as torchrun does
        signal.signal(signal.SIGTERM, save)
        print("ready"), print(os.getppid()), time.sleep(600)"""
    process, _ = start_job(source, "--checkpoint-dir", "state")
    os.kill(int(process.stdout.readline()), signal.SIGTERM)
    assert (process.communicate()[0], process.returncode) == ("saved\n", 0)


def test_a_file_that_a_moved_job_begins_anew_is_kept(cloud):
    cloud(faults=(Fault("restart", when="doomed"),))
    source = """if 1:
        import os, time
        attempt = os.environ["PODGUARD_ATTEMPT"]
        open("log", "a").write(attempt), open("metrics", "w").write(attempt)
        open("settings", "w").write("the same")
        if attempt == "1": print("doomed"), time.sleep(600)"""
    assert ".before-attempt-" in run_job(source, "--restartable").stderr
    assert results() == {
        "log": b"12",
        "metrics": b"2",
        ".before-attempt-2/metrics": b"1",
        "settings": b"the same",
    }


def test_a_job_that_failed_is_not_run_again_although_its_pod_was_lost_before_its_last_output(cloud):
    simulator = cloud()
    source = "import subprocess; print('ready'); subprocess.Popen(['sleep', '60']); exit(3)"
    process, run_id = start_job(source, "--restartable")
    eventually(lambda: Store().find(run_id).attempts[0].job_exit_code)
    with simulator.world.lock:
        simulator.world.delete(only_pod(simulator), "fault")
    process.communicate()
    assert (process.returncode, len(simulator.world.pods)) == (3, 1)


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
    cloud(provider="vast", gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="ecc"), HostSpec())),))
    assert [blames(run_job("")) for _ in range(2)] == [["host", None], [None]]


def test_it_takes_the_next_model_when_one_is_sold_out(cloud):
    cloud(faults=(Fault("no-capacity"),))
    assert [attempt["gpu"] for attempt in run_job("").report["attempts"]] == [RTX_4090]


def test_a_failed_jobs_checkpoint_is_collected_whatever_collect_says(cloud):
    cloud()
    source = "import os; os.mkdir('state'); open('state/step', 'w'); open('a', 'w'); exit(1)"
    run_job(source, "--checkpoint-dir", "state", "--collect", "a")
    assert set(results()) == {"a", "state/step"}


def test_a_slow_pull_on_vast_is_not_a_fault(cloud):
    cloud(provider="vast", boot_seconds=2)
    assert blames(run_job("")) == [None]


def test_wait_asks_again_for_what_was_sold_out(cloud):
    cloud(faults=(Fault("no-capacity", times=2),))
    done = run_job("", "--wait", "3s")
    assert done.returncode == 0, done.stderr
    assert "Waiting up to" in done.stderr
