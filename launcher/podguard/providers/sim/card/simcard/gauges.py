"""The few numbers that all processes of a pod share, in a file that each has mapped."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import time

from . import settings

_LAST_KERNEL, _GPU_MEMORY, _GPU_OWNER, _RECEIVED, _SENT, _LAST_SPIN = range(6)
_BUSY_FOR = 1.0


@functools.lru_cache(maxsize=None)
def _gauges() -> memoryview[float]:
    with contextlib.suppress(KeyError, OSError), open(settings()["gauges"], "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
    return memoryview(bytearray(64)).cast("d")  # a card that stands in no pod


def note_kernel() -> None:
    _gauges()[_LAST_KERNEL] = time.time()


def is_busy() -> bool:
    return time.time() - _gauges()[_LAST_KERNEL] < _BUSY_FOR


def note_spin() -> None:
    _gauges()[_LAST_SPIN] = time.time()


def is_spinning() -> bool:
    return time.time() - _gauges()[_LAST_SPIN] < _BUSY_FOR


def note_gpu_memory(count: int) -> None:
    _gauges()[_GPU_MEMORY], _gauges()[_GPU_OWNER] = count, os.getpid()


def gpu_memory() -> int:
    """Return what the latest process to use the card holds, for as long as it lives."""
    try:
        os.kill(int(_gauges()[_GPU_OWNER]) or os.getpid(), 0)
    except OSError:
        return 0
    return int(_gauges()[_GPU_MEMORY])


def note_received(count: int) -> None:
    _gauges()[_RECEIVED] += count


def received() -> int:
    return int(_gauges()[_RECEIVED])


def note_sent(count: int) -> None:
    _gauges()[_SENT] += count


def sent() -> int:
    return int(_gauges()[_SENT])
