"""What torch's own text files say about its build. The same files serve for wheels and images."""

from __future__ import annotations

import re
from typing import Iterable

from .. import targets, versions
from ..facts import Build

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


def _declared(config_file: str) -> tuple[str, ...]:
    flags = re.search(r"define NVCC_FLAGS_EXTRA (.*)", config_file)
    codes = re.findall(r"code=(\[[^\]]*\]|\w+)", flags[1].replace('\\"', "") if flags else "")
    return targets.ordered(re.findall(r"(?:sm|compute)_\d{2,3}[af]?", " ".join(codes)))
