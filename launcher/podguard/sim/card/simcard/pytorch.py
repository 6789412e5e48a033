"""Makes `torch.cuda` describe the simulated card."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import types
from typing import Any

from . import settings


def stand_in() -> None:
    """Import this machine's real torch in place of the image's, whose files are only a claim."""
    claim = os.path.dirname(os.path.dirname(str(sys.modules.pop("torch").__file__)))
    sys.modules.update(triton=None)  # type: ignore[call-overload]  # it would need a real card
    path, sys.path = sys.path, [folder for folder in sys.path if folder != claim]
    try:
        import torch
    except ModuleNotFoundError:
        message = "the simulator computes with a real PyTorch; install podguard[sim]"
        raise ModuleNotFoundError(message) from None
    finally:
        sys.path = path
    torch.__version__ = type(torch.__version__)(settings()["torch"])


def patch(torch: Any) -> None:
    from .kernels import OnTheCpu

    card = settings()
    if hasattr(torch, "_simcard") or card.get("torch", "").endswith("+cpu"):
        return
    torch._simcard = True
    card.setdefault(
        "targets", (torch._C._cuda_getArchFlags() or "").split() if torch.version.cuda else []
    )
    for name, value in _cuda_module(card).items():
        setattr(torch.cuda, name, value)
    _redirect_helpers(torch, card)
    OnTheCpu(card).__enter__()
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_in_mode(thread: threading.Thread) -> None:  # a mode is local to its thread
        with OnTheCpu(card):
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_in_mode  # type: ignore[attr-defined]


def _cuda_module(card: dict[str, Any]) -> dict[str, Any]:
    memory = card["vram_gb"] << 30
    major, minor = divmod(card["sm"], 10)
    properties = types.SimpleNamespace(
        name=card["name"], major=major, minor=minor, total_memory=memory, multi_processor_count=64
    )
    answers = {
        "is_available": card["visible"] > 0,
        "device_count": card["visible"],
        "current_device": 0,
        "get_device_name": card["name"],
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "get_arch_list": card["targets"],
        "is_bf16_supported": major >= 8,
        "is_current_stream_capturing": False,
        "mem_get_info": (memory, memory),
        "get_rng_state_all": [],
        "memory_summary": "The simulated card keeps no account of its memory.",
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("init", "synchronize", "set_device", "empty_cache", "set_rng_state_all")),
        **dict.fromkeys(("manual_seed", "manual_seed_all", "reset_peak_memory_stats")),
    }
    functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
    streams = {
        "Stream": _Stream,
        "current_stream": _Stream,
        "default_stream": _Stream,
        "Event": _Event,
    }
    return {**functions, **streams, **dict.fromkeys(("device", "stream"), contextlib.nullcontext)}


class _Stream:
    """The CPU has finished each call when it returns, so there is never anything to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    synchronize = wait_stream = wait_event = wait = __init__


class _Event(_Stream):
    def record(self, *_: Any) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, later: _Event) -> float:
        return (later.moment - self.moment) * 1000


def _redirect_helpers(torch: Any, card: dict[str, Any]) -> None:
    """These choose by the device's name, and never pass through a function mode."""
    import torch.cuda.nccl as nccl

    from .kernels import all_reduce

    autocast = torch.autocast.__init__

    def autocast_on_cpu(self: Any, device_type: str, *arguments: Any, **options: Any) -> None:
        autocast(self, "cpu" if device_type == "cuda" else device_type, *arguments, **options)

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        getattr(storage, "_untyped_storage", storage).simcard_index = 0
        return storage

    torch.autocast.__init__ = autocast_on_cpu
    torch.UntypedStorage.cuda = lambda storage, *_, **__: restore(storage, "cuda")
    torch.serialization.register_package(0, lambda _: None, restore)
    torch.compile = lambda model=None, **_: model or (lambda function: function)
    nccl.is_available = lambda _: True
    nccl.all_reduce = lambda tensors: all_reduce(tensors, card)
