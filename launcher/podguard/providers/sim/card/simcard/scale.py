"""Makes the card a scale model for the gate's load, which a CPU could neither hold nor finish.

The same code runs and is compared, on small sizes, and is timed by the work that it asks for.
"""

from __future__ import annotations

import sys
from typing import Any

from . import faults, settings

_USUAL = {"tflops": 100, "gb_per_s": 900, "host_gb_per_s": 24, "link_gb_per_s": 15}
_FREE_BYTES = 5 << 10


class _Clock:
    seconds = 0.0


def patch(load: Any) -> None:
    load.SIDE = settings().get("side", 64)
    load.BLOCK = 1 << 16
    load.MATMUL_SECONDS = load.ROUND_SECONDS = load.COPY_SECONDS = 0
    load.perf_counter = _now


def free_memory() -> int | None:
    """Return what the gate's workers are told. A job is told the whole card's."""
    is_a_worker = any(word.startswith("gate.kernels.") for word in sys.argv)
    return _FREE_BYTES if is_a_worker else None


def spend(card: dict[str, Any], kind: str, amount: float, gpu: int = 0) -> None:
    """Let the time pass that so many operations or bytes take."""
    rate = card.get(kind, _USUAL[kind]) * (1e12 if kind == "tflops" else 1e9)
    _Clock.seconds += amount / rate / faults.share_of_speed(card, kind, gpu)


def _now() -> float:
    _Clock.seconds += 1e-15  # no two readings are alike
    return _Clock.seconds
