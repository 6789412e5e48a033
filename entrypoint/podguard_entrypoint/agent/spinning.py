"""Tells GPUs and CPUs that spin in a wait, as in a hung collective, from those that work."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ..gate.facts import variables_in
from ..gate.probes import processes
from ..gate.probes.processes import Member

STILL_CPUS = 0.02
"""Up to this, a process counts as still: timers tick in one that hangs."""
_A_CONTEXT = 100 << 20
"""A GPU with less memory in use has no process on it."""
_FULL_PERCENT = 95
_LOW_SHARE_OF_POWER = 0.6  # a hung A100 drew 84 of 300 W; small cards idle nearer to their limit
_FLAT_WITHIN = 0.15
_STILL_PAGES = 20  # a second


class Spin:
    """Follows a job's samples. The caller sees to it that nothing is written, read or sent."""

    def __init__(self) -> None:
        self._watts: dict[int, float] = {}
        """What each GPU that spins drew when it began."""

    def goes_on(
        self,
        gpus: Sequence[Mapping[str, Any]],
        before: Sequence[Member],
        members: Sequence[Member],
        seconds: float,
    ) -> bool:
        """Whether the GPUs that spun still do, at flat power, and nothing else works."""
        watts = {index: gpu["watts"] for index, gpu in enumerate(gpus) if _spins(gpu)}
        is_flat = watts.keys() == self._watts.keys() and all(
            abs(watts[index] - first) <= first * _FLAT_WITHIN
            for index, first in self._watts.items()
        )
        if not (watts and is_flat):
            self._watts = watts
            return False
        others = [gpu for index, gpu in enumerate(gpus) if index not in watts]
        if any(gpu["percent"] != 0 for gpu in others):
            return False
        earlier = {member.pid: member for member in before}
        pairs = [(earlier.get(member.pid, member), member) for member in members]
        if sum(now.new_pages - then.new_pages for then, now in pairs) > _STILL_PAGES * seconds:
            return False
        busy = [n for then, n in pairs if n.cpu_seconds - then.cpu_seconds > STILL_CPUS * seconds]
        # A rank whose GPU rests may be working on the CPU, while the others wait for it.
        if any((gpu["memory"] or 0) >= _A_CONTEXT for gpu in others):
            return len(busy) <= len(watts) and all(_gpu_of(each) in watts for each in busy)
        return len(busy) <= len(watts)


def is_collective(gpus: Sequence[Mapping[str, Any]], members: Sequence[Member]) -> bool:
    """Whether a job's GPUs may be waiting for each other."""
    in_use = sum((gpu["memory"] or 0) >= _A_CONTEXT for gpu in gpus)
    return in_use > 1 and any(map(processes.is_in_a_group, members))


def _spins(gpu: Mapping[str, Any]) -> bool:
    """Whether a GPU is in full use, at low power and without touching its memory."""
    is_low = 0 < (gpu["watts"] or 0) < (gpu["power_limit"] or 0) * _LOW_SHARE_OF_POWER
    return (
        is_low
        and gpu["percent"] is not None
        and gpu["percent"] >= _FULL_PERCENT
        and gpu["memory_percent"] == 0
    )


def _gpu_of(member: Member) -> int | None:
    """Return the GPU that a launcher such as torchrun has given a process."""
    variables = variables_in(processes.variables_of(member.pid))
    rank = variables.get("LOCAL_RANK", "")
    return int(rank) if rank.isdigit() else None
