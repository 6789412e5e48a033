"""What only the pod can tell about a job's end: what it left running, ran out of or hung in."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
from typing import Callable

from ..gate.probes import processes
from ..gate.probes.files import read_text
from ..gate.probes.processes import Family, Member
from ..gate.probes.workspace import try_a_write
from ..protocol.messages import Usage
from ..protocol.wire import STDERR
from .marks import Mark
from .output import Output
from .process import Process
from .state import AgentState
from .usage import STILL_FOR

JOB_MARK = "PODGUARD_JOB_MARK"
"""A variable that only the job's processes inherit, and not those of setup or `podguard exec`."""

_TIME_OFF_THE_GPU = 120
"""For so many seconds a worker may do other work: loading before it trains, and saving after."""
FAULT_HANDLER = "PYTHONFAULTHANDLER"
"""With it, a Python prints the stack of each thread when it gets SIGABRT."""
_MOST_SHOWN = 8
_TIME_TO_PRINT, _TIME_TO_COPY = 1.0, 0.05


def wait_for_workers(state: AgentState, helpers: Callable[[], list[int]]) -> None:
    """Wait for what a job has left running for as long as it keeps the GPU busy, or soon may."""
    began = last_busy = time.monotonic()
    while helpers() and not state.ending:
        usage, now = state.usage or Usage(), time.monotonic()
        if usage.gpu_percent and not usage.gpu_idle_for:
            last_busy = now
        if min(usage.still_for, now - began) >= STILL_FOR:
            return
        if now - last_busy >= _TIME_OFF_THE_GPU:
            return
        time.sleep(0.1)


def helpers_of(process: Process, mark: Mark) -> Callable[[], list[int]]:
    """Return a function that finds the processes in the job's session or with its mark."""

    def belongs_to_job(pid: int) -> bool:
        return (mark.is_on(pid) or process.is_in_session(pid)) and bool(processes.command_of(pid))

    return lambda: list(filter(belongs_to_job, processes.running()))


def has_a_full_disk(*folders: str) -> bool:
    """Whether a write to one of these fails. A volume over its quota still reports free space."""
    return any(map(try_a_write, folders))


def dump_stacks(family: Family, output: Output) -> None:
    """Write each process's place to the job's output, the oldest process last.

    All are stopped first, or one's end would wake the others from where they hung.
    """
    members = family.members()
    shown = [member for member in members if processes.command_of(member.pid)][:_MOST_SHOWN]
    waits = {each.pid: read_text(f"/proc/{each.pid}/wchan").strip("0\n") for each in shown}
    processes.send_signal((each.pid for each in members), signal.SIGSTOP)
    for each in reversed(shown):
        wait = f" in the kernel's {waits[each.pid]}" if waits[each.pid] else ""
        command = processes.command_of(each.pid)[:200]
        line = f"\npodguard: process {each.pid} was waiting{wait}: {command}\n"
        output.write(STDERR, line.encode())
        if _is_a_python(each.pid):
            output.write(STDERR, b"podguard: it is aborted, so that Python prints where.\n")
            _abort(each)
    processes.send_signal((each.pid for each in members), signal.SIGCONT)


def _is_a_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    return False


def _abort(member: Member) -> None:
    with contextlib.suppress(OSError):  # a core file would be taken for a result
        resource.prlimit(member.pid, resource.RLIMIT_CORE, (0, 0))
    processes.send_signal([member.pid], signal.SIGABRT)
    processes.send_signal([member.pid], signal.SIGCONT)
    deadline = time.monotonic() + _TIME_TO_PRINT
    while processes.command_of(member.pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(_TIME_TO_COPY)
