"""--provider slurm against a real Slurm, through its login host, as a user who is not root."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from podguard import providers
from podguard.model.offer import Endpoint
from podguard.model.store import Store
from podguard.providers.machines.link import link_to
from tests.support import conformance, eventually, write
from tests.support.parts import part
from tests.support.rentals import (
    blames,
    kill_the_launcher,
    podguard,
    podguard_json,
    results,
    run_job,
    start,
    start_job,
)

pytestmark = pytest.mark.slow

SLURM = ("--provider", "slurm", "--host", "login")
GOOD, BAD = {}, {"fault": "wrong-results"}
WHERE = "import socket; print(socket.gethostname()); open('result', 'w').write('done')"
SAVES = """\
import os, socket, time
if os.path.exists("state"):
    raise SystemExit(print("resumed from", open("state").read()))
with open("state", "w") as file: file.write("step 1")
time.sleep(8), print("ready"), time.sleep(600)
"""
TRAINS = """\
import os, socket, sys, time
import torch
from torch.nn.parallel import DistributedDataParallel

torch.cuda.set_device(gpu := int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
torch.manual_seed(0)
model, first = torch.nn.Linear(4, 1).to(gpu), 0
if os.path.exists("snapshot.pt"):
    first, weights = torch.load("snapshot.pt")
    model.load_state_dict(weights)
model = DistributedDataParallel(model, device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
sys.stdout.write(f"rank {rank} of {ranks} on {socket.gethostname()} from {first}\\n")
for step in range(first, 6):
    if os.environ.get("FAILS") == socket.gethostname() and step == 2:
        exec(os.environ["HOW"])
    optimizer.zero_grad()
    model(torch.full((2, 4), rank + step + 1.0).to(gpu)).square().mean().backward()
    optimizer.step()
    if rank == 0:
        torch.save((step + 1, model.module.state_dict()), "snapshot.pt")
    if step == 3 and not first:
        time.sleep(float(os.environ.get("PAUSE", 0)))
with open(f"weights-{rank}", "w") as file:
    print(model.module.weight.tolist(), file=file)
torch.distributed.destroy_process_group()
"""


def train(*options):
    write({"train.py": TRAINS})
    arguments = (*SLURM, "--nodes", "2", "--report", "../report.json", *options)
    done = podguard("run", *arguments, "--", "torchrun", "train.py")
    done.report = json.loads(Path("../report.json").read_text())
    return done


def jobs(login, states="all"):
    return login.run("squeue", "-h", "-t", states, "-o%j").stdout.split()


def occupy(login, *options):
    submitted = login.run("sbatch", "--parsable", "-o/dev/null", "--wrap=sleep 600", *options)
    eventually(lambda: "wrap" in jobs(login, "running"))
    return submitted.stdout.strip()


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_conformance(network, check):
    network.start_slurm(GOOD, GOOD, torch=False)
    link_to.cache_clear()
    check(providers.connect(Endpoint("slurm", "login")), "")


def test_a_job_runs_on_a_node_with_the_users_options_as_text(network):
    login, (node,) = network.start_slurm(GOOD, torch=False, gpus=2)
    comment = "it's $(touch ~/ran); a b"
    shows = "print(env['CUDA_VISIBLE_DEVICES'], 'SLURM_NTASKS' in env)"
    job = f"{WHERE}\nfrom os import environ as env; {shows}"
    done = run_job(
        job, *SLURM, f"--sbatch=--comment={comment}", "--sbatch", "-t 7", "--min-cpus", "3"
    )
    assert (done.stdout, results()) == ("n1\n0 False\n", {"result": b"done"}), done.stderr
    assert login.run("squeue", "-h", "-tall", "-o%k|%l|%c").stdout == f"{comment}|7:00|3\n"
    assert (jobs(login, "pending,running"), (login.home / "ran").exists()) == ([], False)
    eventually(lambda: login.processes() == node.processes() == [])


def test_a_queue_is_not_a_slow_boot(network):
    login, _ = network.start_slurm(GOOD, torch=False)
    rival = occupy(login, "--gres=gpu:1")
    write({"job.py": WHERE})
    process = start("job.py", *SLURM, "--boot-timeout", "30s")
    (run,) = eventually(Store().all)
    eventually(lambda: "Resources" in Store().status(run.id)[1])
    (run,) = Store().all()
    eventually(lambda: time.time() > run.attempts[0].lease.began + 32)
    login.run("scancel", rival)
    assert (process.communicate()[0], len(jobs(login))) == ("n1\n", 2)


def test_a_wait_that_is_over_takes_the_job_out_of_the_queue(network):
    login, _ = network.start_slurm(GOOD, torch=False)
    occupy(login, "--gres=gpu:1")
    done = run_job(WHERE, *SLURM, "--wait", "2s")
    assert (done.report["outcome"], jobs(login, "pending")) == ("no-pod", [])


@pytest.mark.parametrize(
    "loss",
    [
        'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1',
        "kill -9 $PPID",
    ],
)
def test_a_submission_whose_answer_is_lost_is_found_and_not_sent_again(network, loss):
    login, _ = network.start_slurm(GOOD, torch=False)
    sbatch = login.python.with_name("sbatch")
    real = 'case "$*" in *--test-only*) exec /usr/bin/sbatch "$@";; esac; /usr/bin/sbatch "$@"'
    sbatch.write_text(f"#!/bin/sh\n{real} >/dev/null; {loss}\n"), sbatch.chmod(0o755)
    done = run_job(WHERE, *SLURM)
    assert "looking for the pod by its name" in done.stderr
    assert (done.stdout, len(jobs(login))) == ("n1\n", 1)


def test_a_node_that_fails_the_gate_is_excluded(network):
    network.start_slurm(BAD, {"cuda": "11.8"}, GOOD)
    done = run_job(f"import torch; {WHERE}", *SLURM)
    assert (done.stdout, blames(done)) == ("n3\n", ["host", "driver", None]), done.stderr
    assert "Submitting again, without n1, n2." in done.stderr


def test_a_cluster_of_faulty_nodes_is_given_up(network):
    login, _ = network.start_slurm({"fault": "ecc"}, torch=False)
    done = run_job(WHERE, *SLURM)
    assert (done.returncode, len(jobs(login))) == (82, 1), done.stderr


def test_a_job_that_is_pre_empted_resumes_and_uses_up_no_attempt(network):
    login, _ = network.start_slurm(GOOD, torch=False)
    process, run_id = start_job(SAVES, *SLURM, "--checkpoint-dir", "state", "--max-attempts", "1")
    login.run("sbatch", "-o/dev/null", "--wrap=sleep 2", "--gres=gpu:1", "--partition=urgent")
    output, errors = process.communicate()
    assert (output, process.returncode) == ("resumed from step 1\n", 0), errors
    assert [each.reason for each in Store().find(run_id).attempts] == ["interrupted", "finished"]


def test_a_time_limit_before_the_timeout_is_named_at_the_start_and_by_extend(network):
    network.start_slurm(GOOD, torch=False)
    process, run_id = start_job("import time; print('ready'); time.sleep(600)", *SLURM)
    extended = podguard("extend", run_id, "--timeout", "30h").stdout
    podguard("cancel", run_id)
    assert "The job has n1 for 1h. That ends it before --timeout" in process.communicate()[1]
    assert "but its allocation ends in 59m" in extended


@pytest.mark.parametrize(
    ("source", "command", "warns"),
    [
        (TRAINS, "python", True),
        (TRAINS, "torchrun", False),
        ("import os; os.environ['NODE_RANK']", "python", False),
    ],
    ids=["alone", "with a launcher", "by itself"],
)
def test_a_command_that_does_not_join_its_nodes_gets_a_warning(network, source, command, warns):
    network.start_slurm(GOOD, GOOD)
    write({"job.py": source})
    done = podguard("run", *SLURM, "--nodes", "2", "--dry-run", "--", command, "job.py")
    assert (done.returncode, "runs the command alone" in done.stdout) == (0, warns)


def test_scancel_ends_the_run_and_its_results_come_home(network):
    login, _ = network.start_slurm(GOOD, torch=False)
    process, run_id = start_job(SAVES, *SLURM, "--checkpoint-dir", "state")
    login.run("scancel", "--me")
    errors = process.communicate()[1]
    assert (Store().find(run_id).conclusion.outcome, len(jobs(login))) == ("cancelled", 1), errors
    assert results() == {"state": b"step 1"}


def test_a_job_that_is_cancelled_in_the_queue_is_not_submitted_again(network):
    login, _ = network.start_slurm(GOOD, torch=False)
    occupy(login, "--gres=gpu:1")
    write({"job.py": WHERE})
    process = start("job.py", *SLURM)
    eventually(lambda: jobs(login, "pending"))
    login.run("scancel", "--me", "--state=pending")
    errors = process.communicate()[1]
    assert (Store().all()[0].conclusion.outcome, len(jobs(login))) == ("cancelled", 2), errors


@pytest.mark.parametrize(("timeout", "allocations"), [("20s", 1), ("1h", 2)])
def test_a_batchs_next_job_takes_an_allocation_only_if_it_has_time(network, timeout, allocations):
    login, _ = network.start_slurm(GOOD, torch=False)
    options = ("--each", "n=1,2", "--env", "N={n}", "--timeout", timeout, "--sbatch=--time=2")
    done = run_job("import time; time.sleep(13)", *SLURM, *options)
    assert (done.returncode, len(jobs(login))) == (0, allocations), done.stderr


def test_another_login_host_leaves_a_resumed_run_on_slurm(network):
    network.start_slurm(GOOD, torch=False)
    first = run_job("open('state', 'w').write('x')", *SLURM, "--checkpoint-dir", "state").report[
        "id"
    ]
    plan = podguard_json("run", "--resume", first, "--host", "n1", "--dry-run")
    assert plan["provider"] == "slurm"


def test_results_survive_the_allocation(network):
    login, _ = network.start_slurm(GOOD, torch=False)
    job = f"import time; print('ready'); time.sleep(4); {WHERE}"
    process, run_id = start_job(job, *SLURM, "--linger", "1s")
    kill_the_launcher(process, run_id)
    eventually(lambda: jobs(login, "running,completing") == [])
    assert podguard("attach", run_id).returncode == 0
    assert (results(), len(jobs(login))) == ({"result": b"done"}, 1)


def test_large_files_of_any_bytes_pass_through_srun(network):
    network.start_slurm(GOOD, torch=False)
    data = os.urandom(20_000_000) + bytes(1_000_000) + b"\r\n" * 1000
    write({"in.bin": data})
    done = run_job("import shutil; shutil.copy('in.bin', 'out.bin')", *SLURM)
    assert results() == {"out.bin": data}, done.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--nodes", "3"), "can never meet this request"),
        (("--gpu-count", "2"), "can never meet this request"),
        (("--sbatch=--partition=none",), "can never meet this request: invalid partition"),
        (("--sbatch=--no-such-option",), "unrecognized option"),
        (("--sbatch=--array=1-9",), "--sbatch cannot take --array"),
        (("--image", "python:3.12"), "--image cannot be used on Slurm"),
    ],
)
def test_a_request_that_can_never_be_met_gets_one_line(network, options, words):
    login, _ = network.start_slurm(GOOD, GOOD, torch=False)
    done = run_job(WHERE, *SLURM, *options)
    (line,) = done.stderr.splitlines()
    assert (words in line, jobs(login)) == (True, []), line


def test_a_job_that_slurm_takes_and_would_never_start_is_withdrawn(network):
    login, _ = network.start_slurm(GOOD, torch=False)
    done = run_job(WHERE, *SLURM, "--sbatch=--time=2:00:00")
    assert "Slurm would never start job" in done.report["message"]
    assert (done.returncode, len(jobs(login)), jobs(login, "pending")) == (84, 1, [])


def test_ddp_spans_two_nodes_after_a_bad_third_and_resumes_after_its_time_limit(network):
    network.start_slurm(GOOD, BAD, GOOD)
    whole = train("--sbatch=--exclude=n2")
    expected = results()
    assert (whole.returncode, expected["weights-0"]) == (0, expected["weights-1"]), whole.stderr
    subprocess.run(["rm", "-r", "outputs"], check=True)

    done = train("--checkpoint-dir", "snapshot.pt", "--sbatch=--time=2", "--env", "PAUSE=600")
    reasons = [attempt["reason"] for attempt in done.report["attempts"]]
    assert reasons == ["rejected", "interrupted", "finished"], done.stderr
    assert "On node n2: " in done.stderr and "Submitting again, without n2." in done.stderr
    assert re.search(
        r"across 2 nodes and 2 GPUs matched the CPU, at \S+ GB/s through TCP", done.stderr
    )
    assert sorted(re.findall("rank .*", done.stdout)) == [
        *("rank 0 of 2 on n1 from 0", "rank 0 of 2 on n1 from 4"),
        *("rank 1 of 2 on n3 from 0", "rank 1 of 2 on n3 from 4"),
    ]
    assert results()["weights-1"] == expected["weights-1"]


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_when_one_rank_fails_all_end_and_its_error_is_shown(network, node):
    _, nodes = network.start_slurm(GOOD, GOOD)
    # Its sockets close long before it exits, so that the node which has only lost it is first.
    how = "os.closerange(3, 999); os.execvp('sh', ['sh', '-c', 'sleep 8; python -c 1/0'])"
    done = train("--env", f"FAILS={node}", "--env", f"HOW={how}")
    shown = done.stderr.partition(f"podguard: node {node} failed first, with exit code 1.")[2]
    assert ("ZeroDivisionError" in shown, done.returncode, blames(done)) == (True, 1, [None])
    eventually(lambda: not any(each.processes() for each in nodes))


def test_a_node_whose_gpu_breaks_under_the_job_is_blamed_and_excluded(network):
    network.start_slurm(GOOD, GOOD, GOOD)
    how = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    done = train("--env", "FAILS=n2", "--env", f"HOW={how}")
    assert (blames(done), done.returncode) == (["host", None], 0), done.stderr
    assert "Submitting again, without n2." in done.stderr


def test_setup_runs_once_and_a_cancellation_reaches_every_node(network):
    network.start_slurm(GOOD, GOOD, torch=False, gpus=2)
    job = """\
import json, os, signal, socket, sys, time
names = ("NODE_RANK", "PET_NNODES", "PET_NPROC_PER_NODE", "MASTER_ADDR")
names += ("LOCAL_RANK", "SLURM_NTASKS")
def save(*_):
    sys.exit(json.dump([*map(os.environ.get, names)], open(socket.gethostname(), "w")))
signal.signal(signal.SIGTERM, save)
os.write(1, b"ready\\n"), time.sleep(600)
"""
    options = (
        "--nodes",
        "2",
        "--gpu-count",
        "2",
        "--setup",
        "hostname >> set-up",
        "--collect",
        ".",
    )
    process, run_id = start_job(job, *SLURM, *options)
    assert process.stdout.readline() == "ready\n"
    podguard("cancel", run_id), process.communicate()
    found = results()
    assert found["set-up"] == b"n1\n"
    assert json.loads(found["n1"]) == ["0", "2", "2", "n1", None, None]
    assert json.loads(found["n2"]) == ["1", "2", "2", "n1", None, None]


LAUNCHERS = {
    "accelerate": (
        "from accelerate import PartialState; state = PartialState(); state.wait_for_everyone()\n"
        "open(f'rank-{state.process_index}-of-{state.num_processes}', 'w')",
        ("accelerate", "launch", "job.py"),
    ),
    "lightning": (
        "import lightning, os\n"
        "nodes = int(os.environ['NUM_NODES'])\n"
        "fabric = lightning.Fabric(accelerator='cpu', strategy='ddp', num_nodes=nodes)\n"
        "fabric.launch(), fabric.barrier()\n"
        "open(f'rank-{fabric.global_rank}-of-{fabric.world_size}', 'w')",
        ("python", "job.py"),
    ),
}


@pytest.mark.project
@pytest.mark.parametrize("name", LAUNCHERS)
def test_other_launchers_get_what_they_expect(network, monkeypatch, name):
    wheels = part("project-wheels")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    network.start_slurm(GOOD, GOOD, env=env, binds=[wheels])
    source, command = LAUNCHERS[name]
    write({"job.py": source, "requirements.txt": name})
    for variable, value in env.items():
        monkeypatch.setenv(variable, value)
    done = podguard("run", *SLURM, "--nodes", "2", "--timeout", "3m", "--", *command)
    assert results().keys() == {"rank-0-of-2", "rank-1-of-2"}, done.stderr
