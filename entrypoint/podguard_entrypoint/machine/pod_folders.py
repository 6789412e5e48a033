"""A pod on a user's own machine: its folder, its keeper, and which processes are its own."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import time

from .. import storage
from ..agent.marks import PodMark
from ..files.tree import is_within
from ..gate.probes import processes
from ..gate.probes.files import entries, read_text
from ..protocol import wire
from ..protocol.machine import PodOrder, PodSighting

CODE = os.path.abspath(os.path.join(__file__, *[os.pardir] * 3))
SOCKET = "agent"
_REMOVED, _LOG = "removed-", ".log"
_UNKILLABLE_AFTER = _TIME_TO_CONNECT = 5.0
_CODE_LASTS = 30 * 86400  # longer than a job waits in a queue


class PodFolder:
    def __init__(self, path: str) -> None:
        """Raises LookupError if the folder is no pod's."""
        record = storage.load(os.path.join(path, "pod.json"))
        if record is None:
            raise LookupError(f"there is no pod in {path}")
        self.path = path
        self.order = wire.decode(PodOrder, record["order"])
        self.code: str = record["code"]
        self.log = log_of(os.path.dirname(path), self.order.name)
        self.door = os.path.join(path, "door")
        self._keeper = os.path.join(path, "keeper.json")
        self.mark = PodMark(self.order.name)

    @classmethod
    def make(cls, runs: str, order: PodOrder) -> PodFolder:
        try:
            os.mkdir(path := os.path.join(runs, order.folder), 0o700)
        except FileExistsError:
            os.mkdir(path := os.path.join(runs, order.name), 0o700)
        try:
            os.mkdir(os.path.join(path, "door"))
            record = {"order": wire.encode(order), "code": CODE}
            storage.save(os.path.join(path, "pod.json"), record)
        except OSError:
            _remove(path, set())
            raise
        return cls(path)

    def note_keeper(self, pid: int) -> None:
        storage.save(self._keeper, [os.uname().nodename, *_identity(pid)])

    def forget_keeper(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._keeper)

    def keeper(self) -> int | None:
        """Return the keeper's process id, if it runs on this machine."""
        _, *identity = storage.load(self._keeper) or [None]
        is_alive = identity and _identity(identity[0]) == identity
        return identity[0] if is_alive and processes.command_of(identity[0]) else None

    def connect(self) -> socket.socket:
        """Return a connection to the agent. Raises OSError."""
        with contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(_TIME_TO_CONNECT)
            door = os.open(self.door, os.O_RDONLY)
            try:
                connection.connect(f"/proc/self/fd/{door}/{SOCKET}")  # the path may be too long
            finally:
                os.close(door)
            cleanup.pop_all()
            return connection

    def runs_here(self) -> bool:
        """A job goes on although somebody has killed its keeper."""
        if self.keeper():
            return True
        with contextlib.suppress(OSError):
            if self._kept_on() == os.uname().nodename:
                self.connect().close()
                return True
        return False

    def sighting(self) -> PodSighting:
        """Machines may share a home folder, and one cannot see another's processes."""
        host, runs_here = self._kept_on(), self.runs_here()
        has_died = host == os.uname().nodename and not runs_here
        return PodSighting(self.order.name, True, None if has_died else host, runs_here)

    def end_processes(self) -> None:
        """Kill all that descends from the keeper or bears the pod's mark, but for the keeper."""
        deadline = time.monotonic() + _UNKILLABLE_AFTER
        while (own := self._processes()) and time.monotonic() < deadline:
            processes.send_signal(own, signal.SIGKILL)
            time.sleep(0.01)

    def remove(self) -> None:
        """Its name is free at once, however long the files take."""
        runs = os.path.dirname(self.path)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path, os.path.join(runs, _REMOVED + self.order.name))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.log)
        _tidy(runs)

    def _kept_on(self) -> str | None:
        record = storage.load(self._keeper)
        return str(record[0]) if record else None

    def _processes(self) -> list[int]:
        keeper = self.keeper()
        seen = filter(None, map(processes.member_with, processes.running()))
        own = {keeper}
        for each in sorted(seen, key=lambda each: (each.started, each.pid)):
            if each.parent in own or self.mark.is_on(each.pid):
                own.add(each.pid)
        return [pid for pid in own - {keeper} if pid and processes.command_of(pid)]


def all_in(runs: str) -> list[PodFolder]:
    found = []
    for entry in (each for each in entries(runs) if not each.name.startswith(_REMOVED)):
        with contextlib.suppress(LookupError):
            found.append(PodFolder(entry.path))
    return found


def find(runs: str, name: str) -> PodFolder | None:
    return next((each for each in all_in(runs) if each.order.name == name), None)


def sightings(runs: str) -> list[PodSighting]:
    logged = (each.name[: -len(_LOG)] for each in entries(runs) if each.name.endswith(_LOG))
    found = {name: PodSighting(name, has_begun=False) for name in logged}
    found.update((each.order.name, each.sighting()) for each in all_in(runs))
    return list(found.values())


def log_of(runs: str, name: str) -> str:
    return os.path.join(runs, name + _LOG)


def _identity(pid: int) -> list[int | str | None]:
    """Return what no later process with this id will have."""
    member = processes.member_with(pid)
    return [pid, member and member.started, read_text("/proc/sys/kernel/random/boot_id")]


def _tidy(runs: str) -> None:
    """Remove the folders of deleted pods, and the code of releases that are no longer used."""
    points = (line.split()[4] for line in read_text("/proc/self/mountinfo").splitlines())
    mounts = {re.sub(r"\\(\d{3})", lambda octal: chr(int(octal[1], 8)), each) for each in points}
    in_use = {CODE, *(each.code for each in all_in(runs))}
    for entry in entries(runs):
        with contextlib.suppress(OSError):
            is_old = time.time() - entry.stat().st_mtime > _CODE_LASTS
            is_spent = entry.name.startswith("code-") and is_old and entry.path not in in_use
            if is_spent or entry.name.startswith(_REMOVED):
                _remove(entry.path, {each for each in mounts if is_within(each, entry.path)})


def _remove(top: str, mounts: set[str]) -> None:
    """What a job has mounted in its folder is not the pod's, and stays."""
    folders = [top]
    for folder in folders:
        with contextlib.suppress(OSError):
            os.chmod(folder, 0o700)
        for entry in (each for each in entries(folder) if each.path not in mounts):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    os.unlink(entry.path)
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
