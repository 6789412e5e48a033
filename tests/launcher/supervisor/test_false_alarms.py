"""A gate that is wrong, or that has a cure, is no dead end."""

import re

import pytest

import podguard as api
from podguard.providers.sim.scenario import GpuSpec, HostSpec, ImageSpec
from tests.support import write
from tests.support.machines import card, environment
from tests.support.plans import dry_run
from tests.support.rentals import A40, RTX_5090, blames, podguard, run_job

slow = pytest.mark.slow
WITH_TORCH = (ImageSpec(torch="2.4.1+cu124"),)


def hosts(cloud, *faults, **more):
    specs = tuple(HostSpec(fault=fault) for fault in faults)
    return cloud(provider="vast", gpus=(GpuSpec(A40, 0.4, hosts=specs),), **more)


@slow
@pytest.mark.parametrize("fault", ["wrong-results", "bad-memory"], ids=["first", "second gate"])
def test_the_same_kernel_finding_twice_stops_the_renting_and_shows_the_way_past(cloud, fault):
    hosts(cloud, *[fault] * 5)
    done = run_job("print('ran')")
    assert (done.returncode, blames(done)) == (83, ["host", "image"]), done.stderr
    first, second = (
        re.findall(r"(--allow \S+) makes it", each) for each in done.stderr.split("Rented")[1:]
    )
    assert first == second
    again = run_job("print('ran')", *" ".join(second).split())
    assert (again.stdout, blames(again)) == ("ran\n", [None]), again.stderr
    assert "lets this pass" in " ".join(again.report["warnings"])


@slow
@pytest.mark.parametrize("faults", [("bad-memory", "nan-under-load"), ("ecc-under-load",) * 2])
def test_different_faults_or_ecc_errors_are_two_bad_machines(cloud, faults):
    hosts(cloud, *faults, "", images=WITH_TORCH)
    done = run_job("print('ran'); exit()\nimport torch")
    assert (done.stdout, blames(done)) == ("ran\n", ["host", "host", None]), done.stderr


@slow
def test_the_job_gets_the_switch_that_cures_its_all_reduce(cloud):
    hosts(cloud, "broken-nvls", images=WITH_TORCH)
    source = "import os; print(os.environ['NCCL_NVLS_ENABLE']); exit()\nimport torch.distributed"
    done = run_job(source, "--gpu-count", "2")
    assert (done.stdout, blames(done)) == ("0\n", [None]), done.stderr
    assert "but works with NCCL_NVLS_ENABLE=0" in done.stderr
    assert "GB/s through peer access" in done.stderr


@slow
def test_what_is_allowed_rules_no_offer_out(cloud):
    cloud(gpus=(GpuSpec(RTX_5090, 0.5),), images=WITH_TORCH)
    refused = run_job("exit()\nimport torch")
    assert (refused.returncode, "--allow architecture" in refused.stderr) == (80, True), refused
    assert dry_run("job.py", "--allow", "architecture").gpus == [RTX_5090]


@pytest.mark.parametrize("command", [("run", "job.py"), ("check",)])
def test_an_unknown_name_is_refused_with_the_list(cloud, command):
    simulator = cloud()
    write({"job.py": ""})
    done = podguard(*command, "--allow", "matmul")
    assert (done.returncode, simulator.world.pods) == (2, {})
    assert ("'matmul'" in done.stderr, "smoke.matmul" in done.stderr) == (True, True)


def test_check_takes_it_as_an_option_and_as_an_argument(monkeypatch):
    for name, value in card(fault="ecc-under-load").items():
        monkeypatch.setenv(name, value)
    python = environment("env", {})
    options = ([], ["--allow", "smoke.large_matmul"])
    assert [podguard("check", "--python", python, *each).returncode for each in options] == [82, 0]
    assert api.check(python=python, allow="smoke.large_matmul").verdict == "warn"
