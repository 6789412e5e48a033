"""The gate and the command line, on a real torch 2.14.1 for CUDA."""

import contextlib
import sys
import tempfile
from functools import partial

from tests.support import parts, run
from tests.support.machines import card
from tests.support.packages import assembled

from .measuring import SCRIPTS, at_most, faster, once, side_by_side


def standin(*options):
    lines = run(*parts.standin(*options), "env").stdout.splitlines()
    return dict(line.split("=", 1) for line in lines if line.startswith(("LD_", "STANDIN_")))


def measure():
    python = parts.cuda_python()
    podguard, gate = SCRIPTS / "podguard", (SCRIPTS / "podguard-entrypoint", "--python", python)
    import_torch = partial(once, python, "-c", "import torch")

    wrong = standin("--sm", "61")
    one_kernel = partial(
        once, python, "-c", "import torch; torch.ones(1).cuda() + 1", env=wrong, exit_code=1
    )
    costs = side_by_side(partial(once, *gate, env=wrong, exit_code=80), one_kernel, times=7)
    yield faster("Reject a wrong GPU; against `import torch` and one kernel", *costs, 15, 40)

    library = parts.part("cuda-torch/lib/*/site-packages/torch/lib/libtorch_cuda.so")
    (ours,) = side_by_side(partial(once, podguard, "inspect", library))
    theirs = once(parts.cuda_tool("cuobjdump"), "--list-elf", library)
    yield faster(
        "List the targets of `libtorch_cuda.so`; against `cuobjdump`", ours, theirs, 50, 60
    )

    static = partial(
        once, podguard, "check", "--static", "--python", python, env=standin("--sm", "89")
    )
    passing = partial(once, *gate, env=card(90, targets=["sm_90"]))
    static_cost, passing_cost, baseline = side_by_side(static, passing, import_torch)
    yield at_most("`check --static`; against `import torch`", static_cost, baseline, 0.5)
    yield at_most("A gate that passes; against `import torch`", passing_cost, baseline, 1.5)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        many = ("vllm==0.35.0", "xformers==0.0.35", "torchao==0.18.0", "bitsandbytes==0.50.2")
        check = ("check", "--static", "--python", assembled(many, over=["cuda-torch"]))
        with_vllm = partial(once, podguard, *check, "--require", "vllm", env=standin("--sm", "89"))
        costs = side_by_side(with_vllm, import_torch)
    yield at_most(
        "`check --static` with vllm and three more packages; against `import torch`", *costs, 0.5
    )

    costs = side_by_side(
        partial(once, podguard, "--help"), partial(once, sys.executable, "-c", "pass"), times=21
    )
    yield at_most("`podguard --help`; against `python -c pass`", *costs, 6)
