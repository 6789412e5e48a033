"""Our kernels and calls, before NVIDIA's and Triton's own tools. None of them needs a card."""

import json
import os
import re
import shlex
import subprocess
import time

import pytest

from podguard_entrypoint.gate.kernels import nccl, ptx
from podguard_entrypoint.gate.kernels.steps import Step, StepOutcome
from podguard_entrypoint.gate.kernels.workers import Patience
from podguard_entrypoint.gate.rules import smoke
from podguard_entrypoint.gate.tables import gpus
from tests.support import ROOT, parts, run, write
from tests.support.machines import environment, gate

pytestmark = pytest.mark.heavy

GATE = ROOT / "entrypoint/podguard_entrypoint/gate"
ONE_STEP = """\
import json, os, sys
from podguard_entrypoint.gate.kernels import nccl, steps, workers
name, os.environ["NCCL_SOCKET_IFNAME"] = sys.argv[1], "lo"
worker = workers.Workers("torch_kernels", sys.executable, steps.Setting())
worker.prelude.append(steps.Step("import_torch"))
step = [steps.Step(name, 0, os.getcwd() if name == "all_reduce" else "")]
worker.begin(step, {})
(outcome,) = worker.outcomes(step, workers.Patience(200, 200))
print(json.dumps(nccl.with_the_log(outcome, ".")[1:3]))
"""


def on_the_stand_in(name, *before, **env):
    done = run(*parts.standin("--sm", "90"), *before, "-c", ONE_STEP, name, env=env)
    assert done.stdout, done.stderr
    return StepOutcome(Step(name), *json.loads(done.stdout))


def site_packages():
    return parts.part("cuda-torch/lib/*/site-packages")


def test_our_ptx_assembles_for_every_card_in_every_toolkit_that_knows_it():
    toolkits = [parts.part(f"assemblers/{each}/**/ptxas") for each in ("cu11", "cu12")]
    archs, assembled = {m.arch for m in gpus.models() if m.arch.startswith("sm_")}, set()
    for ptxas in (*toolkits, parts.cuda_tool("ptxas")):
        for arch in archs.intersection(re.findall(r"'(sm_\d+)'", run(ptxas, "--help").stdout)):
            write({"ours.ptx": ptx.source("sm_50" if int(arch[3:]) >= 50 else "sm_30")})
            done = run(ptxas, f"-arch={arch}", "ours.ptx")
            assert (done.returncode, done.stderr) == (0, ""), (ptxas, arch)
            assembled.add(arch)
    assert archs - assembled <= {"sm_30", "sm_32", "sm_107"}


def test_our_triton_kernel_computes_in_tritons_interpreter():
    code = """if True:
        import torch
        from podguard_entrypoint.gate.kernels.triton_kernel import add_one
        values = torch.arange(128.0)
        add_one[(1,)](values)
        print(values.tolist() == list(range(1, 129)))"""
    done = run(parts.cuda_python(), "-c", code, env={"TRITON_INTERPRET": "1"})
    assert done.stdout == "True\n", done.stderr


def test_our_triton_kernel_compiles_for_each_generation():
    code = """if True:
        import triton
        from triton.backends.compiler import GPUTarget
        from podguard_entrypoint.gate.kernels.triton_kernel import add_one
        source = triton.compiler.ASTSource(add_one, {"pointer": "*fp32"})
        for sm in (75, 80, 90, 100, 120):
            print(triton.compile(source, GPUTarget("cuda", sm, 32)).asm["cubin"][1:4].decode())"""
    done = run(parts.cuda_python(), "-c", code)
    assert done.stdout.split() == ["ELF"] * 5, done.stderr


def test_the_real_driver_has_every_function_that_we_call():
    text = "".join(path.read_text() for path in GATE.rglob("*.py"))
    called = {*re.findall(r'"(cu[A-Z]\w+)"', text), "cuMemcpyDtoD_v2"}
    symbols = run("nm", "-D", "--defined-only", parts.part("libcuda/cuda-compat/libcuda.so.1"))
    assert len(called) > 20
    assert called - set(symbols.stdout.split()) == set()


@pytest.mark.parametrize(("env", "exit_code"), [({}, 84), ({"RUNPOD_POD_ID": "pod"}, 82)])
def test_the_real_driver_without_a_device(env, exit_code):
    folder = str(parts.part("libcuda/cuda-compat"))
    # As root it would make /dev/nvidiactl, and this machine would seem to have a GPU from then on.
    before = () if os.geteuid() else (parts.program("setpriv"), "--bounding-set=-mknod")
    env = {"LD_LIBRARY_PATH": folder, **env}
    verdict = gate("--python", environment("env", {}), env=env, before=before)
    assert not os.path.exists("/dev/nvidiactl")
    assert (verdict.exit_code, verdict.json["gpus"]) == (exit_code, []), verdict
    assert verdict.json["driver"]["library"].startswith(folder)


def test_the_real_nccl_has_our_switches_and_the_words_that_we_look_for():
    library = (site_packages() / "nvidia/nccl/lib/libnccl.so.2").read_bytes()
    cures = smoke.cures_for(StepOutcome(Step("all_reduce"), "hang"))
    assert [f"{cure.partition('=')[0]}\0".encode() in library for cure in cures] == [True] * 4
    lines = re.findall(rb"Channel %02d[ -~]* via [ -~]*|%d coll channels[ -~]*", library)
    write({"log-0": re.sub(rb"%\d*d", b"16", b"\n".join(lines))})
    named = nccl.with_the_log(StepOutcome(Step("all_reduce"), "ok"), ".").transport
    assert named == "peer access and NVLS and shared memory and the network"


def test_the_real_nccl_tells_us_what_torch_does_not():
    outcome = on_the_stand_in("all_reduce", parts.cuda_python())
    shown = smoke.excerpt(outcome.detail)
    assert ("unhandled cuda error" in shown, "NCCL WARN Cuda failure" in shown) == (True, True)
    assert smoke.blame_for(outcome) == "host"


def test_a_real_compiler_counts_as_progress_and_a_spin_does_not():
    kernels = (ptx.source("sm_50").replace(".entry ", f".entry k{n}_") for n in range(20_000))
    write({"large.ptx": next(kernels) + "".join(each.split("\n", 3)[3] for each in kernels)})
    compiler = [parts.cuda_tool("ptxas"), "-arch=sm_120", "large.ptx"]
    for command, expected in (
        (compiler, "compiling"),
        (["sh", "-c", "while :; do :; done"], "hang"),
    ):
        with subprocess.Popen(command, start_new_session=True) as process:
            patience = Patience(2, 4)
            while not (ending := patience.ending([process.pid])):
                time.sleep(0.1)
            process.kill()
        assert ending[0] == expected


def test_real_torch_wants_a_compiler_for_an_outer_product_unless_it_gets_our_variable():
    without_gcc = ("env", "PATH=/nowhere", parts.cuda_python())
    failure = on_the_stand_in("outer_product", *without_gcc)
    assert smoke.signature_of(failure).id == "no-c-compiler"
    cure = dict(each.split("=") for each in smoke.cures_for(failure))
    assert "cublasCreate" in on_the_stand_in("outer_product", *without_gcc, **cure).detail


def test_with_the_packages_of_our_cuda_image_triton_gets_as_far_as_the_card():
    root, stand_in = parts.part("cuda-image"), run(*parts.standin("--sm", "90"), "env").stdout
    library = re.search(r"LD_PRELOAD=(.*)/", stand_in)[1]
    places = {site_packages(): "opt", ROOT / "entrypoint": "srv", library: "mnt", "/dev": "dev"}
    mounts = [f"mount --rbind {shlex.quote(str(path))} {name}" for path, name in places.items()]
    script = " && ".join([f"cd {root}", *mounts, "mount -t tmpfs none tmp", "mount -t proc p proc"])
    variables = "PATH=/usr/bin:/usr/sbin HOME=/tmp PYTHONPATH=/opt:/srv STANDIN_SM=90"
    variables += " LD_PRELOAD=/mnt/libcuda.so.1 LD_LIBRARY_PATH=/mnt PYTHONDONTWRITEBYTECODE=1"
    script += f' && exec chroot . env -i {variables} python3 -c "$0" outer_product'
    done = run("unshare", "--mount", "sh", "-c", script, ONE_STEP)
    assert "Triton Error [CUDA]: operation not supported" in done.stdout, done
