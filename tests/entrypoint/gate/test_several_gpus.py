"""A process for each GPU, and what goes wrong between them."""

import re

import pytest

from podguard_entrypoint.gate.facts import Gpu, Needs
from podguard_entrypoint.gate.kernels.runner import Conditions, SmokeTest
from podguard_entrypoint.gate.kernels.steps import Step, StepOutcome
from podguard_entrypoint.gate.kernels.workers import Workers
from podguard_entrypoint.gate.rules.smoke import judge_smoke
from tests.support import parts, run, write
from tests.support.machines import ENTRYPOINT, card, environment, gate

heavy = pytest.mark.heavy
DDP = "import torch.distributed\nfrom torch.nn.parallel import DistributedDataParallel"


def on_two(script=DDP, env=(), **settings):
    write({"job.py": f"exit()\n{script}"})
    return gate("--", parts.cuda_python(), "job.py", env={**card(count=2, **settings), **dict(env)})


def said_of(verdict, step):
    own = (each for each in verdict.json["findings"] if each["check"] == f"smoke.{step}")
    return {each["status"]: f"{each['message']} {each['found']}" for each in own}


@heavy
def test_the_bandwidth_and_the_transport_are_reported():
    verdict = on_two(link_gb_per_s=150)
    assert "at 150 GB/s through peer access" in said_of(verdict, "all_reduce")["pass"]
    assert "variables" not in verdict.json


@heavy
def test_a_hanging_all_reduce_is_cured_for_the_job():
    """one-click-llms 15, pytorch 87363: with ACS on, NCCL hangs and peer copies give zeros."""
    write({"job.py": f"import os; print(os.environ['NCCL_P2P_DISABLE']); exit()\n{DDP}"})
    env = {**card(fault="broken-p2p", count=2), "PODGUARD_STEP_TIMEOUT": "20s"}
    done = run(*ENTRYPOINT, "--", parts.cuda_python(), "job.py", env=env)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
    assert re.search(r"warn +An all-reduce hung, but works with NCCL_P2P_DISABLE=1", done.stderr)
    assert re.search(r"warn +A copy between GPUs gave wrong results", done.stderr)
    assert "through shared memory" in done.stderr


@heavy
@pytest.mark.parametrize(
    ("script", "exit_code"),
    [(DDP, 0), ("import torch\ntorch.nn.DataParallel", 82), ("import torch\nx.to('cuda:1')", 82)],
)
def test_with_our_advice_followed_only_a_job_that_copies_between_gpus_is_refused(script, exit_code):
    verdict = on_two(script, {"NCCL_P2P_DISABLE": "1"}, fault="broken-p2p")
    assert (verdict.exit_code, list(said_of(verdict, "all_reduce"))) == (exit_code, ["pass"])


@heavy
def test_broken_multicast_is_switched_off_and_nccls_own_warning_is_kept():
    verdict = on_two(fault="broken-nvls")
    assert (verdict.exit_code, verdict.json["variables"]) == (0, {"NCCL_NVLS_ENABLE": "0"}), verdict
    assert "nvls.cc:254 NCCL WARN" in said_of(verdict, "all_reduce")["warn"]


@heavy
def test_a_switch_that_only_changes_the_failure_is_kept_and_another_is_added():
    verdict = on_two(env={"PODGUARD_STEP_TIMEOUT": "20s"}, fault="nccl-hang", has_little_shm=True)
    assert verdict.json["variables"] == {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}, verdict


@heavy
def test_a_load_without_room_does_not_spare_the_all_reduce():
    verdict = on_two(errors={"addmm_": "CUDA out of memory"})
    assert (list(said_of(verdict, "large_matmul")), list(said_of(verdict, "all_reduce"))) == (
        ["skipped"],
        ["pass"],
    )


def test_the_gpus_are_tried_again_all_at_once(monkeypatch):
    for name, value in card(count=4, fault="wrong-results").items():
        monkeypatch.setenv(name, value)
    begun, begin = [], Workers.begin
    monkeypatch.setattr(Workers, "begin", lambda *a: (begun.append(len(a[1])), begin(*a)))
    test = SmokeTest.through_driver(Conditions([Gpu("A40", "sm_86")] * 4, 60), with_load=True)
    assert ([each.result for each in test.outcomes()], begun) == (["wrong"] * 4, [4, 4])


@heavy
def test_a_switch_that_the_user_has_set_stays_and_what_none_cures_is_the_hosts():
    own = {"NCCL_NVLS_ENABLE": "1", "NCCL_SHM_DISABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "1"}
    verdict = on_two(env=own, fault="broken-nvls")
    assert (verdict.exit_code, "variables" in verdict.json) == (82, False), verdict


@pytest.mark.parametrize(
    ("error", "blame"),
    [
        ("NCCL error in: NCCLUtils.cpp:93, unhandled cuda error", "host"),
        ("NCCL Error 2: unhandled system error", "host"),
        ("NCCL WARN Bootstrap : no socket interface found", "config"),
    ],
)
def test_whose_an_uncured_all_reduce_is(error, blame):
    (finding,) = judge_smoke([StepOutcome(Step("all_reduce"), "error", error)], Needs())
    assert (finding.status, finding.blame) == ("fail", blame)
    assert "--shm-size" not in finding.fix


@heavy
@pytest.mark.parametrize(("seconds", "status"), [(8, "pass"), (600, "skipped")])
def test_an_nccl_that_is_being_compiled_is_waited_for_and_never_blames_the_host(seconds, status):
    verdict = on_two(env={"PODGUARD_STEP_TIMEOUT": "12s"}, nccl_compile_seconds=seconds)
    assert (verdict.exit_code, list(said_of(verdict, "all_reduce"))) == (0, [status]), verdict


@heavy
def test_a_kernel_that_dies_on_one_of_two_alike_is_the_hosts():
    verdict = on_two(fault="bad-second-gpu")
    assert verdict.exit_code == 82, verdict
    assert "on GPU 1. It passed on another GPU" in said_of(verdict, "matmul")["fail"]


def test_every_gpu_is_loaded_and_a_slow_one_is_named():
    env = card(count=3, name="NVIDIA RTX A5000", last_gpus_speed=0.7)
    verdict = gate("--python", environment("env", {}), env=env)
    assert "on 3 GPUs" in said_of(verdict, "memory")["pass"]
    assert "70% of the memory speed of GPU 0" in verdict.text
