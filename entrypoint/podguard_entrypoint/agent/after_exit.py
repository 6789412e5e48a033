"""What only the pod can tell about a job's end: what it left running, and what it ran out of."""

from __future__ import annotations

import time
from typing import Callable

from ..probes import processes
from ..probes.workspace import try_a_write
from .process import Process
from .sampling import INTERVAL
from .state import AgentState

JOB_MARK = "PODGUARD_JOB_MARK"
"""A variable that only the job's processes inherit, and not those of setup or `podguard exec`."""

_TIME_OFF_THE_GPU = 120
"""For so many seconds a worker may do other work: loading before it trains, and saving after."""
_STILL_FOR = 2 * INTERVAL


def wait_for_workers(state: AgentState, helpers: Callable[[], list[int]]) -> None:
    """Wait for what a job has left running for as long as it keeps the GPU busy, or soon may."""
    began = last_busy = time.monotonic()
    while helpers() and not state.ending:
        usage, now = state.usage or {}, time.monotonic()
        if usage.get("gpu_percent") and not usage.get("gpu_idle_for"):
            last_busy = now
        if min(usage.get("still_for", 0), now - began) >= _STILL_FOR:
            return
        if now - last_busy >= _TIME_OFF_THE_GPU:
            return
        time.sleep(0.1)


def helpers_of(process: Process, mark: str) -> Callable[[], list[int]]:
    """Return a function that finds the processes in the job's session or with its mark."""

    def is_the_jobs(pid: int) -> bool:
        is_marked = f"{JOB_MARK}={mark}" in processes.variables_of(pid)
        return (is_marked or process.is_in_session(pid)) and bool(processes.command_of(pid))

    return lambda: list(filter(is_the_jobs, processes.running()))


def has_a_full_disk(*folders: str) -> bool:
    """Whether a write to one of these fails. A volume over its quota still reports free space."""
    return any(map(try_a_write, folders))
