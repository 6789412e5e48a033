"""What a faulty or poor card does to its kernels, its memory and its speed."""

from __future__ import annotations

import os
import time
from typing import Any

WATTS = 350
_SLOWED_TO = {"slow": 0.4, "power-brake": 0.25, "overheats": 0.7}
_UNDER_LOAD = "addmm_"


def power_limit(card: dict[str, Any]) -> float:
    return 200 if card["fault"] == "power-capped" else float(card.get("watts") or WATTS)


def share_of_speed(card: dict[str, Any], kind: str, gpu: int) -> float:
    """Power buys less and less: 57% of it has given 53% of the speed, and 70% gave 82% or more."""
    power = power_limit(card) / WATTS if kind == "tflops" else 1
    share = power * 0.93 if power < 0.6 else min(0.5 + power / 2, 1)
    return share * _SLOWED_TO.get(card["fault"], 1) * (card.get("last_gpus_speed", 1) if gpu else 1)


def memory_taken(card: dict[str, Any], total: int) -> int:
    is_taken = card["fault"] == "memory-taken" and time.time() < card.get("freed_at", 1e99)
    return int(total * 0.8) if is_taken else 0


def before_kernel(card: dict[str, Any], name: str, arguments: Any, gpu: int) -> None:
    fault = card["fault"]
    if fault == "ecc-under-load" and name == _UNDER_LOAD:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if fault == "bad-second-gpu" and gpu and name == "matmul":
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    errors, dtype = card.get("errors", {}), getattr(arguments and arguments[0], "dtype", "")
    if error := errors.get(name) or errors.get(f"{name} {dtype}"):
        raise RuntimeError(error)
    is_outer_product = name == "bmm" and arguments[0].shape[-1] == 1
    if (
        is_outer_product
        and card.get("lacks_compiler")
        and not os.getenv("TORCH_DISABLE_NATIVE_JIT")
    ):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


def spoil(card: dict[str, Any], name: str, result: Any) -> None:
    fault = card["fault"]
    if fault == "wrong-once" and name == "matmul" and not os.path.exists(card["broken_mark"]):
        open(card["broken_mark"], "w").close()
        fault = "wrong-results"
    if fault == "wrong-results" and name in ("add", "mul", "matmul"):
        result.data.view(-1)[:1] += 1
    elif fault == "nan-under-load" and name == _UNDER_LOAD:
        result.data.view(-1)[-1:] = float("nan")
    elif fault == "bad-memory" and name == "bitwise_xor":
        result.data.view(-1)[:1] |= 1  # a bit that is stuck
