"""A torch's build, read from its text files. The same files serve for wheels and images."""

from __future__ import annotations

import os
import re
from typing import Iterable

from ... import versions
from .. import targets
from ..facts import Build
from .files import entries, read_text
from .pythons import Python

VERSION_FILE = "version.py"
CONFIG_FILE = "include/ATen/cuda/CUDAConfig.h"
KERNEL_LIBRARIES = (
    "lib/libtorch_cuda.so",
    "lib/libtorch_hip.so",
    "lib/torch_cuda.dll",
    "lib/torch_hip.dll",
    "lib/libtorch.so",
)

_COMPONENTS = {
    "cudnn": r"nvidia_cudnn(?:_cu\d+)?",
    "nvrtc": r"nvidia_cuda_nvrtc(?:_cu\d+)?",
    "nccl": r"nvidia_nccl(?:_cu\d+)?",
    "triton": r"(?:pytorch_)?triton",
}


def describe(version_file: str, config_file: str, neighbours: Iterable[str]) -> Build:
    """Read a build from the two files and from the names of what is installed beside torch."""
    values = dict(re.findall(r"""^(\w+)(?:: [^=\n]+)? = ['"]([^'"\n]*)['"]""", version_file, re.M))
    cuda = versions.parse(values.get("cuda"))[:2]
    rocm = versions.parse(values.get("rocm") or values.get("hip"))[:2]
    listing = "\n".join(neighbours)
    found = {
        name: re.search(rf"^{pattern}-([\d.]+)\S*\.dist-info$", listing, re.M)
        for name, pattern in _COMPONENTS.items()
    }
    # Where AMD's code is split out into packages, those installed decide what runs.
    split_out = re.findall(r"^amd_torch_device_(gfx[0-9a-f]{3,4})-", listing, re.M)
    return Build(
        torch=values.get("__version__", "of unknown version"),
        cuda=cuda,
        rocm=rocm,
        targets=targets.ordered(split_out) if rocm else _declared(config_file),
        components={name: match[1].rstrip(".") for name, match in found.items() if match},
        cpu_only="__version__" in values and not (cuda or rocm or values.get("xpu")),
    )


def blas_targets(names: Iterable[str]) -> tuple[str, ...]:
    """Return the targets among the names of rocBLAS's files."""
    return targets.ordered(re.findall(r"TensileLibrary\w*?_(gfx[0-9a-f]{3,4})\b", " ".join(names)))


def read_build(python: Python) -> Build:
    build = read_folder(python.torch) if python.torch else Build()
    return build._replace(
        python=python.executable, python_version=python.version, platform=python.platform
    )


def read_folder(torch: str) -> Build:
    build = describe(
        read_text(os.path.join(torch, VERSION_FILE)),
        read_text(os.path.join(torch, CONFIG_FILE)),
        (entry.name for entry in entries(os.path.dirname(torch))),
    )
    if build.rocm:
        files = entries(os.path.join(torch, "lib", "rocblas", "library"))
        build = build._replace(blas_targets=blas_targets(e.name for e in files))
    if build.targets or build.cpu_only:
        return build
    return build._replace(targets=_commonest_targets(torch))


def _declared(config_file: str) -> tuple[str, ...]:
    flags = re.search(r"define NVCC_FLAGS_EXTRA (.*)", config_file)
    codes = re.findall(r"code=(\[[^\]]*\]|\w+)", flags[1].replace('\\"', "") if flags else "")
    return targets.ordered(re.findall(r"(?:sm|compute)_\d{2,3}[af]?", " ".join(codes)))


def _commonest_targets(torch: str) -> tuple[str, ...]:
    """Return the targets that most containers in torch's kernel library have.

    Torch's own kernels outnumber those of the libraries linked into it, and its extras.
    """
    from ..binaries import read_library

    for name in KERNEL_LIBRARIES:
        library = read_library(os.path.join(torch, name))
        if library and library.containers:
            return library.containers[0][0]
    return ()
