"""Faults met on rented machines that a gate can see. Each names its report."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from podguard_entrypoint.gate.facts import (
    GIB,
    Driver,
    Gpu,
    Health,
    Host,
    Needs,
    Place,
    Rental,
    Workspace,
)
from podguard_entrypoint.gate.kernels.steps import Step, StepOutcome
from podguard_entrypoint.gate.probes import amd
from podguard_entrypoint.gate.probes.workspace import read_workspace
from podguard_entrypoint.gate.report import conclude
from podguard_entrypoint.gate.rules.health import judge_host
from podguard_entrypoint.gate.rules.smoke import judge_smoke
from podguard_entrypoint.gate.rules.workspace import judge_workspace
from tests.support import binaries, write
from tests.support.machines import ENTRYPOINT, card, environment, gate, torch_files

RENTED = {"RUNPOD_POD_ID": "pod", "RUNPOD_GPU_COUNT": "2", "PODGUARD_STEP_TIMEOUT": "12s"}
ROOMY = Place("/workspace", False, 100 * GIB, None)
DOWNLOADS_MODELS = Needs(frozenset({"transformers"}))
PLAIN_TORCH = Needs(opaque=False)


def host_report(*gpus, rental=None, **facts):
    return conclude(judge_host(Host(gpus, **facts), rental, {}))


def smoke_report(name, result, detail="", needs=PLAIN_TORCH):
    outcomes = [StepOutcome(Step("elementwise"), "ok"), StepOutcome(Step(name), result, detail)]
    return conclude(judge_smoke(outcomes, needs))


def advice(workspace, gpus=1):
    findings = judge_workspace(workspace, DOWNLOADS_MODELS, gpus, rented=True)
    return " ".join(f"{finding.status}: {finding.message} {finding.fix}" for finding in findings)


@pytest.mark.parametrize(
    ("fault", "word"),
    [
        pytest.param("unknown-error", "999", id="worker-comfyui-198,Infinitetalk-18"),
        pytest.param("ecc", "ECC", id="ai-toolkit-470"),
        pytest.param("no-memory", "no memory", id="openweights-60"),
        pytest.param("fabric", "fabric manager", id="huggingface_hub-4134,dstack-2348"),
        pytest.param("memory-taken", "someone else", id="a-neighbour"),
        pytest.param("hang", "did not answer", id="a-hanging-driver"),
    ],
)
def test_a_faulty_host_is_blamed(fault, word):
    verdict = gate("--python", environment("env", {}), env={**card(fault=fault, count=2), **RENTED})
    assert verdict.exit_code == 82, verdict
    assert word in verdict.text


def test_fewer_gpus_than_were_rented():
    verdict = gate("--python", environment("env", {}), env={**card(), **RENTED})
    assert "2 GPUs were rented" in verdict.text


def test_the_driver_floor_comes_from_the_installed_torch():
    """comfyui-mcp 118 and 107: the image said CUDA 12.8, but held a torch for 13.0."""
    python = environment("env", torch_files("2.9.1+cu130", "sm_120"))
    assert gate("--python", python, env=card(120, cuda="12.8")).exit_code == 81


def test_a_template_for_the_4090_fails_on_the_5090():
    """a1111-docker 11."""
    arguments = ("--python", environment("env", torch_files()), "--static")
    assert [gate(*arguments, env=card(sm)).exit_code for sm in (89, 120)] == [0, 80]


def test_a_binary_on_the_volume_was_built_for_another_card():
    """llama.cpp 4215."""
    write({"volume/llama-cli": binaries.cuda_library("sm_75")})
    Path("volume/llama-cli").chmod(0o755)
    as_command = gate("--", "volume/llama-cli", env=card(80))
    assert as_command.exit_code == 80
    assert "arch=compute_80,code=sm_80" in as_command.text
    verdict = gate("--python", environment("env", {}), "--require", "./volume", env=card(80))
    assert verdict.exit_code == 80


def test_triton_is_tested_for_a_job_that_uses_it():
    """lorax 237."""
    error = "RuntimeError: Triton Error [CUDA]: device kernel image is invalid"
    assert smoke_report("triton", "error", error, Needs(frozenset({"triton"}))).blame == "driver"


def test_ptx_that_is_too_new_blames_the_driver_and_not_the_model():
    """tenferro-rs 1404."""
    error = "the provided PTX was compiled with an unsupported toolchain"
    report = smoke_report("nvrtc", "error", error, Needs(features=frozenset({"nvrtc"})))
    assert report.blame == "driver"
    assert smoke_report("nvrtc", "error", error).verdict == "warn"


def test_another_cudnn_is_the_images_fault():
    """kohya_ss 1046."""
    error = "cuDNN version incompatibility: PyTorch was compiled  against (8, 7, 0)"
    assert smoke_report("convolution", "error", error, Needs()).blame == "image"
    assert smoke_report("convolution", "error", error).verdict == "warn", "for a job without any"


@pytest.mark.parametrize(
    ("name", "error", "with_a_sound_driver"),
    [
        ("convolution", "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", "image"),
        ("matmul", "CUDA error: CUBLAS_STATUS_INTERNAL_ERROR", "image"),
    ],
)
def test_the_drivers_kernel_tells_a_bad_host_from_a_bad_build(name, error, with_a_sound_driver):
    needs = Needs(features=frozenset({"convolution"}))
    outcomes = (
        StepOutcome(Step(name), "error", error, driver_works=works) for works in (True, False)
    )
    reports = [conclude(judge_smoke([outcome], needs)) for outcome in outcomes]
    assert [report.blame for report in reports] == [with_a_sound_driver, "host"]


def test_a_torch_whose_cudnn_does_not_start_is_not_the_hosts_fault():
    error = "raise RuntimeError('cuDNN error: CUDNN_STATUS_NOT_INITIALIZED')"
    python = environment("env", {**torch_files(), "torch/__init__.py": error})
    verdict = gate("--python", python, env=card())
    assert verdict.exit_code == 83, verdict
    assert "needs only the driver does run" in verdict.text


@pytest.mark.parametrize(
    ("used", "rental", "used_here", "status"),
    [
        (7, Rental(fresh=False), False, "warn"),
        (20, Rental(fresh=False), True, "warn"),
        (20, Rental(fresh=False), False, "fail"),
        (7, Rental(), False, "fail"),
        (7, Rental(), True, "warn"),
    ],
)
def test_memory_that_the_users_own_notebook_may_hold_only_warns(used, rental, used_here, status):
    gpu = Gpu("L4", "sm_89", memory=24 * GIB, health=Health(used_memory=used * GIB))
    assert host_report(gpu, rental=rental, used_here=used_here).findings[-1].status == status


def test_a_probe_that_dies_before_it_reaches_the_driver_blames_nobody():
    write({"broken/ctypes.py": "raise ImportError('no libffi')"})
    path = os.pathsep.join([os.path.abspath("broken"), os.environ["PYTHONPATH"]])
    done = subprocess.run(
        [*ENTRYPOINT, "--json"], env={**os.environ, "PYTHONPATH": path}, capture_output=True
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["blame"]) == (1, "fail", None)
    assert "no libffi" in report["findings"][0]["found"]


def test_a_compat_library_on_a_geforce_is_named():
    """vllm 4940."""
    driver = Driver((12, 4), "525.147.05", "/usr/local/cuda/compat/libcuda.so.550")
    report = host_report(error=804, driver=driver)
    assert report.blame == "driver"
    assert "/compat/" in report.findings[0].found
    assert host_report(error=803, driver=driver).blame == "config"
    assert host_report(error=803).blame == "host"


def test_an_amd_card_whose_memory_is_taken():
    """vllm-project/router 265. The second card belongs to another container."""
    node, device = "sys/class/kfd/kfd/topology/nodes", "sys/class/drm/renderD128/device"
    write(
        {
            f"{node}/0/properties": "gfx_target_version 0\n",
            f"{node}/1/properties": "gfx_target_version 90402\ndrm_render_minor 128\n",
            f"{node}/2/properties": "gfx_target_version 90010\ndrm_render_minor 129\n",
            f"{device}/mem_info_vram_total": str(192 * GIB),
            f"{device}/mem_info_vram_used": str(179 * GIB),
            **dict.fromkeys(("dev/kfd", "dev/dri/renderD128"), ""),
        }
    )
    (gpu,) = amd.find_gpus({}, ".")
    assert (gpu.arch, host_report(gpu).blame) == ("gfx942", "host")
    write({"dev/dri/renderD129": ""})
    assert [gpu.arch for gpu in amd.find_gpus({"HIP_VISIBLE_DEVICES": "1"}, ".")] == ["gfx90a"]


@pytest.mark.parametrize(
    ("gpu", "status"),
    [
        ({"health": Health()}, "pass"),
        ({"memory": 45 * GIB}, "pass"),
        ({"memory": 24 * GIB, "mig": True}, "fail"),
        ({"health": Health(remap_failed=True)}, "fail"),
        ({"health": Health(remap_pending=True)}, "warn"),
        ({"health": Health(recovery_action=1)}, "fail"),
        ({"health": Health(throttle_reasons=0x80)}, "warn"),
        ({"health": Health(fault=15)}, "fail"),
        ({"health": Health(used_memory=GIB)}, "pass"),
    ],
)
def test_health_signals(gpu, status):
    report = host_report(Gpu("A40", "sm_86", **{"memory": 48 * GIB, **gpu}), rental=Rental(1, 48))
    assert report.findings[-1].status == status


def test_a_cache_on_the_container_disk():
    """axolotl 216."""
    write({"proc/mounts": f"overlay / overlay rw 0 0\nmfs {os.getcwd()} fuse rw 0 0\n"})
    assert "Set HF_HOME" in advice(read_workspace({}, "."))
    assert "dies with the pod" not in advice(read_workspace({"HF_HOME": os.getcwd()}, "."))


def test_too_little_room_for_a_model():
    """servereless-runpod-ggml 1."""
    assert "only 5.0 GiB free" in advice(Workspace(ROOMY, ROOMY._replace(free=5 * GIB)))


def test_an_absurd_amount_of_free_space_is_put_to_the_test(monkeypatch):
    def over_quota(_):
        raise OSError(122, "Disk quota exceeded")

    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((1, 1, *[466_126 * 10**9] * 8)))
    monkeypatch.setattr(os, "fsync", over_quota)
    assert "Disk quota exceeded" in advice(read_workspace({}))
    assert os.listdir() == []


def test_the_memory_limit_is_the_cgroups():
    """ComfyUI 15788."""
    write(
        {"proc/meminfo": f"MemTotal: {754 << 20} kB\n", "sys/fs/cgroup/memory.max": str(90 * GIB)}
    )
    assert "may use 90 GiB" in advice(read_workspace({}, "."))


def test_a_small_dev_shm():
    """workbench-app-devcontainers 444."""
    assert "--shm-size" in advice(Workspace(ROOMY, ROOMY, shared_memory=64 << 20))
    assert advice(Workspace(ROOMY, ROOMY, shared_memory=8 * GIB)) == ""


def test_an_accelerate_config_for_more_gpus():
    write({"hf/accelerate/default_config.yaml": "num_machines: 2\r\nnum_processes: 8\r\n"})
    workspace = read_workspace({"HF_HOME": "hf"})
    assert "starts 4 processes" in advice(workspace, gpus=2)
    assert "processes" not in advice(workspace, gpus=4)
