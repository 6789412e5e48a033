"""The rules for GPU packages, on made ones that each show a single trait."""

import os
from pathlib import Path

import pytest

from podguard_entrypoint import versions
from podguard_entrypoint.gate.probes.distributions import Distributions
from tests.support import binaries, parts, run, write
from tests.support.machines import card, environment, gate, torch_files
from tests.support.packages import assembled

TORCH = torch_files("2.9.1+cu129", "sm_75 sm_80 sm_90 sm_100 sm_120")
GENERAL = "sm_75 sm_80 sm_90"


def package(name, version="1.0", requires=(), source="", **libraries):
    metadata = "".join(f"Requires-Dist: {each}\n" for each in requires)
    return {
        f"{name}/__init__.py": source,
        f"{name}-{version}.dist-info/METADATA": metadata,
        **{f"{name}/{file}.so": content for file, content in libraries.items()},
    }


def judged(script, files, *arguments, sm=80, env=None, **settings):
    write({"job.py": f"exit()\n{script}"})
    python = environment("env", files)
    return gate(*arguments, "--", python, "job.py", env={**card(sm, **settings), **(env or {})})


def checks(verdict, status):
    return [each["check"] for each in verdict.with_status(status) if each["check"] != "workspace"]


@pytest.mark.parametrize(
    ("containers", "sm", "blame", "warnings"),
    [
        ([GENERAL] * 8 + ["sm_90a"] * 20, 80, None, 0),  # kernels for a named card
        ([GENERAL] * 8 + ["sm_80 sm_90"] * 3, 75, None, 0),  # a faster way on newer cards
        ([GENERAL] * 4 + [f"{GENERAL} sm_120"] * 4, 120, None, 1),  # half of it was forgotten
        ([GENERAL] * 40 + ["sm_52 compute_52"], 120, "gpu", 0),  # only a stray would run
        (["sm_52 compute_52"], 90, None, 0),  # nvcc's default
        (["sm_80 compute_80"], 90, None, 1),
    ],
)
def test_all_of_an_unknown_packages_code_is_weighed(containers, sm, blame, warnings):
    files = {**TORCH, **package("novel", ops=binaries.cuda_library(*containers))}
    verdict = judged("import torch, novel", files, "--static", sm=sm)
    assert (verdict.json["blame"], len(checks(verdict, "warn"))) == (blame, warnings), verdict


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("job", "verdict"),
    [
        ("import novel", "warn"),
        ("from novel import new", "warn"),
        ("from novel import old", "fail"),
        ("from novel.old import run", "fail"),
        ("try:\n import novel.old\nexcept ImportError:\n pass\nimport novel", "warn"),
    ],
)
def test_a_library_without_kernels_for_the_card_fails_a_job_that_surely_imports_it(job, verdict):
    old, new = (
        parts.nvcc(f"sm{sm}.o", "-c", f"-gencode=arch=compute_{sm},code=sm_{sm}").read_bytes()
        for sm in (80, 120)
    )
    outcome = judged(job, {**TORCH, **package("novel", old=old, new=new)}, "--static", sm=120)
    assert (outcome.json["verdict"], "novel (old.so)" in outcome.text) == (verdict, True), outcome


@pytest.mark.heavy
@pytest.mark.parametrize(("sm", "blame"), [(120, "gpu"), (90, None)])
def test_an_operation_that_fails_in_words_of_its_own_counts_where_kernels_are_lacking(sm, blame):
    functional = "def quantize_4bit(*_, **__): raise RuntimeError('launch: invalid argument')"
    ops = binaries.cuda_library(*[GENERAL] * 4, *[f"{GENERAL} sm_120"] * 4)
    files = {**package("bitsandbytes", ops=ops), "bitsandbytes/functional.py": functional}
    write({"job.py": "exit()\nimport torch, bitsandbytes"})
    python = assembled(over=["cuda-torch"], files=files)
    verdict = gate("--", python, "job.py", env=card(sm, targets=[f"sm_{sm}"]))
    assert verdict.json["blame"] == blame, verdict
    assert "smoke.bitsandbytes" in checks(verdict, "fail" if blame else "warn")


def test_a_helper_library_that_fits_does_not_save_a_package():
    core, helper = binaries.cuda_library(*[GENERAL] * 9), binaries.cuda_library("sm_120")
    files = {**TORCH, **package("novel", core=core, helper=helper)}
    (failure,) = judged("import torch, novel", files, "--static", sm=120).with_status("fail")
    assert ("novel (core.so)" in failure["message"], "torch==" in failure["fix"]) == (True, False)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "core", "namesake"),
    [
        ("vllm", "_C.abi3", "third_party/deep_gemm/_C.abi3"),
        ("sgl_kernel", "sm100/common_ops.abi3", "sm90/common_ops.abi3"),
    ],
)
def test_an_optional_library_is_not_taken_for_the_core_of_the_same_name(name, core, namesake):
    ampere, hopper = (
        parts.nvcc(f"{sm}.o", "-c", f"-gencode=arch=compute_{sm[3:]},code={sm}").read_bytes()
        for sm in ("sm_80", "sm_90a")
    )
    files = {**TORCH, **package("triton"), **package(name, **{core: ampere, namesake: hopper})}
    verdict = judged(f"import {name}", files, "--static", sm=80)
    assert (verdict.exit_code, checks(verdict, "warn")) == (0, []), verdict
    (failure,) = gate("--static", "--", "env/bin/python", "job.py", env=card(75)).with_status(
        "fail"
    )
    assert f"{name} ({core}.so)" in failure["message"]


@pytest.mark.parametrize("isa", [(9, 0), (9, 9)])
def test_a_statically_linked_cuda_shows_in_its_ptx(isa):
    files = package("novel", ops=binaries.cuda_library("sm_80 compute_80", isa=isa))
    assert judged("import novel", files, "--static", cuda="12.8").exit_code == 81


def test_what_only_an_extra_needs_is_no_requirement():
    other = 'sys_platform != "darwin"'
    write(
        package("novel", requires=[f'torch==2.1; {other} and extra == "gpu"', f"triton; {other}"])
    )
    assert Distributions(["."]).requirements("novel") == {"triton": ""}


@pytest.mark.parametrize(("requires", "blame"), [(["engine"], None), (["engine", "torch"], "gpu")])
def test_an_import_is_followed_to_the_dependency_that_does_the_work(requires, blame):
    files = {
        **torch_files(),
        "torch-2.4.1.dist-info/METADATA": "",
        **package("wrapper", requires=requires),
        **package("engine", ops=binaries.cuda_library("sm_120")),
    }
    assert judged("import wrapper", files, "--static", sm=120).json["blame"] == blame


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("import jax", "fail"),
        ("import tqdm", "fail"),
        ("def main():\n import jax\nmain()", "warn"),
        ("import sys\nsys.path.append('lib')\nimport jax", "warn"),
        ("import sys\nsys.path.append('lib')\nimport helper", "pass"),
        ("try:\n import jax\nexcept ImportError:\n pass", "pass"),
        ("import json, beside", "pass"),
        ("from sys import path\npath.append('lib')\nimport warp_helper", "pass"),
        ("import sys\nsys.path.append('lib')\nimport warp", "pass"),
        ("def load():\n import jax\ntry:\n load()\nexcept ImportError:\n pass", "pass"),
        ("def main():\n import jax\ntry:\n main()\nexcept KeyboardInterrupt:\n pass", "warn"),
        ("def export():\n import jax\nif wanted:\n export()", "pass"),
        ("def main():\n if old:\n  return\n import jax\nmain()", "pass"),
    ],
)
def test_an_absent_package_fails_where_the_job_surely_imports_it(script, verdict):
    write({"beside.py": "", "lib/warp_helper.py": "", "lib/warp.py": ""})
    outcome = judged(script, {})
    found = [f["status"] for f in outcome.json["findings"] if f["check"] == "package"]
    assert (found or ["pass"]) == [verdict], outcome


@pytest.mark.parametrize(
    ("script", "blame"),
    [
        ("import numba", None),
        ("import numba, declares_torch", "gpu"),
        ("import numba, imports_torch", "gpu"),
        ("import numba, torch\ntorch.set_default_device('cuda')", "gpu"),
        ("import numba, torch  # no .cuda() here", None),
        ("os.environ['KERAS_BACKEND'] = chosen\nimport keras", "gpu"),
    ],
)
def test_another_framework_excuses_torch_only_if_nothing_leads_to_it(script, blame):
    files = {
        **torch_files(),
        "torch-2.4.1.dist-info/METADATA": "",
        **package("numba"),
        **package("keras"),
        **package("declares_torch", requires=["torch"]),
        **package("imports_torch", source="import torch"),
    }
    assert judged(script, files, "--static", sm=120).json["blame"] == blame


@pytest.mark.parametrize(
    ("provider", "has_code", "statuses"),
    [
        ("CPU", True, ["warn"]),
        ("CUDA", True, ["fail"]),
        ("CPU", False, []),
        ("CUDA", False, ["warn"]),
    ],
)
def test_a_framework_beside_torch_is_judged_by_the_device_asked_of_it(provider, has_code, statuses):
    code = {"providers_cuda": binaries.cuda_library(GENERAL)} if has_code else {}
    script = f"import torch, onnxruntime\ntorch.nn, providers = 0, ['{provider}ExecutionProvider']"
    verdict = judged(script, {**TORCH, **package("onnxruntime", **code)}, "--static", sm=120)
    found = [f for f in verdict.json["findings"] if f["check"] in ("extension", "package")]
    assert [each["status"] for each in found] == statuses, verdict
    assert "TORCH_CUDA_ARCH_LIST" not in verdict.text


def test_no_newer_driver_is_advised_for_a_card_that_has_no_code_either():
    files = package("novel", ops=binaries.cuda_library("sm_80 compute_80", isa=(9, 0)))
    assert judged("import novel", files, "--static", sm=75, cuda="12.8").json["blame"] == "gpu"


def test_an_import_hook_of_the_environment_provides_a_package():
    hook = "import sys; sys.modules['virtual'] = sys.modules['os']"
    assert judged("import virtual", {"hook.pth": hook}).exit_code == 0


@pytest.mark.parametrize(
    ("name", "version", "sm", "check", "status"),
    [
        ("flash_attn", "2.8.3", 75, "card", "fail"),
        ("flash_attn", "1.0.9", 75, "card", None),
        ("xformers", "0.0.31", 120, "package", "warn"),
        ("xformers", "0.0.31", 90, "package", None),
        ("xformers", "0.0.33", 120, "package", None),
    ],
)
def test_oldest_cards_and_bad_pairs(name, version, sm, check, status):
    verdict = judged(f"import {name}", {**TORCH, **package(name, version)}, "--static", sm=sm)
    found = [each["status"] for each in verdict.json["findings"] if each["check"] == check]
    assert found == ([status] if status else [])


@pytest.mark.parametrize(
    ("source", "exit_code", "words"),
    [
        ("raise ImportError('ops.so: undefined symbol: _ZN3c104cuda9SetDeviceEi')", 83, "rebuild"),
        ("raise OSError('libcudnn.so.8: cannot open shared object file')", 83, "not installed"),
        ("raise RuntimeError('set NOVEL_HOME')", 83, "NOVEL_HOME"),
        ("import time; time.sleep(600)", 0, "hung"),
        ("import os; os.abort()", 83, "crashed"),
    ],
)
def test_a_needed_package_is_imported_in_a_child_with_a_deadline(source, exit_code, words):
    files = package("novel", source=source, ops=binaries.cuda_library("sm_80"))
    verdict = judged("import novel", files, env={"PODGUARD_STEP_TIMEOUT": "8s"})
    assert (verdict.exit_code, words in verdict.text) == (exit_code, True), verdict


@pytest.mark.parametrize(
    ("job", "exit_code"),
    [
        ("from novel.attention import Mask", 83),
        ("from novel import attention", 83),
        ("from novel import *", 0),
        ("def main():\n from novel import attention\nmain()", 0),
        ("import sys\nsys.modules['novel.attention'] = sys\nimport novel.attention", 0),
    ],
)
def test_a_failed_import_fails_the_gate_only_if_the_job_surely_makes_it(job, exit_code):
    verdict = judged(job, package("novel", ops=binaries.cuda_library("sm_80")))
    assert verdict.exit_code == exit_code, verdict


def test_an_import_may_work_once_the_job_has_set_a_variable():
    source = "import os; os.environ['NOVEL_HOME']"
    files = package("novel", source=source, ops=binaries.cuda_library("sm_80"))
    verdict = judged("import os\nos.environ['NOVEL_HOME'] = '.'\nimport novel", files)
    assert (verdict.exit_code, "may not meet that" in verdict.text) == (0, True), verdict


def test_only_what_the_job_needs_is_loaded():
    files = {}
    for name in ("used", "unused"):
        source = f"open('loaded', 'a').write('{name} ')"
        files.update(package(name, source=source, ops=binaries.cuda_library("sm_80")))
    files.update(package("plain", source="open('loaded', 'a').write('plain ')"))
    assert judged("import plain, used", files).exit_code == 0
    assert Path("loaded").read_text() == "used "


@pytest.mark.heavy
@pytest.mark.parametrize(("answer", "exit_code"), [("attend(q, k, v)", 0), ("v", 83)])
def test_a_fused_attention_that_computes_wrongly_fails(answer, exit_code):
    attend = "F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in inputs)).transpose(1, 2)"
    source = (
        f"import torch.nn.functional as F\nattend = lambda *inputs: {attend}\n"
        # The simulator replaces a plain function, but cannot replace a property.
        f"import sys\nclass Module(type(sys)):\n"
        f"    flash_attn_func = property(lambda _: lambda q, k, v: {answer}, lambda *_: None)\n"
        "sys.modules[__name__].__class__ = Module\n"
    )
    write({**package("flash_attn", "2.8.3", source=source), "job.py": "import flash_attn"}, "own")
    env = card(targets=["sm_80"])
    env["PYTHONPATH"] += f"{os.pathsep}{Path('own').absolute()}"
    verdict = gate("--", parts.cuda_python(), "own/job.py", env=env)
    assert (verdict.exit_code, "flash-attn" in verdict.text) == (exit_code, True), verdict


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("present", "status"), [("libcufft.so.7", None), ("libcufft.so.6", "fail"), ("", "warn")]
)
def test_the_cuda_libraries_that_a_package_links_to_are_looked_for(present, status):
    parts.nvcc("kernel.o", "-c", "-Xcompiler=-fPIC", "-gencode=arch=compute_80,code=sm_80")
    run("gcc", "-shared", "-xc", os.devnull, "-Wl,-soname,libcufft.so.7", "-o", "libcufft.so")
    run("g++", "-shared", "kernel.o", "-Wl,--no-as-needed", "libcufft.so", "-o", "ops.so")
    files = package("novel", ops=Path("ops.so").read_bytes())
    files[f"nvidia/cufft/lib/{present or 'README'}"] = ""
    verdict = judged("import novel", files, "--static")
    found = [each["status"] for each in verdict.json["findings"] if each["check"] == "links"]
    assert found == ([status] if status else []), verdict


@pytest.mark.parametrize(
    ("specifier", "met", "unmet"),
    [
        ("==2.6.0", "2.6 2.6.0+cu124", "2.6.1"),
        ("==2.6.*", "2.6.3", "2.7.0"),
        (">=2.4,<2.10", "2.4.0 2.9.1", "2.3.1 2.10.0"),
        ("~=2.4.1", "2.4.3", "2.4.0 2.5.0"),
        ("!=2.5.0", "2.5.1", "2.5"),
    ],
)
def test_specifiers(specifier, met, unmet):
    both = [*met.split(), *unmet.split()]
    assert [each for each in both if versions.satisfies(each, specifier)] == met.split()
