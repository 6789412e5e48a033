"""A lock for each GPU, which all of a machine's users see, and which ends with its holders.

It is the name of an abstract socket on which nobody listens, so there is no file to leave behind.
"""

from __future__ import annotations

import contextlib
import socket
from typing import Iterable

from ..gate.probes.files import read_text
from ..protocol.machine import MachineGpu

_PREFIX = "podguard-gpu-"


def take(gpus: Iterable[MachineGpu], until: contextlib.ExitStack) -> list[int]:
    """Return descriptors that hold the locks. Raises OSError if another has one."""
    locks = []
    for gpu in gpus:
        lock = until.enter_context(socket.socket(socket.AF_UNIX))
        lock.bind(f"\0{_PREFIX}{gpu.lock}")
        locks.append(lock.fileno())
    return locks


def taken() -> set[str]:
    words = read_text("/proc/net/unix", 1 << 26).split()
    return {word.partition(_PREFIX)[2] for word in words if word.startswith(f"@{_PREFIX}")}
