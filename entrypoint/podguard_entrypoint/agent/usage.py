"""What setup or the job uses, read every few seconds, and whether it has done anything since."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any, Mapping, NamedTuple, Sequence

from ..child import Child, runs_a_module
from ..gate.probes import processes, resources
from ..gate.probes.processes import Family, Member, Work
from ..gate.probes.workspace import space_of
from ..gate.tables import load
from ..protocol.messages import Usage
from .guest import own_folder
from .output import Output
from .spinning import STILL_CPUS, Spin, is_collective
from .state import AgentState

# Up to these, a job counts as still: timers tick and connections are kept alive in a hung one.
_STILL_TRAFFIC, _STILL_READING = 1_000, 20_000  # bytes a second
_IDLE_PERCENT = 2
INTERVAL = 2.0
STILL_FOR = 2 * INTERVAL
"""After so long without a sign of life, what a job has left running is no longer waited for."""
_SAMPLES_IN_AN_IDLE_TIMEOUT = 4
_STALE_AFTER = 5  # intervals


class Reading(NamedTuple):
    """Counters and levels at one moment."""

    time: float
    work: Work | None
    """None where the job's processes cannot be seen, which is never taken for stillness."""
    gpus: Sequence[Mapping[str, Any]] = ()
    output: int = 0
    received: int = 0
    sent: int = 0
    own_traffic: int = 0
    transfer_ticks: int = 0
    ram: int | None = None
    disk: tuple[int, int] | None = None
    """Its size, and the bytes that are free."""
    connections: int = 0
    wants_a_cpu: bool = False
    """Whether a process is ready to run. On a crowded host it may get next to no time."""
    processes: frozenset[int] = frozenset()
    holds_an_unread_gpu: bool = False
    """Whether a process has a GPU open whose use cannot be read, and so may be working there."""
    members: Sequence[Member] = ()


class UsageTotals:
    def __init__(self, first: Reading) -> None:
        self.usage = Usage()
        self._last = first
        self._sums: dict[str, tuple[float, float]] = {}
        self._gpus_used: set[int] = set()
        self._first_ecc_errors: float | None = None
        self._spin = Spin()

    def add(self, now: Reading) -> Usage:
        last, usage, self._last = self._last, self.usage, now
        seconds = max(now.time - last.time, 1e-3)
        done = now.work.since(last.work) if now.work and last.work else None
        percents, memories, watts, errors = (
            [gpu[name] for gpu in now.gpus if gpu[name] is not None]
            for name in ("percent", "memory", "watts", "ecc_errors")
        )
        if errors and self._first_ecc_errors is None:
            self._first_ecc_errors = sum(errors)
        self._gpus_used.update(index for index, percent in enumerate(percents) if percent)
        levels = {
            "gpu_percent": sum(percents) / len(percents) if percents else None,
            "watts": sum(watts) if watts else None,
            "cpus": done and max(done.cpu_seconds, 0) / seconds,
        }
        means = {f"mean_{name}": self._mean(name, level, seconds) for name, level in levels.items()}
        gpu_memory, ram = max(memories, default=None), now.ram or (now.work and now.work.ram)
        is_gpu_idle = bool(percents) and max(percents) <= _IDLE_PERCENT
        is_quiet = done is not None and _is_quiet(done, last, now, seconds)
        is_at_rest = done is not None and done.cpu_seconds <= STILL_CPUS * seconds
        is_still = is_quiet and is_at_rest and not (any(percents) or now.wants_a_cpu)
        spins = self._spin.goes_on(now.gpus, last.members, now.members, seconds) and is_quiet
        counted = seconds
        if _has_traffic(last, now, seconds):
            counted = 0  # it may be ours, which proves nothing
            if now.transfer_ticks == last.transfer_ticks:
                is_still = spins = False
        moved = max(now.received - last.received, done.written if done else 0)
        fields: dict[str, Any] = {
            **levels,
            **means,
            "seconds": usage.seconds + seconds,
            "gpu_memory": gpu_memory,
            "ram": ram,
            "disk_size": now.disk and now.disk[0],
            "disk_free": now.disk and now.disk[1],
            "bytes_per_second": moved / seconds,
            "connections": now.connections,
            "peak_gpu_memory": max(filter(None, (gpu_memory, usage.peak_gpu_memory)), default=None),
            "peak_ram": max(filter(None, (ram, usage.peak_ram)), default=None),
            "gpus_used": len(self._gpus_used) if "gpu_percent" in self._sums else None,
            "new_ecc_errors": max(
                sum(errors) - (self._first_ecc_errors or 0), usage.new_ecc_errors
            ),
            "gpu_idle_for": usage.gpu_idle_for + seconds if is_gpu_idle else 0,
            "still_for": usage.still_for + counted if is_still else 0,
            "spinning_for": usage.spinning_for + counted if spins else 0,
            "is_collective": spins and is_collective(now.gpus, now.members),
        }
        self.usage = Usage(**fields)
        return self.usage

    def _mean(self, name: str, level: float | None, seconds: float) -> float | None:
        total, span = self._sums.get(name, (0, 0))
        if level is not None:
            total, span = self._sums[name] = (total + level * seconds, span + seconds)
        return total / span if span else None


class Sampler:
    """Samples in the background until it is closed.

    The GPUs are read by a child process, so that a sick driver cannot take the agent with it.
    """

    def __init__(self, state: AgentState, output: Output, family: Family, *, is_job: bool) -> None:
        self._state = state
        self._output = output
        self._family = family
        self._is_job = is_job
        self._interval = min(INTERVAL, (state.idle_timeout or 1e9) / _SAMPLES_IN_AN_IDLE_TIMEOUT)
        self._closed = threading.Event()
        self._child: Child | None = None
        self._gpus: tuple[float, Sequence[Any]] = (0, ())
        threading.Thread(target=self._sample, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        totals = UsageTotals(self._read())
        # Most of a short job is its start, with which the child is not to compete.
        if self._closed.wait(self._interval / 4):
            return
        with contextlib.ExitStack() as cleanup:
            if uuids := self._uuids():
                order = {"uuids": uuids, "interval": self._interval}
                with contextlib.suppress(OSError):
                    self._child = cleanup.enter_context(Child.of_module("gate.probes.nvml", order))
            while not self._closed.wait(self._interval):
                usage = totals.add(self._read())
                if not self._closed.is_set():
                    self._state.note_usage(usage)

    def _uuids(self) -> list[str]:
        """Return the GPUs to read. NVML describes the whole card, which a slice shares."""
        report = self._state.second_gate if self._is_job else None
        gpus = report.survey.gpus if report else ()
        return [gpu.uuid for gpu in gpus if gpu.uuid and not gpu.mig]

    def _read(self) -> Reading:
        members, traffic, gpus = self._members(), resources.traffic(), self._latest_of_the_gpus()
        is_unread = self._is_job and all(gpu["percent"] is None for gpu in gpus)
        disks = filter(None, map(space_of, (self._state.folder, own_folder())))
        return Reading(
            time=time.monotonic(),
            work=processes.work_of(members) if members else None,
            gpus=gpus,
            output=self._output.size,
            received=traffic.received,
            sent=traffic.sent,
            own_traffic=self._state.own_traffic,
            transfer_ticks=self._state.transfer_ticks,
            ram=resources.used_memory() if self._state.has_own_container else None,
            disk=min(disks, key=lambda space: space[1], default=None),
            connections=0 if self._is_job else processes.connections_of(members),
            processes=frozenset(member.pid for member in members),
            wants_a_cpu=any(member.is_runnable for member in members),
            holds_an_unread_gpu=is_unread and processes.any_uses_a_gpu(m.pid for m in members),
            members=members,
        )

    def _members(self) -> list[Member]:
        """Return whatever may work for the command, such as a server that setup has started."""
        if not self._state.has_own_container:
            return without_editors(self._family.members())
        others = processes.all_but(os.getpid())
        return without_editors([each for each in others if not self._is_ours(each)])

    def _is_ours(self, member: Member) -> bool:
        """Whether a process reads the GPUs or sends results beside the job. It may have ended."""
        if not self._is_job or member.parent != os.getpid():
            return False
        command = processes.command_of(member.pid)
        return not command or runs_a_module(command)

    def _latest_of_the_gpus(self) -> Sequence[Any]:
        with contextlib.suppress(TimeoutError):
            while self._child and (message := self._child.receive(0)):
                self._gpus = (time.monotonic(), message["gpus"])
        at, gpus = self._gpus
        return gpus if time.monotonic() - at < _STALE_AFTER * self._interval else ()


def without_editors(members: list[Member]) -> list[Member]:
    """An editor's server writes its log for hours after its window was closed."""
    folders = (os.path.expanduser(f"~/{n}/") for n in load("files")["editors_in_the_home_folder"])
    if not (there := tuple(filter(os.path.isdir, folders))):
        return members
    return [each for each in members if not processes.command_of(each.pid).startswith(there)]


def _is_quiet(done: Work, last: Reading, now: Reading, seconds: float) -> bool:
    """Whether nothing shows work, leaving aside how busy the GPUs and CPUs are."""
    return (
        (now.output, now.processes) == (last.output, last.processes)
        and not now.holds_an_unread_gpu
        and done.cpu_seconds >= 0
        and not (done.written or done.page_faults)
        and done.read <= _STILL_READING * seconds
    )


def _has_traffic(last: Reading, now: Reading, seconds: float) -> bool:
    traffic = now.received + now.sent - last.received - last.sent
    return traffic - (now.own_traffic - last.own_traffic) > _STILL_TRAFFIC * seconds
