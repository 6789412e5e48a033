"""The heavy real parts that `scripts/install-parts` provides. A test skips where one is absent."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from . import ROOT, run

FOLDER = Path(os.environ.get("TEST_PARTS") or Path.home() / ".cache" / "podguard-parts")


def part(pattern):
    found = sorted(FOLDER.glob(pattern))
    if not found:
        pytest.skip(f"needs {pattern}, which `make parts` installs")
    return found[0]


def program(name):
    found = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    if not found:
        pytest.skip(f"needs {name}, which `make parts` installs")
    return found


def cuda_python():
    """A Python with the real torch 2.14.1 for CUDA 13."""
    return part("cuda-torch/bin/python")


def cuda_tool(name):
    return part(f"cuda-tools/nvidia/cu13/bin/{name}")


def standin(*options):
    """The start of a command line that puts the stand-in card under a real CUDA program."""
    home = cuda_tool("nvcc").parents[1]
    return [
        "env",
        f"CUDA_HOME={home}",
        sys.executable,
        ROOT / "tools/standin-gpu/run",
        *options,
        "--",
    ]


def from_wheel(wheel, name, folder):
    with zipfile.ZipFile(part(f"wheels/{wheel}*.whl")) as archive:
        return archive.extract(name, folder)


def nvcc(output, *options):
    """Compile a program with one kernel."""
    source = Path(f"{output}.cu")
    kernel = source.name.partition(".")[0].replace("-", "_")
    main = "" if "-c" in options or "-shared" in options else "int main() { return 0; }"
    source.write_text(f"__global__ void {kernel}_kernel(int *x) {{ *x += 1; }}\n{main}\n")
    compiler = cuda_tool("nvcc")
    done = run(compiler, source, "-o", output, f"-L{compiler.parents[1] / 'lib'}", *options)
    assert done.returncode == 0, done.stderr
    return Path(output)
