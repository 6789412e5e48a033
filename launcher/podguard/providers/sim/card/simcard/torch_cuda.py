"""Makes `torch.cuda` and `torch.accelerator` describe the simulated card."""

from __future__ import annotations

import collections
import sys
import time
import types
from typing import Any, Callable

from . import gauges, scale
from .limits import NotSimulatedError

_NOTHING_TO_DO = (
    *("init", "synchronize", "empty_cache", "ipc_collect", "set_stream", "set_sync_debug_mode"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated"),
    *("reset_max_memory_cached", "range_push", "range_pop", "mark"),
)
_ALWAYS_ZERO = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_cached", "max_memory_cached", "utilization", "memory_usage", "device_memory_used"),
)
_MODULES = ("cuda", "cuda.random", "cuda.memory", "cuda.nvtx", "accelerator", "accelerator.memory")


def patch(torch: Any, card: dict[str, Any]) -> None:
    """Replace each function wherever it is, since libraries also call it by its longer name."""
    replacements = {**_facts(torch, card), **_state(torch)}
    for module in filter(None, (sys.modules.get(f"torch.{name}") for name in _MODULES)):
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, replacements[name])
    torch.cuda._lazy_init = _refuse


def _facts(torch: Any, card: dict[str, Any]) -> dict[str, Any]:
    memory = card["vram_gb"] << 30
    free = scale.free_memory() or memory
    major, minor = divmod(card["sm"], 10)
    properties = types.SimpleNamespace(
        name=card["name"], major=major, minor=minor, total_memory=memory, multi_processor_count=64
    )
    answers = {
        **dict.fromkeys(_NOTHING_TO_DO),
        **dict.fromkeys(_ALWAYS_ZERO, 0),
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported"), major >= 8),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (free, memory)),
        "is_available": card["visible"] > 0,
        "device_count": card["visible"],
        "current_accelerator": torch.device("cuda"),
        "get_device_name": card["name"],
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "get_arch_list": card["targets"],
        "can_device_access_peer": True,
        "is_current_stream_capturing": False,
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "The simulated card keeps no account of its memory.",
    }
    return {name: _always(answer) for name, answer in answers.items()}


def _state(torch: Any) -> dict[str, Any]:
    """Random numbers come from the CPU's generator, so that is the one to save and restore."""

    def set_device(device: Any) -> None:
        Current.index = (device if isinstance(device, int) else torch.device(device).index) or 0

    return {
        **dict.fromkeys(("Stream", "current_stream", "default_stream"), _Stream),
        **dict.fromkeys(("device", "device_of", "device_index", "stream"), _NoChange),
        **dict.fromkeys(("set_device", "set_device_index"), set_device),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: Current.index),
        "Event": _Event,
        "_sleep": lambda _cycles: gauges.note_spin(),
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state": lambda state, *_, **__: torch.set_rng_state(state.cpu()),
        "set_rng_state_all": lambda states: [torch.set_rng_state(each.cpu()) for each in states],
    }


class Current:
    index = 0
    """The GPU that `cuda` without a number stands for."""


class _NoChange:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> Any:
        return self

    __exit__ = __init__


class _Stream(_NoChange):
    """The CPU has finished each call when it returns, so there is never anything to wait for."""

    synchronize = wait_stream = wait_event = wait = _NoChange.__init__

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


class _Event(_Stream):
    def record(self, *_: Any) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, later: _Event) -> float:
        return (later.moment - self.moment) * 1000


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _refuse() -> None:
    """Stand in for the function that every real use of the driver begins with."""
    raise NotSimulatedError(f"{sys._getframe(1).f_code.co_name}, which needs a real GPU")
