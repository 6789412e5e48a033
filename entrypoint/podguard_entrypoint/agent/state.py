"""The agent's state and clocks, kept on the volume so that a restart changes neither."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Any

from .. import storage
from .protocol import Ending, Phase, Plan

_FORMAT = 1
_SAVE_CLOCKS_EVERY = 5.0
_LOOKS_LIKE_A_STOP = 60.0


class State:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.run_folder = os.path.dirname(folder)
        self.volume = os.path.dirname(os.path.dirname(self.run_folder))
        self.job_folder = os.path.join(self.run_folder, "job")
        self.changed = threading.Condition()
        self._path = os.path.join(folder, "state.json")
        now = time.time()
        self._values: dict[str, Any] = storage.load(self._path) or {
            "format": _FORMAT,
            "phase": Phase.NEW,
            "since": now,
            "contact": now,
            "alive": now,
        }
        self._recover(now)

    def __getitem__(self, key: str) -> Any:
        return self._values.get(key)

    @property
    def plan(self) -> Plan | None:
        return Plan(**self["plan"]) if self["plan"] else None

    def update(self, **values: Any) -> None:
        with self.changed:
            if values.get("phase", self["phase"]) != self["phase"]:
                values.setdefault("since", time.time())
            self._values.update(values, revision=(self["revision"] or 0) + 1)
            self._save()
            self.changed.notify_all()

    def note_contact(self) -> None:
        self._values["contact"] = time.time()

    def save_clocks(self) -> None:
        with self.changed:
            if time.time() - self["alive"] >= _SAVE_CLOCKS_EVERY:
                self._save()

    def _save(self) -> None:
        self._values["alive"] = time.time()
        with contextlib.suppress(OSError):  # a job that fills the volume must not take us with it
            storage.save(self._path, self._values)

    def _recover(self, now: float) -> None:
        """Take stock after a restart, which has ended every process that we had started."""
        # After a stop, someone has come for the results, and gets a fresh wait.
        if self["stopping"] or now - self["alive"] > _LOOKS_LIKE_A_STOP:
            self._values.update(contact=now, stopping=False, stopped=self["alive"])
        self._values["boots"] = (self["boots"] or 0) + 1
        if self["phase"] == Phase.RUNNING:
            finished = storage.load(os.path.join(self.run_folder, "finished.json")) or {}
            ours = finished.get("attempt") == self["attempt"]
            ending = Ending.FINISHED if ours else self["ending"] or Ending.INTERRUPTED
            exit_code = finished["exit_code"] if ours else None
            self._values.update(phase=Phase.ENDED, since=now, ending=ending, exit_code=exit_code)
        elif self["phase"] != Phase.ENDED:
            self._values.update(phase=Phase.NEW, ending=None, ending_since=None)
        self.update()
