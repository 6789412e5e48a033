"""The gate on a real card. `make test-gpu` runs these and prints their timings.

They need only torch and pytest, so that they start on a machine without a network.
"""

import importlib.util
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from podguard_entrypoint.child import Child
from podguard_entrypoint.gate.check import Options, run_gate
from podguard_entrypoint.gate.probes.host import HostProbe
from podguard_entrypoint.gate.rules.health import tflops_in
from podguard_entrypoint.gate.tables import packages
from podguard_entrypoint.gate.targets import capability
from tests.support import ROOT, driver_answers, parts, run, write
from tests.support.machines import environment, gate

pytestmark = pytest.mark.gpu

PYTHON = ["--python", sys.executable]
RECORDINGS = ROOT / os.environ.get("TEST_RECORDINGS", "tests/cases/drivers")
PROGRAM = """
#include <cstdio>
__global__ void kernel() {}
int main() { kernel<<<1, 1>>>(); int e = cudaGetLastError(); printf("%d", e); return e != 0; }
"""


@pytest.fixture
def gpu():
    gpus = HostProbe(60).result().gpus
    if not gpus:
        (pytest.fail if os.environ.get("TEST_NEEDS_GPU") else pytest.skip)("needs a GPU")
    return gpus[0]


def timed(title, *arguments):
    began = time.monotonic()
    verdict = gate(*arguments)
    print(f"\n{title}: {verdict.json['verdict']} in {time.monotonic() - began:.2f} s")
    print(*(f"  {f['status']}: {f['message']}" for f in verdict.json["findings"]), sep="\n")
    return verdict


def test_the_drivers_answers_are_written_out_and_can_be_replayed(gpu):
    done = run(sys.executable, "-m", driver_answers.__name__, cwd=ROOT)
    recording = json.loads(done.stdout)
    name = re.sub(r"[^a-z0-9.]+", "-", f"{gpu.name} {recording['facts']['version']}".lower())
    RECORDINGS.mkdir(parents=True, exist_ok=True)
    Path(RECORDINGS, f"{name}.json").write_text(done.stdout)
    print(f"\n{len(recording['calls'])} answers are in {RECORDINGS / name}.json")
    assert driver_answers.replay(recording) == recording["facts"]
    assert recording["facts"]["gpus"][0]["arch"] == gpu.arch


def test_the_whole_gate_passes(gpu):
    verdict = timed("With torch", *PYTHON)
    assert verdict.exit_code == 0, "set PYTHON to one whose torch suits this GPU"
    assert [f for f in verdict.with_status("warn") if f["check"].startswith("smoke")] == []
    assert timed("Static", *PYTHON, "--static").exit_code == 0


def test_the_card_is_timed_and_its_use_is_read(gpu):
    report = run_gate(Options(python=sys.executable, timed=True))
    with Child.of_module("gate.probes.nvml", {"uuids": [gpu.uuid], "interval": 1}) as reader:
        (use,) = reader.receive(60)["gpus"]
    print(f"\n{tflops_in(report.findings)} TFLOPS; {gpu.health}; {use}")
    assert 0 < tflops_in(report.findings)[0] < 10_000, "more would mean that it timed only launches"
    assert gpu.mig or 0 <= use["percent"] <= 100


def test_a_ptx_kernel_runs_through_the_driver(gpu):
    verdict = timed("Without torch", "--python", environment("env", {}))
    assert "smoke.ptx" in [finding["check"] for finding in verdict.with_status("pass")]


@pytest.mark.parametrize("name", [each.name for each in packages.known() if each.has_a_step])
def test_each_package_that_is_installed_computes_on_the_card(gpu, name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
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
