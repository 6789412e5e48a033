"""Puts the simulated card under a real PyTorch."""

from __future__ import annotations

import os
import re
import runpy
import sys
import threading
from pathlib import Path
from typing import Any

from . import nccl, settings, torch_cuda

_installed: dict[str, Any] = {}
"""The version and targets of a torch that the job has installed over the image's."""


def stand_in() -> None:
    """Import this machine's real torch in place of one whose files are only a claim."""
    claim = Path(str(sys.modules.pop("torch").__file__)).parent
    version = runpy.run_path(str(claim / "version.py"))["__version__"]
    if version != settings()["torch"]:
        header = (claim / "include/ATen/cuda/CUDAConfig.h").read_text()
        _installed.update(torch=version, targets=re.findall(r"code=(\w+)", header))
    sys.modules.update(triton=None)  # type: ignore[call-overload]  # it would need a real card
    sys.path += [folder for folder in settings().get("host_packages", ()) if folder not in sys.path]
    path, sys.path = sys.path, [folder for folder in sys.path if not _holds_a_claim(folder)]
    try:
        import torch
    except ModuleNotFoundError:
        message = 'the simulator computes with a real PyTorch; install podguard\'s extra "sim"'
        if (sys.platform, os.uname().machine) == ("darwin", "x86_64"):
            message = "the simulator needs PyTorch 2.4 or later, which an Intel Mac cannot have"
        raise ModuleNotFoundError(message) from None
    finally:
        sys.path = path
    torch._simcard_stands_in = True
    torch.__version__ = type(torch.__version__)(version)
    digits = version.partition("+cu")[2]
    torch.version.cuda = f"{digits[:-1]}.{digits[-1]}" if digits else None


def _holds_a_claim(folder: str) -> bool:
    return Path(folder, "torch/version.py").exists() and not Path(folder, "torch/nn").exists()


def patch(torch: Any) -> None:
    from .kernels import OnTheCpu

    card = {**settings(), **_installed}
    is_host_torch = str(Path(torch.__file__).parents[1]) in card.get("host_packages", ())
    if "host_packages" in card and not is_host_torch:  # a real one, which the job has installed
        card["torch"] = str(torch.__version__)
        card.pop("targets", None)
    if hasattr(torch, "_simcard") or card.get("torch", "").endswith("+cpu"):
        return
    torch._simcard = True
    card.setdefault(
        "targets", (torch._C._cuda_getArchFlags() or "").split() if torch.version.cuda else []
    )
    torch_cuda.patch(torch, card)
    _redirect_helpers(torch)
    _redirect_devices(torch, card)
    nccl.patch(torch, card)
    OnTheCpu(card).__enter__()
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_in_mode(thread: threading.Thread) -> None:  # a mode is local to its thread
        with OnTheCpu(card):
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_in_mode  # type: ignore[attr-defined]


def _redirect_helpers(torch: Any) -> None:
    """Put the CPU under autocast, loading and `compile`.

    These choose by the device's name, and never pass through a function mode.
    """
    autocast = torch.autocast.__init__

    def autocast_on_cpu(self: Any, device_type: str, *arguments: Any, **options: Any) -> None:
        autocast(self, "cpu" if device_type == "cuda" else device_type, *arguments, **options)

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        getattr(storage, "_untyped_storage", storage).simcard_index = 0
        return storage

    torch.autocast.__init__ = autocast_on_cpu
    torch.Tensor.record_stream = lambda *_: None
    torch.UntypedStorage.cuda = lambda storage, *_, **__: restore(storage, "cuda")
    torch.serialization.register_package(0, lambda _: None, restore)
    torch.compile = lambda model=None, **_: model or (lambda function: function)


def _redirect_devices(torch: Any, card: dict[str, Any]) -> None:
    """Let a generator, and the default device, be `cuda`."""
    from torch.utils._device import DeviceContext, _device_constructors

    from .kernels import OnTheCpu

    real = torch.Generator

    class LikeTheRealOne(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

        def __call__(cls, device: Any = "cpu") -> Any:
            return real()

    torch.Generator = LikeTheRealOne("Generator", (real,), {})
    fill_in = DeviceContext.__torch_function__

    def fill_in_cuda(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = self.device.type == "cuda" and func in _device_constructors()
        if not is_ours or (kwargs or {}).get("device") is not None:
            return fill_in(self, func, types, args, kwargs)
        placed = {**(kwargs or {}), "device": self.device}
        return OnTheCpu(card).__torch_function__(func, types, args, placed)

    DeviceContext.__torch_function__ = fill_in_cuda
