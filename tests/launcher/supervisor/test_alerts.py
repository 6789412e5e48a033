"""What a job uses while it runs, and what becomes of one that does nothing."""

import json
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import GpuSpec, HostSpec, ImageSpec
from tests.support import eventually, write
from tests.support.disks import small_disk
from tests.support.rentals import (
    A40,
    RTX_4090,
    attempts,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    said,
    start_job,
    supervise_here,
    wait_for,
)

pytestmark = pytest.mark.slow

WITH_TORCH = (ImageSpec(torch="2.4.1+cu124"),)
HANGS = """\
import multiprocessing, threading
def load_batch(): threading.Event().wait()
def first_forward_pass(worker): worker.join()
open("log", "w").write("so far")
worker = multiprocessing.get_context("fork").Process(target=load_batch)
worker.start(), print("ready"), first_forward_pass(worker)
"""
RANKS = """\
import os, sys, time, torch
def meet_the_others(): torch.distributed.all_reduce(values)
torch.distributed.init_process_group("nccl")
values = torch.ones(4, device=f"cuda:{os.environ['LOCAL_RANK']}")
if os.environ["RANK"] == "1" or sys.argv[1]:
    meet_the_others()
for _ in range(12):
    open("checkpoint", "w").write("x"), time.sleep(1)
sys.exit(3)
"""
FOR_A_WHILE = """\
import os, subprocess, sys, time, urllib.request
until = time.monotonic() + 9
{}
while time.monotonic() < until:
    {}
"""
BUSY_CHILD = "[sys.executable, '-c', 'sum(range(10**7))']"
DAEMON = "[sys.executable, '-c', f'import time\\nwhile time.monotonic() < {until}: pass']"


def test_a_hung_job_is_ended_collected_and_shown_where_it_hung(cloud, webhook):
    cloud()
    url, posts = webhook
    done = run_job(HANGS, "--idle-timeout", "4s", "--restartable", "--notify", url)
    assert (done.returncode, done.report["outcome"]) == (86, "idle"), done.stderr
    assert (len(done.report["attempts"]), results()) == (1, {"log": b"so far"})
    worker, main = done.stderr.split("podguard: process ")[1:]
    assert "line 2 in load_batch" in worker
    assert "line 3 in first_forward_pass" in main
    assert (posts[-1]["outcome"], "alert" in posts[-1]) == ("idle", False)


@pytest.mark.parametrize("hangs", ["yes", ""])
def test_ranks_that_spin_are_ended_unless_they_wait_for_one_that_saves(cloud, hangs):
    cloud(gpus=(GpuSpec(A40, 0.4, hosts=(HostSpec(fault="spins"),)),), images=WITH_TORCH)
    write({"job.py": RANKS})
    command = ("python", "-m", "torch.distributed.run", "--nproc-per-node=2", "job.py", hangs)
    done = podguard("run", "--gpu-count", "2", "--idle-timeout", "6s", "--", *command)
    assert done.returncode == (86 if hangs else 1), done.stderr
    assert (done.stderr.count("seems to hang"), "in meet_the_others" in done.stderr) == (
        bool(hangs),
    ) * 2


def test_so_it_is_with_the_launcher_gone(cloud):
    simulator = cloud(provider="vast")
    process, run_id = start_job(HANGS, "--idle-timeout", "5s", "--linger", "5s", "--restartable")
    kill_the_launcher(process, run_id)
    eventually(lambda: only_pod(simulator).state == "stopped")
    done = podguard("attach", run_id)
    assert (done.returncode, results()) == (86, {"log": b"so far"}), done.stderr
    assert "in first_forward_pass" in done.stderr


def test_a_program_that_is_no_python_is_named_and_may_still_clean_up(cloud):
    cloud()
    script = "trap 'echo saved > saved; exit 0' TERM; sleep 600 & wait"
    done = podguard("run", "--idle-timeout", "2s", "--", "sh", "-c", script)
    assert (done.returncode, results()) == (86, {"saved": b"saved\n"}), done.stderr
    assert ": sleep 600\n" in done.stderr


@pytest.mark.parametrize(
    ("before", "step"),
    [
        ("", "pass"),
        ("answer = urllib.request.urlopen(os.environ['DATA'])", "answer.read(10_000)"),
        ("", f"subprocess.run({BUSY_CHILD})"),
        (f"subprocess.Popen({DAEMON}, start_new_session=True, env={{}})", "time.sleep(1)"),
        ("", "print('.', file=open('progress', 'a')); time.sleep(1)"),
        ("", "print('waiting'); time.sleep(1)"),
    ],
    ids=["CPU only", "a silent download", "a slow compile", "a daemon", "a file", "output"],
)
def test_a_job_that_does_anything_at_all_is_left_alone(cloud, downloads, before, step):
    cloud()
    options = ("--idle-timeout", "4s", "--env", f"DATA={downloads(rate=60_000).url}")
    assert supervise_here(FOR_A_WHILE.format(before, step), *options).outcome == "succeeded"


def test_without_the_option_the_user_is_only_told_and_only_once(cloud, webhook):
    cloud()
    url, posts = webhook
    source = "import time; time.sleep(12)"
    assert supervise_here(source, "--notify", url, idle_gpu=2).outcome == "succeeded"
    told = [(post["outcome"], post.get("alert")) for post in posts]
    assert told[-2:] == [("running", "job-idle"), ("succeeded", None)]
    assert len(told) == len(set(told))
    assert "nothing at all" in posts[-2]["text"]
    assert "at $0.44 an hour. `podguard cancel id` ends it" in said()


def test_a_gpu_that_idles_while_the_job_prepares_its_data_is_pointed_out(cloud):
    cloud()
    assert supervise_here(FOR_A_WHILE.format("", "pass"), idle_gpu=2).outcome == "succeeded"
    assert said().count("while the job does other work") == 1
    assert attempts("usage")[0]["mean_gpu_percent"] == 0


def test_a_disk_that_fills_up_is_told_of_before_it_is_full(cloud, webhook):
    simulator, (url, posts) = cloud(), webhook
    with small_disk(simulator.world.root / "small", 40):
        simulator.world.root /= "small"
        source = f"""\
import os
room = os.statvfs(".")
open("big", "wb").write(bytes(room.f_bavail * room.f_frsize - 2_000_000)), print("ready")
{wait_for("../go")}os.unlink("big")"""
        process, _ = start_job(source, "--notify", url, "--collect", "nothing")
        assert eventually(lambda: posts)[0]["alert"] == "disk-nearly-full"
        write({"../go": ""})
        assert "nearly full" in process.communicate()[1]
    simulator.world.root = simulator.world.root.parent


def test_use_is_shown_in_ps_and_the_summary_names_a_smaller_card(cloud):
    cloud(gpus=(GpuSpec(A40, 0.5), GpuSpec(RTX_4090, 0.3)), images=WITH_TORCH)
    source = f"""\
import os, time, torch
x = torch.ones(9).cuda()
held, began = torch.empty(250_000_000, device="cuda"), time.monotonic()
print("ready")
while not os.path.exists({str(Path("../go").absolute())!r}) or time.monotonic() < began + 12:
    x + 1, time.sleep(0.01)
"""
    process, run_id = start_job(source, "--gpu", "a40", "--report", "../report.json")
    eventually(lambda: "GPU 96%, 1.3 GB VRAM" in podguard("ps").stdout)
    assert "Running: GPU 96%" in Store().status(run_id)[1]
    assert podguard_json("ps")["runs"][0]["status"] == "running"
    write({"../go": ""})
    errors = process.communicate()[1]
    assert "up to 1.3 GB of VRAM" in errors
    assert f"A smaller card would have done, if perhaps more slowly: the {RTX_4090}" in errors
    (attempt,) = json.loads(Path("../report.json").read_text())["attempts"]
    assert attempt["usage"]["peak_ram_bytes"] > 10**8
    assert len(attempt["machine"]["tflops"]) == 1


def test_an_idle_job_that_does_not_die_is_not_waited_for(cloud, monkeypatch):
    simulator = cloud()
    monkeypatch.setattr("podguard.supervisor.phases.work.GRACE", 0)  # the pod's is still 30 s
    command = "trap '' TERM; echo x > result; sleep 600"
    source = f"import os; os.execlp('sh', 'sh', '-c', {command!r})"
    conclusion = supervise_here(source, "--idle-timeout", "2s", port=3)
    assert (conclusion.outcome, results()) == ("idle", {"result": b"x\n"})
    assert (only_pod(simulator).state, "cannot be killed" in said()) == ("deleted", True)
