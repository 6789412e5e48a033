"""The gate on the real wheels of GPU packages."""

import shutil

import pytest

from tests.support import cases, parts, write
from tests.support.machines import environment, gate
from tests.support.packages import assembled, card_named

pytestmark = pytest.mark.heavy

ONLY_IMPORTED = {f"{name}/__init__.py": "" for name in ("flax", "keras", "transformers")}


JAX = ["jax==0.10.2", "jax-cuda12-plugin==0.10.2", "jax-cuda12-pjrt==0.10.2"]
WITH_TORCH = ["cuda-torch", "frameworks"]


def judged(python, script, gpu, *arguments, **settings):
    write({"job.py": f"exit()\n{script}"})  # which the gate reads whole
    command = ("--", python, "job.py") if script else ("--python", python)
    return gate(*arguments, *command, env=card_named(gpu, **settings))


def doubts(verdict):
    found = verdict.with_status("warn") + verdict.with_status("fail")
    return [finding["message"] for finding in found if finding["check"] != "workspace"]


@pytest.mark.parametrize("case", cases("packages"), ids=lambda case: case["packages"][0])
def test_packages_from_the_field(case):
    python = assembled(case["packages"], case["torch"], case["libraries"], files=ONLY_IMPORTED)

    def on(gpu):
        arguments = ("--static", *case.get("arguments", ()))
        return judged(python, case["script"], gpu, *arguments, cuda=case["driver"])

    for gpu in case["runs"]:
        verdict = on(gpu)
        assert (verdict.exit_code, doubts(verdict)) == (0, []), f"{gpu}: {verdict}"
    for gpu in case.get("through_ptx", ()):
        verdict = on(gpu)
        assert (verdict.exit_code, ["by compiling" in each for each in doubts(verdict)]) == (
            0,
            [True],
        )
    for gpu, blames in case.get("fails", {}).items():
        verdict = on(gpu)
        assert verdict.json["blame"] in blames, f"{gpu}: {verdict}"


@pytest.mark.parametrize(
    ("script", "packages", "check"),
    [
        ("import jax", JAX, "smoke.jax"),
        ("import tensorflow", ["tensorflow==2.22.0"], "smoke.tensorflow"),
        ("import onnxruntime", ["onnxruntime-gpu==1.32.0"], "smoke.onnxruntime"),
        ("import ctranslate2", [], "smoke.ctranslate2"),
        ("from faster_whisper import WhisperModel", [], "smoke.ctranslate2"),
        ("import cupy", ["cupy-cuda12x==14.3.0"], "import"),
        ("import torch, bitsandbytes", ["bitsandbytes==0.50.2"], "smoke.bitsandbytes"),
        ("import torch, xformers.ops", ["xformers==0.0.35"], "smoke.xformers"),
        ("from torchao.quantization import quantize_", ["torchao==0.18.0"], "import"),
    ],
)
def test_a_healthy_install_computes_on_its_cpu_back_end_without_a_warning(script, packages, check):
    over = WITH_TORCH if "torch" in script else ["frameworks"]
    python = assembled(packages, libraries=13 if "onnx" in script else 12, over=over)
    verdict = judged(python, script, "A100", targets=["sm_80"])
    assert (verdict.exit_code, doubts(verdict)) == (0, []), verdict
    assert check in [finding["check"] for finding in verdict.with_status("pass")]


@pytest.mark.parametrize(
    ("name", "cure"),
    [("jax", "jax[cuda12]"), ("tensorflow", "and-cuda"), ("onnxruntime", "onnxruntime-gpu")],
)
def test_a_silent_fall_back_to_the_cpu_fails(name, cure):
    verdict = judged(assembled(over=["frameworks"]), f"import {name}", "A100")
    (failure,) = verdict.with_status("fail")
    assert (verdict.exit_code, failure["check"]) == (83, f"smoke.{name}")
    assert ("fell back to the CPU" in failure["message"], cure in failure["fix"]) == (True, True)


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("import jax\njax.config.update('jax_platforms', 'cpu')", "warn"),
        ("import torch, onnxruntime\ntorch.nn.Linear(1, 1)", "pass"),
    ],
)
def test_a_framework_may_be_meant_for_the_cpu(script, verdict):
    outcome = judged(assembled(over=WITH_TORCH), script, "A100", targets=["sm_80"])
    assert (outcome.exit_code, bool(doubts(outcome))) == (0, verdict == "warn"), outcome


@pytest.mark.parametrize(
    ("package", "script", "pin"),
    [
        ("vllm==0.8.5.post1", "from vllm import LLM", "torch==2.6.0"),
        ("xformers==0.0.30", "import torch, xformers.ops", "torch==2.7.0"),
    ],
)
def test_an_extension_for_another_torch_is_seen_without_importing_it(package, script, pin):
    python = assembled([package], libraries=12, over=["cuda-torch"])
    (failure,) = judged(python, script, "A100", "--static").with_status("fail")
    assert (failure["check"], failure["blame"], pin in failure["fix"]) == ("links", "image", True)


def test_an_extension_for_the_stable_abi_runs_on_a_later_torch():
    python = assembled(["vllm==0.35.0"], over=["cuda-torch"])
    assert doubts(judged(python, "from vllm import LLM", "H100", "--static")) == []


def test_advice_does_not_install_a_torch_that_breaks_vllm():
    python = assembled(["vllm==0.8.5.post1"], "2.6.0+cu124", 12)
    (failure,) = judged(python, "from vllm import LLM", "RTX 5090").with_status("fail")
    assert "vllm 0.8.5.post1 needs torch==2.6.0" in failure["fix"]
    assert "pip install" not in failure["fix"]


@pytest.mark.parametrize(("gpu", "exit_code"), [("A100", 0), ("RTX 5090", 0), ("V100", 80)])
def test_a_conda_package_is_followed_into_lib(gpu, exit_code):
    shutil.copytree(parts.part("conda-faiss"), "env", symlinks=True)
    verdict = judged(environment("env", {}), "import faiss", gpu, "--static")
    assert (verdict.exit_code, "libfaiss" in verdict.text) == (exit_code, True), verdict


@pytest.mark.parametrize(("gpu", "folder"), [("H100", "sm90"), ("A100", "sm100"), ("T4", "sm100")])
def test_of_two_libraries_of_one_name_the_one_that_is_loaded_is_named(gpu, folder):
    """sgl-kernel's `load_utils.py` takes `sm90/common_ops` on sm_90, and `sm100/` on all others."""
    python = assembled(["sgl-kernel==0.3.21"], "2.9.1+cu128", 12)
    findings = judged(python, "import torch, sgl_kernel", gpu, "--static").json["findings"]
    (message,) = (each["message"] for each in findings if each["check"] == "extension")
    assert f"sgl_kernel ({folder}/common_ops.abi3.so)" in message
