"""The RAM, CPUs and network of this container. Most of /proc describes the whole host instead."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from .files import read_number, read_text

_CGROUP = "sys/fs/cgroup"


class Traffic(NamedTuple):
    received: int
    sent: int


def host_memory(root: str = "/") -> int | None:
    total = re.search(r"MemTotal:\s+(\d+)", read_text(os.path.join(root, "proc/meminfo")))
    return int(total[1]) << 10 if total else None


def memory_limit(root: str = "/") -> int | None:
    names = ("memory.max", "memory/memory.limit_in_bytes")
    return next(filter(None, (read_number(os.path.join(root, _CGROUP, n)) for n in names)), None)


def memory(root: str = "/") -> int | None:
    """Return the bytes of RAM that the container may use."""
    return min(filter(None, (host_memory(root), memory_limit(root))), default=None)


def used_memory() -> int | None:
    """Return the bytes that the container uses, without the cache that the kernel can drop."""
    text = _read("/", "memory.stat") or _read("/", "memory/memory.stat")
    parts = re.findall(r"^(?:anon|shmem|rss) (\d+)", text, re.M)
    return sum(map(int, parts)) if parts else None


def memory_kills() -> int:
    """Return how many of the container's processes the kernel has killed for want of RAM."""
    text = _read("/", "memory.events") + _read("/", "memory/memory.oom_control")
    count = re.search(r"^oom_kill (\d+)", text, re.M)
    return int(count[1]) if count else 0


def cpus(root: str = "/") -> float | None:
    """Return the CPUs that the container may use: its share of time, or its cores if fewer."""
    listed = _read(root, "cpuset.cpus.effective") or _read(root, "cpuset/cpuset.cpus")
    ranges = re.findall(r"(\d+)(?:-(\d+))?", listed)
    cores = sum(int(last or first) - int(first) + 1 for first, last in ranges) or os.cpu_count()
    of_version_1 = _read(root, "cpu/cpu.cfs_quota_us") + _read(root, "cpu/cpu.cfs_period_us")
    quota = re.fullmatch(r"(\d+)\s+([1-9]\d*)\s*", _read(root, "cpu.max") or of_version_1)
    return min(filter(None, (cores, quota and int(quota[1]) / int(quota[2]))), default=None)


def traffic() -> Traffic:
    """Return the bytes that have entered and left the container."""
    rows = re.findall(
        r"^ *(?!lo:)[^\s:]+: *(\d+)(?: +\d+){7} +(\d+)", read_text("/proc/net/dev"), re.M
    )
    return Traffic(sum(int(row[0]) for row in rows), sum(int(row[1]) for row in rows))


def _read(root: str, name: str) -> str:
    return read_text(os.path.join(root, _CGROUP, name))
