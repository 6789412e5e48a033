"""Finds the processes of a command, and adds up what they have done."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable, NamedTuple

from . import processes
from .files import read_text

# They report on a job for as long as it exists, so they would keep a hung one alive.
_MONITORS = ("wandb-core", "wandb-service", "gpu_stats", "nvidia-smi")
_CONNECTED_OR_CONNECTING = ("01", "02")


class Member(NamedTuple):
    pid: int
    name: str
    is_runnable: bool
    parent: int
    session: int
    started: int
    cpu_seconds: float
    """With those of the children that it has waited for, as is the next."""
    page_faults: int
    ram: int


class Work(NamedTuple):
    """Totals over some processes. They fall when one ends that no other waits for."""

    cpu_seconds: float
    read: int
    written: int
    page_faults: int
    ram: int

    def since(self, earlier: Work) -> Work:
        return Work._make(now - then for now, then in zip(self, earlier))


class Family:
    """The processes in a command's session or with its mark, and all that those have started."""

    def __init__(self, session: int, mark: str) -> None:
        self._session = session
        self._mark = mark
        self._known: set[int] = set()
        self._unrelated: set[int] = set()

    def members(self) -> list[Member]:
        """Return them, the oldest first. A process that is not one of them is read only once."""
        running = set(processes.running())
        found: dict[int, Member] = {}
        candidates = filter(None, map(_member, running - self._unrelated))
        for each in sorted(candidates, key=lambda each: (each.started, each.pid)):
            is_related = each.session == self._session or each.parent in found
            if is_related or each.pid in self._known or self._is_marked(each.pid):
                found[each.pid] = each
        self._known, self._unrelated = set(found), running - found.keys()
        return _without_monitors(found.values())

    def _is_marked(self, pid: int) -> bool:
        return self._mark in processes.variables_of(pid)


def all_but(*pids: int) -> list[Member]:
    """Return every other process that can be seen."""
    others = (pid for pid in processes.running() if pid not in pids)
    return _without_monitors(filter(None, map(_member, others)))


def work_of(members: list[Member]) -> Work:
    counts = [read_text(f"/proc/{each.pid}/io").split() for each in members]
    return Work(
        cpu_seconds=sum(each.cpu_seconds for each in members),
        read=sum(int(words[1]) for words in counts if words),
        written=sum(int(words[3]) for words in counts if words),
        page_faults=sum(each.page_faults for each in members),
        ram=sum(each.ram for each in members),
    )


def connections_of(members: list[Member]) -> int:
    rows = [
        line.split() for n in ("tcp", "tcp6") for line in read_text(f"/proc/net/{n}").split("\n")
    ]
    sockets = {
        f"socket:[{row[9]}]" for row in rows if row[9:] and row[3] in _CONNECTED_OR_CONNECTING
    }
    return sum(path in sockets for path, _ in processes.open_files(each.pid for each in members))


def _without_monitors(members: Iterable[Member]) -> list[Member]:
    return [each for each in members if not each.name.startswith(_MONITORS)]


def _member(pid: int) -> Member | None:
    with contextlib.suppress(OSError, IndexError, ValueError):
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read(4096).rpartition(b")")
        fields = tail.split()  # proc(5) numbers these from 3
        return Member(
            pid,
            name=head.partition(b"(")[2].decode(errors="replace"),
            is_runnable=fields[0] == b"R",
            parent=int(fields[1]),
            session=int(fields[3]),
            started=int(fields[19]),
            cpu_seconds=sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK"),
            page_faults=int(fields[9]) + int(fields[10]),
            ram=int(fields[21]) * os.sysconf("SC_PAGE_SIZE"),
        )
    return None
