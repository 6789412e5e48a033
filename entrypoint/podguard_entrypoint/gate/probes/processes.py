"""The processes in this container, as far as /proc shows them, and what they have used."""

from __future__ import annotations

import contextlib
import os
from functools import lru_cache
from typing import Callable, Iterable, Iterator, NamedTuple

from .files import entries, read_text

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")
# They report on a job for as long as it exists, so they would keep a hung one alive.
_MONITORS = ("wandb-core", "wandb-service", "gpu_stats", "nvidia-smi")
_STORE_OF_TORCH = "pt_tcpstore_uv"  # a thread, which answers the heartbeats of hung ranks too
_OF_A_GROUP = ("pt_nccl", _STORE_OF_TORCH)
_TRIES = 3
_CONNECTED_OR_CONNECTING = ("01", "02")


def running() -> list[int]:
    return [int(entry.name) for entry in entries("/proc") if entry.name.isdigit()]


def variables_of(pid: int) -> list[str]:
    """Return the NAME=VALUE words that a process started with. One that has ended has none."""
    return read_text(f"/proc/{pid}/environ").split("\0")


def command_of(pid: int) -> str:
    return " ".join(read_text(f"/proc/{pid}/cmdline", 1000).replace("\0", " ").split())


def being_written() -> dict[str, bool]:
    """Return the files that some process has open for writing, and whether only to append."""
    paths: dict[str, bool] = {}
    for path, details in open_files(running()):
        if path.startswith("/") and not path.startswith("/dev/"):
            with contextlib.suppress(IndexError, ValueError):
                flags = int(read_text(details).split("flags:")[1].split()[0], 8)
                if flags & os.O_ACCMODE:
                    paths[path] = paths.get(path, True) and bool(flags & os.O_APPEND)
    return paths


def any_uses_a_gpu(pids: Iterable[int]) -> bool:
    return any(path.startswith(_GPU_DEVICES) for path, _ in open_files(pids))


def open_files(pids: Iterable[int]) -> Iterator[tuple[str, str]]:
    """Yield each open file, and the file that tells how it was opened."""
    for pid in pids:
        for descriptor in entries(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(descriptor.path), f"/proc/{pid}/fdinfo/{descriptor.name}"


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
    new_pages: int
    """How many it has touched for the first time. A process that only spins touches none."""
    threads: int = 1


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

    def __init__(self, session: int, is_marked: Callable[[int], bool]) -> None:
        self._session = session
        self._is_marked = is_marked
        self._known: set[int] = set()
        self._unrelated: set[int] = set()

    def members(self) -> list[Member]:
        """Return them, the oldest first. A process that is not one of them is read only once."""
        alive = set(running())
        found: dict[int, Member] = {}
        candidates = filter(None, map(member_with, alive - self._unrelated))
        for process in sorted(candidates, key=lambda each: (each.started, each.pid)):
            is_related = process.session == self._session or process.parent in found
            if is_related or process.pid in self._known or self._is_marked(process.pid):
                found[process.pid] = process
        self._known, self._unrelated = set(found), alive - found.keys()
        return _without_monitors(found.values())


def all_but(*pids: int) -> list[Member]:
    """Return every other process that can be seen."""
    others = (pid for pid in running() if pid not in pids)
    return _without_monitors(filter(None, map(member_with, others)))


def work_of(members: list[Member]) -> Work:
    counts = [_read_and_written(member) for member in members]
    return Work(
        cpu_seconds=sum(member.cpu_seconds for member in members),
        read=sum(read for read, _ in counts),
        written=sum(written for _, written in counts),
        page_faults=sum(member.page_faults for member in members),
        ram=sum(member.ram for member in members),
    )


def is_in_a_group(member: Member) -> bool:
    """Whether a process exchanges data with others' GPUs. torch loads NCCL even if it does not."""
    if any(name.startswith(_OF_A_GROUP) for name in _threads_of(member).values()):
        return True
    libraries = read_text(f"/proc/{member.pid}/maps")
    return "/libnccl" in libraries and "/libtorch" not in libraries


def connections_of(members: list[Member]) -> int:
    rows = [
        line.split() for n in ("tcp", "tcp6") for line in read_text(f"/proc/net/{n}").split("\n")
    ]
    sockets = {
        f"socket:[{row[9]}]" for row in rows if row[9:] and row[3] in _CONNECTED_OR_CONNECTING
    }
    return sum(path in sockets for path, _ in open_files(member.pid for member in members))


def _read_and_written(member: Member) -> tuple[int, int]:
    """Return a process's bytes, less those that torch's store has written to its sockets."""
    stores = [task for task, name in _threads_of(member).items() if name == _STORE_OF_TORCH]
    for _ in range(_TRIES):
        before = sum(_counts_in(store)[1] for store in stores)
        read, written = _counts_in(f"/proc/{member.pid}")
        if before == sum(_counts_in(store)[1] for store in stores):
            break
    return read, written - before


def _counts_in(folder: str) -> tuple[int, int]:
    words = read_text(f"{folder}/io").split()
    return (int(words[1]), int(words[3])) if words else (0, 0)


def _threads_of(member: Member) -> dict[str, str]:
    """Return the folder and name of each. They are read again when their number changes."""
    return _named_threads(member.pid, member.started, member.threads) if member.threads > 1 else {}


@lru_cache(maxsize=256)
def _named_threads(pid: int, *_: int) -> dict[str, str]:
    tasks = (entry.path for entry in entries(f"/proc/{pid}/task"))
    return {task: read_text(f"{task}/comm").strip() for task in tasks}


def _without_monitors(members: Iterable[Member]) -> list[Member]:
    return [member for member in members if not member.name.startswith(_MONITORS)]


def member_with(pid: int) -> Member | None:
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
            new_pages=int(fields[7]) + int(fields[8]),
            threads=int(fields[17]),
        )
    return None


def send_signal(pids: Iterable[int], number: int) -> None:
    """Signal those that still exist."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
