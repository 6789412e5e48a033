"""The torch build of an installed environment, read without importing it."""

from __future__ import annotations

import os

from ..facts import Build
from . import torch_files
from .files import entries, read_text
from .pythons import Python


def read_build(python: Python) -> Build:
    build = read_folder(python.torch) if python.torch else Build()
    return build._replace(
        python=python.executable, python_version=python.version, platform=python.platform
    )


def read_folder(torch: str) -> Build:
    build = torch_files.describe(
        read_text(os.path.join(torch, torch_files.VERSION_FILE)),
        read_text(os.path.join(torch, torch_files.CONFIG_FILE)),
        (entry.name for entry in entries(os.path.dirname(torch))),
    )
    if build.rocm:
        files = entries(os.path.join(torch, "lib", "rocblas", "library"))
        build = build._replace(blas_targets=torch_files.blas_targets(e.name for e in files))
    if build.targets or build.cpu_only:
        return build
    return build._replace(targets=_commonest_targets(torch))


def _commonest_targets(torch: str) -> tuple[str, ...]:
    """Return the targets that most containers in torch's kernel library have.

    Torch's own kernels outnumber those of the libraries linked into it, and its extras.
    """
    from ..binaries import read_library

    for name in torch_files.KERNEL_LIBRARIES:
        library = read_library(os.path.join(torch, name))
        if library and library.containers:
            return library.containers[0][0]
    return ()
