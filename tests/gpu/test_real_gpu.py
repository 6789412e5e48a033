"""The gate on a real card. `make test-gpu` runs these and prints their timings.

They need only torch and pytest: no network, and no `make`. From the project's folder:

    TEST_NEEDS_GPU=1 python3 -m pytest -q -s tests/gpu
"""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import sys
import time

import pytest

from podguard_entrypoint.agent.spinning import Spin
from podguard_entrypoint.child import Child
from podguard_entrypoint.gate.check import Options, run_gate
from podguard_entrypoint.gate.facts import Rental
from podguard_entrypoint.gate.kernels import nccl
from podguard_entrypoint.gate.kernels.steps import UNDER_LOAD, Setting, Step
from podguard_entrypoint.gate.kernels.workers import Patience, Workers
from podguard_entrypoint.gate.probes import command as commands
from podguard_entrypoint.gate.probes.software import SoftwareProbe
from podguard_entrypoint.gate.report import Finding, render, render_finding
from podguard_entrypoint.gate.rules import libraries
from podguard_entrypoint.gate.rules.speed import tflops_in
from podguard_entrypoint.gate.tables import packages
from podguard_entrypoint.gate.tables.gpus import figures_of
from podguard_entrypoint.gate.targets import capability
from tests.support import ROOT, driver_answers, parts, run, write
from tests.support.machines import all_gpus, environment, gate

pytestmark = pytest.mark.gpu

PYTHON = ["--python", sys.executable]
RECORDINGS = os.environ.get("TEST_RECORDINGS") and ROOT / os.environ["TEST_RECORDINGS"]
LOADED = {"smoke.large_matmul", "smoke.memory", "smoke.host_copy"}
PROGRAM = """
#include <cstdio>
__global__ void kernel() {}
int main() { kernel<<<1, 1>>>(); int e = cudaGetLastError(); printf("%d", e); return e != 0; }
"""


def timed(title, *arguments):
    began = time.monotonic()
    verdict = gate(*arguments)
    print(f"\n{title}: {verdict.json['verdict']} in {time.monotonic() - began:.2f} s")
    print(*(render_finding(Finding(**each)) for each in verdict.json["findings"]), sep="\n")
    return verdict


def test_the_drivers_answers_are_written_out_and_can_be_replayed(gpu, tmp_path):
    done = run(sys.executable, "-m", driver_answers.__name__, cwd=ROOT)
    recording = json.loads(done.stdout)
    name = re.sub(r"[^a-z0-9.]+", "-", f"{gpu.name} {recording['facts']['version']}".lower())
    path = (RECORDINGS or tmp_path) / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(done.stdout)
    print(f"\n{len(recording['calls'])} answers are in {path}; they belong in tests/cases/drivers")
    assert driver_answers.replay(recording) == recording["facts"]
    assert recording["facts"]["gpus"][0]["arch"] == gpu.arch


def test_the_whole_gate_passes(gpu):
    verdict = timed("With torch", *PYTHON)
    assert verdict.exit_code == 0, "set PYTHON to one whose torch suits this GPU"
    assert [f for f in verdict.with_status("warn") if f["check"].startswith("smoke")] == []
    assert {finding["check"] for finding in verdict.with_status("pass")} >= LOADED
    assert timed("Static", *PYTHON, "--static").exit_code == 0


@pytest.mark.parametrize("through", ["torch", "the driver"])
def test_a_rented_card_passes_under_the_full_load(gpu, through):
    """This takes most of the free memory for a moment, as on a rented pod."""
    python = sys.executable if through == "torch" else str(environment("env", {}))
    began = time.monotonic()
    report = run_gate(Options(python=python, rental=Rental()))
    print(f"\nRented, through {through}, in {time.monotonic() - began:.2f} s:\n{render(report)}")
    assert {each.check for each in report.findings if each.status == "pass"} >= LOADED
    assert (report.exit_code, [each for each in report.findings if each.is_poor]) == (0, [])
    most = 1.5 * figures_of(gpu.name).tflops or 10_000
    assert all(0 < each < most for each in tflops_in(report.findings)), "were only launches timed?"


def test_each_step_of_the_load_is_short_and_nccl_works_from_our_worker(gpu):
    """With one GPU the gate leaves the all-reduce out, so here it has a single rank."""
    workers = Workers("torch_kernels", sys.executable, Setting(1, is_shared=False))
    seconds = {}
    with contextlib.closing(workers):
        for name in ("import_torch", "elementwise", "fp16", *UNDER_LOAD, "all_reduce"):
            steps = [Step(name, 0, os.getcwd() if name == "all_reduce" else "")]
            workers.begin(steps, {})
            (outcome,) = workers.outcomes(steps, Patience(240, 600))
            print(f"\n{name}: {outcome.seconds:.2f} s, {outcome.figures}", end="")
            assert not outcome.failed, nccl.with_the_log(outcome, ".").detail
            seconds[name] = outcome.seconds
    print(f"\nThe load took {sum(seconds[name] for name in UNDER_LOAD):.2f} s, and should take 3")


def test_several_gpus_reach_each_other(gpu):
    if len(all_gpus()) < 2:
        pytest.skip("needs a GPU more")
    passed = {each["check"]: each for each in timed("Between GPUs", *PYTHON).with_status("pass")}
    assert " GB/s through " in passed["smoke.all_reduce"]["message"]
    assert "smoke.peer_copy" in passed


@pytest.mark.parametrize("work", ["matmul", "spin"])
def test_nvml_tells_a_spinning_kernel_from_one_that_works(gpu, work):
    if gpu.mig or gpu.arch.startswith("gfx"):
        pytest.skip("needs a GPU that NVML describes")
    step = {"matmul": "a @ a", "spin": "torch.cuda._sleep(10**9)"}[work]
    code = f"""import torch
a = torch.randn(8192, 8192, device="cuda").half()
print("{{}}", flush=True)
while True: {step}; torch.cuda.synchronize()"""
    with Child([sys.executable, "-c", code]) as job:
        assert job.receive(240) == {}, job.last_output()
        with Child.of_module("gate.probes.nvml", {"uuids": [gpu.uuid], "interval": 2}) as reader:
            samples = [reader.receive(60)["gpus"] for _ in range(5)][2:]
    print(f"\nUnder a {work}: {samples}")
    spin = Spin()
    assert [spin.goes_on(gpus, (), (), 2) for gpus in samples][-1] == (work == "spin")


def test_a_ptx_kernel_runs_through_the_driver(gpu):
    verdict = timed("Without torch", "--python", environment("env", {}))
    assert {finding["check"] for finding in verdict.with_status("pass")} >= {"smoke.ptx", *LOADED}


@pytest.mark.parametrize("name", [each.name for each in packages.known() if each.has_a_step])
def test_each_package_that_is_installed_computes_on_the_card(gpu, name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    software = SoftwareProbe(commands.understand(()), sys.executable, [name])
    software.scan_extensions()
    if packages.named(name).is_framework and name not in libraries.by_package(software.build):
        pytest.skip(f"this build of {name} has no GPU code")
    write({"job.py": f"exit()\nimport {name}"})
    verdict = timed(f"Through {name}", "--", sys.executable, "job.py")
    assert f"smoke.{name}" in [finding["check"] for finding in verdict.with_status("pass")]


def test_a_triton_kernel_runs(gpu):
    if not importlib.util.find_spec("triton"):
        pytest.skip("triton is not installed")
    verdict = timed("Through Triton", *PYTHON, "--require", "triton")
    assert "smoke.triton" in [finding["check"] for finding in verdict.with_status("pass")]


@pytest.mark.parametrize("fits", [True, False])
def test_the_verdict_on_a_binary_is_what_the_card_does_with_it(gpu, fits):
    nvcc = shutil.which("nvcc") or parts.cuda_tool("nvcc")
    number = gpu.arch[3:] if fits else "80" if capability(gpu.arch)[0] != 8 else "90"
    write({"program.cu": PROGRAM})
    run(nvcc, "program.cu", "-o", "program", f"-gencode=arch=compute_{number},code=sm_{number}")
    verdict = timed(f"A binary for sm_{number}", "--", "./program")
    assert (verdict.exit_code, run("./program").stdout) == ((0, "0") if fits else (80, "209"))
