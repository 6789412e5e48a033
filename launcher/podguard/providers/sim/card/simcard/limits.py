"""What the simulator cannot imitate says so, and is not left to look like the job's mistake."""

from __future__ import annotations

import errno
import os
import sys
from importlib.machinery import ExtensionFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# How libraries fail when they reach for the real driver, or for CUDA code in a CPU build.
_NEEDS_A_REAL_GPU = (
    *("not compiled with cuda", "not linked with support for cuda", "no nvidia driver"),
    *("libcuda.so", "driver version is insufficient", "'cuda' backend", "doesn't have nccl"),
    *("aten_cuda", "dummy base class", "_cuda_", "cuda_home", "cannot access accelerator"),
    *("unable to initialize backend 'cuda'", "unknown backend", "0 active drivers"),
    *("from the 'cpu' backend", "_nccl_", "no viable backend", "on the compute device cuda"),
)

_COMES_WITH_TORCH = ("libtorch", "libc10", "libcu", "libnv", "libnccl", "undefined symbol")


class NotSimulatedError(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"podguard's simulator cannot imitate {what}")


def needs_a_real_gpu(error: BaseException) -> bool:
    return any(words in str(error).lower() for words in _NEEDS_A_REAL_GPU)


def explain_at_exit() -> None:
    show = sys.excepthook

    def show_and_explain(kind: Any, error: BaseException, traceback: Any) -> None:
        show(kind, error, traceback)
        has_gpu_build = "+cpu" not in os.environ.get("SIMCARD", "")
        if has_gpu_build and needs_a_real_gpu(error):
            print(NotSimulatedError("this: it needs a real GPU and driver."), file=sys.stderr)

    sys.excepthook = show_and_explain


def explain_failed_imports() -> None:
    create = ExtensionFileLoader.create_module

    def create_or_explain(loader: Any, spec: Any) -> Any:
        try:
            return create(loader, spec)
        except ImportError as error:
            explain_failed_load(error)
            raise

    ExtensionFileLoader.create_module = create_or_explain  # type: ignore[assignment,method-assign]


def explain_failed_load(error: Exception) -> None:
    """Add to an error that a library lacks the real driver, or the CUDA torch of a real image."""
    torch = getattr(sys.modules.get("torch"), "_simcard_stands_in", False)
    if any(words in str(error) for words in ("libcuda.so", *(_COMES_WITH_TORCH if torch else ()))):
        error.args = (f"{error} ({NotSimulatedError('this library')})",)
        error.msg = error.args[0]  # type: ignore[attr-defined]


def refuse_chmod(volume: str) -> None:
    """Make chmod fail on the volume, as it does on some network volumes."""
    chmod = os.chmod

    def chmod_elsewhere(path: Any, *arguments: Any, **options: Any) -> None:
        if not isinstance(path, int) and os.path.realpath(os.fsdecode(path)).startswith(volume):
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP), path)
        chmod(path, *arguments, **options)

    os.chmod = chmod_elsewhere
