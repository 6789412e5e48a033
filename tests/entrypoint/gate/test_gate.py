"""The gate as a whole process, on simulated cards and under the stand-in with a real CUDA torch."""

import os
import sys
from pathlib import Path

import pytest

from podguard_entrypoint.gate.check import Options, run_gate
from podguard_entrypoint.gate.facts import Gpu, Host, Rental
from podguard_entrypoint.gate.probes.host import HostProbe
from tests.support import binaries, eventually, is_alive, parts, run, write
from tests.support.machines import ENTRYPOINT, card, environment, gate, torch_files

BLACKWELL = {"sm": 120, "name": "NVIDIA GeForce RTX 5090"}
OLD_VISION = {
    "torchvision/__init__.py": "",
    "torchvision/_C.so": binaries.cuda_library("sm_80 sm_90"),
}
MODERN = torch_files("2.9.1+cu129", "sm_80 sm_90 sm_120")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "arguments", "exit_code"),
    [
        ("--sm 61", "", 80),
        ("--cuda 12.4", "", 81),
        ("--fault 999", "", 82),
        ("--sm 89", "", 82),
        ("--sm 89", "--static", 0),
        ("--sm 103", "--static", 0),
    ],
)
def test_real_cuda_torch_on_the_stand_in(options, arguments, exit_code):
    verdict = gate(
        "--python", parts.cuda_python(), *arguments.split(), before=parts.standin(*options.split())
    )
    assert verdict.exit_code == exit_code, verdict
    assert {finding["check"] for finding in verdict.with_status("warn")} <= {"workspace"}


@pytest.mark.heavy
def test_a_healthy_stock_install_passes_every_kernel_on_every_gpu():
    targets = ["sm_80", "sm_90"]
    verdict = gate(
        "--python", parts.cuda_python(), env=card(90, "NVIDIA H100", count=2, targets=targets)
    )
    steps = """elementwise matmul fp16 bf16 outer_product convolution convolution_backward attention
        nvrtc nms large_matmul memory host_copy peer_copy all_reduce"""
    passed = {finding["check"] for finding in verdict.with_status("pass")}
    assert {f"smoke.{step}" for step in steps.split()} <= passed
    assert verdict.exit_code == 0


@pytest.mark.heavy
def test_a_feature_that_the_card_lacks_is_skipped_and_not_passed():
    verdict = gate("--python", parts.cuda_python(), env=card(75, "Tesla T4"))
    assert [finding["check"] for finding in verdict.with_status("skipped")] == ["smoke.bf16"]
    assert verdict.exit_code == 0


def test_a_mismatch_says_what_was_found_what_is_needed_and_what_to_do():
    python = environment("env", torch_files())
    (failure,) = gate("--python", python, env=card(**BLACKWELL)).with_status("fail")
    assert failure["found"] == "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
    assert "sm_120" in failure["needed"]
    assert "A40" in failure["fix"]
    if sys.version_info >= (3, 9):  # no torch for Blackwell runs on an older Python
        assert f"{python} -m pip install torch==2." in failure["fix"]


def test_it_finds_the_python_that_has_torch_when_python3_does_not():
    bare, with_torch = environment("bare", {}), environment("full", torch_files())
    env = {**card(), "PATH": f"{bare.parent}:{with_torch.parent}"}
    done = run(bare.parent / "python3", *ENTRYPOINT[1:], "--static", "--json", env=env)
    assert f'"python": "{with_torch}"' in done.stdout


def test_without_torch_a_ptx_kernel_proves_the_gpu():
    python = environment("env", {})
    assert gate("--python", python, env=card()).json["verdict"] == "pass"
    assert gate("--python", python, env=card(fault="wrong-results")).exit_code == 82
    assert gate("--python", python, "--static", env=card()).exit_code == 89


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("import torch", "warn"),
        ("from torchvision.ops import nms", "fail"),
        ("import helpers", "fail"),
        ("try:\n import torchvision\nexcept ImportError:\n pass", "warn"),
        ("# import torchvision", "warn"),
        ("def main():\n import torchvision\nmain()", "fail"),
        ("def unused():\n import torchvision", "warn"),
    ],
)
def test_an_extension_counts_if_the_job_imports_it(script, verdict):
    write(
        {
            "job.py": script,
            "helpers/__init__.py": "from . import a",
            "helpers/a.py": "import torchvision",
        }
    )
    python = environment("env", {**MODERN, **OLD_VISION})
    outcome = gate("--static", "--", python, "job.py", env=card(**BLACKWELL))
    assert outcome.json["verdict"] == verdict


def test_require_knows_a_library_by_its_distributions_names():
    files = {
        "flash_attn_2_cuda.cpython-311.so": binaries.cuda_library("sm_80 sm_90"),
        "flash_attn/__init__.py": "",
        "flash_attn-2.6.dist-info/RECORD": "flash_attn/a.py,,\nflash_attn_2_cuda.cpython-311.so,,",
        "nvidia/cufft/lib/libcufft.so.12": binaries.cuda_library("sm_75"),
    }
    arguments = ("--python", environment("env", {**MODERN, **files}), "--static")
    assert gate(*arguments, "--require", "flash-attn", env=card(**BLACKWELL)).exit_code == 80
    assert gate(*arguments, "--require", "absent", env=card(**BLACKWELL)).exit_code == 83
    assert gate(*arguments, "--strict", env=card(**BLACKWELL)).exit_code == 80
    assert "cufft" not in gate(*arguments, env=card(**BLACKWELL)).text


def test_a_torch_that_the_job_does_not_use_refuses_no_gpu():
    write({"job.py": "import jax"})
    verdict = gate(
        "--", environment("env", {**torch_files(), "jax.py": ""}), "job.py", env=card(**BLACKWELL)
    )
    assert (verdict.exit_code, verdict.json["verdict"]) == (0, "pass")
    assert "does not seem to use it" in verdict.text


def test_a_rocm_torch_is_read_from_its_bundles():
    library = binaries.elf({".hip_fatbin": binaries.bundle("gfx942 gfx1030") * 2})
    python = environment(
        "env", {**torch_files("2.9.0+rocm6.4", ""), "torch/lib/libtorch_hip.so": library}
    )
    assert gate("--python", python, "--expect-gpu", "MI300X").exit_code == 0
    verdict = gate("--python", python, "--expect-gpu", "RX 6700 XT")
    assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in verdict.text


@pytest.mark.parametrize(
    ("body", "exit_code", "word"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open shared object file')", 83, "libcudnn"),
        ("import ctypes; ctypes.string_at(0)", 83, "SIGSEGV"),
        ("import os; os.abort()", 83, "SIGABRT"),
        ("import time; time.sleep(600)", 82, "hung"),
    ],
)
def test_a_crash_or_hang_is_a_finding_and_leaves_no_process(body, exit_code, word):
    spawn = (
        "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, file=open('pids', 'a'))\n"
    )
    python = environment("env", {**torch_files(), "torch/__init__.py": spawn + body})
    verdict = gate("--python", python, env={**card(), "PODGUARD_STEP_TIMEOUT": "6s"})
    assert verdict.exit_code == exit_code, verdict
    assert word in verdict.text
    pids = Path("pids").read_text().split()
    assert len(pids) == (2 if exit_code == 82 else 1), "a host is tried twice, and only a host"
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [("true", 0), ("exit 3", 84), ("echo no kernel image is available; exit 1", 80)],
)
def test_the_users_own_smoke_command(command, exit_code):
    verdict = gate("--python", environment("env", {}), "--smoke", command, env=card())
    assert verdict.exit_code == exit_code


def test_hidden_gpus_are_the_settings_fault():
    env = {**card(), "CUDA_VISIBLE_DEVICES": ""}
    verdict = gate("--python", environment("env", torch_files()), env=env)
    assert verdict.exit_code == 84
    assert "CUDA_VISIBLE_DEVICES" in verdict.text


def test_a_cpu_only_torch_is_the_images_fault():
    verdict = gate("--python", environment("env", torch_files("2.13.0+cpu", "")), env=card())
    assert verdict.exit_code == 83


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (["--python", "/no/such"], {}),
        (["--on-fail", "explode"], {}),
        (["--expect-gpu", "rtx 9999"], {}),
        (["--unheard-of"], {}),
        (["--allow", "everything"], {}),
        ([], {"PODGUARD_STATIC": "perhaps"}),
        ([], {"PODGUARD_STEP_TIMEOUT": "soon"}),
    ],
)
def test_bad_input_gets_one_line(arguments, env):
    done = run(*ENTRYPOINT, *arguments, env=env)
    assert (done.returncode, done.stderr.count(os.linesep)) == (2, 1), done.stderr


def test_variables_in_front_of_the_command_count():
    command = f"CUDA_FORCE_PTX_JIT=1 {environment('env', torch_files())} -c pass"
    assert gate("--static", "--", "sh", "-c", command, env=card()).exit_code == 84


def test_where_the_python_is_uncertain_the_gpu_is_still_proved():
    python = environment("env", torch_files())
    command = (python, *ENTRYPOINT[1:], "--smoke", "exit 1", "--", "sh", "-lc", "true")
    done = run(*command, env=card(**BLACKWELL))
    assert done.returncode == 84
    assert "through the driver matched" in done.stderr


def test_a_spare_card_refuses_no_machine_of_ones_own(monkeypatch):
    gpus = (Gpu("RX 7900 XTX", "gfx1100"), Gpu("integrated", "gfx1036"))
    monkeypatch.setattr(HostProbe, "result", lambda _: Host(gpus))
    library = binaries.elf({".hip_fatbin": binaries.bundle("gfx1100")})
    python = environment(
        "env", {**torch_files("2.9.0+rocm6.4", ""), "torch/lib/libtorch_hip.so": library}
    )
    options = Options(python=str(python), kernels="none")
    assert run_gate(options).verdict == "warn"
    assert run_gate(options._replace(rental=Rental(2))).blame == "gpu"


@pytest.mark.heavy
def test_a_native_program_needs_the_driver_of_the_cuda_that_it_links_to():
    runtime = parts.cuda_tool("nvcc").parents[1] / "lib" / "libcudart.so.13"
    parts.nvcc("kernel.o", "-c", "-Xcompiler=-fPIC", "-gencode=arch=compute_86,code=sm_86")
    run("g++", "-shared", "kernel.o", runtime, "-o", "libkernel.so")
    arguments = ("--python", environment("env", {}), "--static", "--require", "./libkernel.so")
    exit_codes = [gate(*arguments, env=card(cuda=level)).exit_code for level in ("13.0", "12.8")]
    assert exit_codes == [0, 81]


@pytest.mark.heavy
def test_a_step_that_the_job_does_not_need_may_fail_and_the_rest_go_on():
    write({"broken/torchvision/__init__.py": "", "broken/torchvision/_C.so": "not a library"})
    env = card(count=2)
    env["PYTHONPATH"] += f"{os.pathsep}{Path('broken').absolute()}"
    verdict = gate("--python", parts.cuda_python(), env=env)
    assert "smoke.nms" in [finding["check"] for finding in verdict.with_status("warn")]
    assert "smoke.all_reduce" in [finding["check"] for finding in verdict.with_status("pass")]
    assert verdict.exit_code == 0
