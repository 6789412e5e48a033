"""The agent's state and clocks, kept on the volume so that a restart changes neither."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Mapping, NamedTuple, Sequence

from .. import storage
from ..files.local import LocalTree
from ..gate.probes.resources import Traffic, traffic
from ..gate.report import Report
from ..protocol import wire
from ..protocol.messages import (
    INPUTS,
    PROJECT,
    WANTED,
    AgentPhase,
    Collected,
    Ending,
    Failure,
    PodSettings,
    Software,
    Usage,
)
from . import clock

_SAVE_CLOCKS_EVERY = 5.0
_LOOKS_LIKE_A_STOP = 60.0
_BYTES_AROUND_A_MESSAGE = 1500  # headers, with those that a proxy adds
_TIME_TO_BE_FOUND = 30.0  # the launcher looks only now and then for a pod that it has started
_RESERVE = 1 << 18
_KEPT_BETWEEN_JOBS = (
    "revision",
    "contact",
    "alive",
    "settings",
    "tool_caches",
    "inventory",
    "software",
    "software_stamp",
    "ready_at",
    "last_setup",
    "last_pass",
)


class DoneSetup(NamedTuple):
    fingerprint: str | None
    python: str | None
    installed: Mapping[str, str] | None


class PassedGate(NamedTuple):
    fingerprint: str | None
    report: Report


class Stored:
    """What outlives a restart. Moments are by the agent's clock."""

    revision: int = 0
    boots: int = 0
    run: str | None = None
    attempt: int | None = None
    settings: PodSettings | None = None
    python: str | None = None
    folders_of_commands: Sequence[str] = ()
    """Those of the Pythons under a guest's own."""
    installed: Mapping[str, str] | None = None
    phase: str = AgentPhase.NEW
    since: float = 0
    """When the phase began."""
    contact: float = 0
    """When the launcher last called."""
    alive: float = 0
    expires: float | None = None
    """When the budget is spent."""
    downloaded: int = 0
    uploaded: int = 0
    job_started: float | None = None
    tool_caches: Sequence[str] = ()
    """The caches that the job's variables name."""
    inventory: dict[str, Any] | None = None
    """The packages that the job found."""
    software: Software | None = None
    software_stamp: str | None = None
    """The stamp of the packages that it describes."""
    ready_at: float | None = None
    """When the job was ready, by the clock that files are stamped with."""
    usage: Usage | None = None
    ending: str | None = None
    ending_since: float | None = None
    exit_code: int | None = None
    first_gate: Report | None = None
    second_gate: Report | None = None
    recheck: Report | None = None
    is_rechecking: bool = False
    failure: Failure | None = None
    disk_full: bool = False
    out_of_memory: bool = False
    left_running: Sequence[str] = ()
    failed_node: str | None = None
    holds_results: bool = False
    delivered: Collected | None = None
    sending_until: float | None = None
    """Until when a transfer counts as getting on, if it makes no more progress."""
    time_for_checkpoint: float = 0
    """By how much setup's limit grows for a checkpoint that comes from a bucket."""
    collected: str | None = None
    """The digest of the last listing that is known to have arrived whole."""
    dismissed: bool = False
    """Whether the launcher has told the pod to delete itself."""
    stopping: bool = False
    stopped: float | None = None
    was_wiped: bool = False
    """Whether the container's own disk has been emptied since the job started."""
    lost_to_a_stop: dict[str, int] | None = None
    """The bytes of what a stop was about to destroy, by path."""
    kept_until: float | None = None
    """When a pod that waits for the next run deletes itself."""
    taken_by: str | None = None
    has_project: bool = False
    last_setup: DoneSetup | None = None
    """The setup that has succeeded since the boot."""
    last_pass: PassedGate | None = None
    """The gate that has passed since that setup."""


class AgentState(Stored):
    """Read its fields freely, and change them with `update`."""

    def __init__(self, folder: str, *, has_own_container: bool = False) -> None:
        """Load or begin the state in an attempt's folder.

        `has_own_container` says that all files and processes are the pod's, and nobody else's.
        """
        self.folder = folder = os.path.realpath(folder)
        self.has_own_container = has_own_container
        self.run_folder = os.path.dirname(folder)
        self.volume = os.path.dirname(os.path.dirname(self.run_folder))
        self.finished_path = os.path.join(self.run_folder, "finished.json")
        self.failed_node_path = os.path.join(folder, "failed-node.json")
        self.job_folder = os.path.join(self.run_folder, "job")
        self.notes_folder = os.path.join(self.run_folder, ".podguard")
        os.makedirs(self.notes_folder, exist_ok=True)
        self.own_traffic = 0
        """At most so many bytes of the pod's traffic were the launcher's, and not the job's."""
        self.transfer_ticks = 0
        """Grows while the agent talks to a bucket, whose bytes cannot be told from the job's."""
        self._counters = traffic()
        self.changed = threading.Condition()
        self._path = os.path.join(folder, "state.json")
        self._reserve = os.path.join(folder, "reserve")
        self.since = self.contact = self.alive = now = clock.now()
        if saved := storage.load(self._path):
            types = wire.field_types(Stored)
            self._set(**{name: wire.decode(types[name], value) for name, value in saved.items()})
        self._recover(now)

    def update(self, **values: Any) -> None:
        with self.changed:
            if values.get("phase", self.phase) != self.phase:
                values.setdefault("since", clock.now())
            self._set(**values, revision=self.revision + 1)
            self._save()
            self.changed.notify_all()

    @property
    def working_folder(self) -> str:
        """Where setup and the job run."""
        return os.path.normpath(
            f"{self.job_folder}/{self.settings.workdir if self.settings else '.'}"
        )

    @property
    def folder_for_sessions(self) -> str:
        """The job's, unless that has yet to arrive or has been deleted."""
        return next(filter(os.path.isdir, (self.working_folder, self.job_folder)), self.run_folder)

    @property
    def idle_timeout(self) -> float | None:
        return self.settings.idle_timeout if self.settings else None

    def tree(self, name: str) -> LocalTree:
        """Return one of the trees that the protocol names."""
        scratch = os.path.join(self.folder, "arriving", name)
        if name in (PROJECT, INPUTS):
            return LocalTree(self.job_folder, scratch, os.path.join(self.notes_folder, name))
        folder = os.path.join(self.notes_folder if name == WANTED else self.folder, name)
        return LocalTree(folder, scratch, f"{folder}.journal")

    def set_lifetime(self, seconds: float | None) -> None:
        self.update(expires=None if seconds is None else clock.now() + seconds)

    def begin_again(self, run: str) -> None:
        """Forget all about the last job."""
        names = (name for name in Stored.__annotations__ if name not in _KEPT_BETWEEN_JOBS)
        fresh = {name: getattr(Stored, name) for name in names}
        self.update(**{**fresh, "boots": 1, "since": clock.now(), "taken_by": run})

    def note_contact(self, size: int, verb: str) -> None:
        """Record a request of the launcher's, or our answer to it, of so many bytes."""
        is_past_the_budget = self.expires is not None and clock.now() >= self.expires
        # A forgotten tab or editor is nobody coming for results, and `exec` holds what is paid.
        is_unpaid_command = is_past_the_budget and verb.startswith("exec_")
        if not (verb.startswith(("tunnel_", "ssh_")) or is_unpaid_command):
            self.contact = clock.now()
        self.own_traffic += int(size * 1.1) + _BYTES_AROUND_A_MESSAGE

    def note_usage(self, usage: Usage) -> None:
        """Record a sample. It is no news, so it waits for the next save and the next call."""
        self.usage = usage

    def count_traffic(self) -> None:
        """Add up what has entered and left the pod since the last call, and pay for it in time."""
        with self.changed:
            last = self._counters
            self._counters = now = Traffic(*map(max, last, traffic()))  # a failed reading is 0
            received, sent = now.received - last.received, now.sent - last.sent
            self.downloaded += received
            self.uploaded += sent
            if self.expires and (settings := self.settings):
                self.expires -= (
                    received * settings.seconds_a_gb_in + sent * settings.seconds_a_gb_out
                ) / 1e9

    def save_clocks(self) -> None:
        with self.changed:
            if clock.now() - self.alive >= _SAVE_CLOCKS_EVERY:
                self._save()

    def reserve_room(self) -> None:
        """Set a little of the volume aside, so that a job that fills it can still be recorded."""
        with contextlib.suppress(OSError), open(self._reserve, "wb") as file:
            file.write(os.urandom(_RESERVE))  # zeros might take no room

    def release_room(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._reserve)

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            if name not in Stored.__annotations__:
                raise TypeError(f"the state has no {name}")
            setattr(self, name, value)

    def _save(self) -> None:
        self.alive = clock.now()
        values = {name: getattr(self, name) for name in Stored.__annotations__}
        with contextlib.suppress(OSError):  # a job that fills the volume must not take us with it
            storage.save(self._path, wire.encode(values))

    @property
    def born(self) -> float:
        """When the pod first started, by the volume's own clock."""
        return os.path.getmtime(os.path.join(self.folder, "born"))

    def _recover(self, now: float) -> None:
        """Take stock after a restart, which has ended every process that we had started."""
        # After a stop, someone has come for the results, and gets a fresh wait.
        if self.stopping or abs(now - self.alive) > _LOOKS_LIKE_A_STOP:
            self.contact, self.stopping, self.stopped = now + _TIME_TO_BE_FOUND, False, self.alive
            self.since = min(self.since, now)  # the clock may have been set back
        self.boots += 1
        self.last_setup = self.last_pass = self.sending_until = None
        self.is_rechecking = False
        if self.phase == AgentPhase.RUNNING:
            finished = storage.load(self.finished_path) or {}
            if finished.get("attempt") == self.attempt:
                self.ending, self.exit_code = Ending.FINISHED, finished["exit_code"]
            self.phase, self.since = AgentPhase.ENDED, now
            self.ending = self.ending or Ending.INTERRUPTED
        elif self.phase != AgentPhase.ENDED:
            self.phase, self.ending, self.ending_since = AgentPhase.NEW, None, None
        self.update()
