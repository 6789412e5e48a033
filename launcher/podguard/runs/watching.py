"""Follows a run through the store. A watcher can come and go without the run noticing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any, Protocol

from podguard_entrypoint import storage
from podguard_entrypoint.agent import protocol

from ..records.run import Run, RunState
from ..records.store import Store
from . import ownership

_POLL = 0.05
_SAVE_PLACE_EVERY = 0.5


class View(Protocol):
    def output(self, stream: int, data: bytes) -> None: ...

    def event(self, event: dict[str, Any]) -> None: ...

    def activity(self, text: str) -> None: ...

    def close(self) -> None: ...


class Watcher:
    def __init__(self, store: Store, run: Run, view: View, *, resume: bool) -> None:
        """Prepare to follow a run's events and output.

        With `resume`, begin where the last such watcher stopped.
        """
        self._store = store
        self._run = run
        self._view = view
        self._place_path = str(run.folder / "shown.json") if resume else None
        place = storage.load(self._place_path) if self._place_path else None
        start: list[int] = place or [0, 1, 0]
        self._event, self._attempt, self._offset = start
        self._saved = (place, 0.0)

    def follow(
        self,
        until: Callable[[], bool] = lambda: False,
        *,
        up_to: Callable[[str], bool] = lambda _: False,
    ) -> bool:
        """Show the run until it has come to rest or `until` says so.

        An event that `up_to` picks is the last thing shown. Return whether there was one.
        """
        owner = ownership.OwnerCheck(self._store, self._run)
        try:
            while True:
                state, activity = self._store.status(self._run.id)
                if self.catch_up(up_to):
                    return True
                if state is not RunState.ACTIVE or self._run.release or until():
                    return False
                owner.ensure()
                self._view.activity(activity)
                time.sleep(_POLL)
        finally:
            self.close()

    def close(self) -> None:
        self._save_place(at_once=True)
        self._view.close()

    def catch_up(self, up_to: Callable[[str], bool]) -> bool:
        """Show events and output in the order in which they happened."""
        path = self._run.folder / f"output-{self._attempt}"
        attempt, size = self._attempt, path.stat().st_size if path.exists() else 0
        for number, event in self._store.events(self._run.id, self._event):
            while self._attempt < event["attempt"]:
                self._show_output(None)
                self._attempt, self._offset = self._attempt + 1, 0
            self._show_output(event["offset"])
            self._view.event(event)
            self._event = number
            if up_to(event["event"]):
                return True
        if attempt == self._attempt:
            self._show_output(size)
        self._save_place()
        return False

    def _show_output(self, end: int | None) -> None:
        if end is not None and self._offset >= end:
            return
        path = self._run.folder / f"output-{self._attempt}"
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self._offset)
            for stream, data in protocol.frames(file):
                self._view.output(stream, data)
                self._offset = file.tell()
                if end is not None and self._offset >= end:
                    break

    def _save_place(self, *, at_once: bool = False) -> None:
        place, now = [self._event, self._attempt, self._offset], time.monotonic()
        is_due = at_once or now - self._saved[1] >= _SAVE_PLACE_EVERY
        if self._place_path and place != self._saved[0] and is_due:
            self._saved = (place, now)
            with contextlib.suppress(OSError):
                storage.save(self._place_path, place)
