"""Runs tasks in the child, and keeps track of whether they get on."""

from __future__ import annotations

import json
import os
import time
from typing import Any, Callable, Mapping

from ... import storage
from ...child import Child
from ...protocol.buckets import USUAL_RATE, BucketOrder, Transfer, order_digest, timeout_for
from .. import clock
from ..state import AgentState
from . import library

_LOOK_EVERY = 0.2
_FRESH_STARTS = 2


class TransferError(Exception):
    def __init__(self, error: str, errno: str | None = None, is_lasting: bool = False) -> None:
        super().__init__(error)
        self.errno = errno
        self.is_lasting = is_lasting
        """Whether another try would fail alike."""


class UnwantedError(Exception):
    """The task was broken off, because it is no longer needed."""


class Transfers:
    """One task at a time. Tries that fail belong to one series, until `settle` is called."""

    def __init__(self, state: AgentState) -> None:
        self.order: BucketOrder | None = None
        self._state = state
        self._shown = Transfer()
        self._began = self._advanced = 0.0
        self._furthest = 0
        """The most bytes that a try has moved since the last step. Fewer are no progress."""
        self._failures = 0
        self._series: str | None = None
        self._has_reached_the_store = False

    def accept(self, order: BucketOrder) -> None:
        self.order = order
        self.show(order=order_digest(order.access, order.library))

    def forget(self) -> None:
        self.order, self._shown = None, Transfer()

    def show(self, **fields: Any) -> None:
        self._shown = self._shown._replace(**fields)

    def status(self) -> Transfer:
        now, shown = clock.now(), self._shown
        times = {"seconds": now - self._began, "stalled_for": now - self._advanced}
        return shown._replace(**times) if shown.what or shown.problem else shown  # type: ignore[arg-type]

    @property
    def has_stalled(self) -> bool:
        return not self.order or self.status().stalled_for >= self.order.patience

    def begin(self, what: str) -> None:
        """Begin a series, unless one for the same thing has yet to succeed."""
        if not self._shown.problem or what != self._series:
            self._began, self._furthest, self._failures = clock.now(), 0, 0
            self._advance()
        self._series, self._has_reached_the_store = what, False
        self.show(what=what, done=0, total=0)

    def settle(self, *, for_good: bool = False) -> None:
        """End a try that has not failed. One that had nothing to do proves nothing."""
        is_cured = for_good or self._has_reached_the_store
        self.show(what=None, problem=None if is_cured else self._shown.problem)
        self._state.sending_until = None

    def run(
        self,
        task: str,
        arguments: Mapping[str, Any],
        is_wanted: Callable[[], object],
    ) -> Any:
        """Return a task's result. Raises TransferError or UnwantedError."""
        with self._start(task, arguments) as child:
            while is_wanted():
                self._state.transfer_ticks += 1
                try:
                    message = child.receive(_LOOK_EVERY)
                except TimeoutError:
                    continue
                if message is None:
                    last = child.last_output().strip().rpartition("\n")[2]
                    raise TransferError(f"the transfer {child.ending()}: {last}")
                self._note(message.pop("done"), message.pop("total"), is_a_step="step" in message)
                if "wait" in message and not self._failures:  # or tries could follow for ever
                    self._advance()
                if "error" in message:
                    raise TransferError(**message)
                if "result" in message:
                    self._has_reached_the_store = True
                    return message["result"]
        raise UnwantedError

    def pause_after(self, error: Exception) -> None:
        self.show(problem=str(error))
        self._failures += 1
        if self._failures <= _FRESH_STARTS:  # a large file begins anew, and may still get through
            self._furthest = 0
        patience = self.order.patience if self.order else 0
        time.sleep(min(max(self.status().stalled_for, _LOOK_EVERY), patience / 8))

    def _start(self, task: str, arguments: Mapping[str, Any]) -> Child:
        if (order := self.order) is None:
            raise UnwantedError
        try:
            folder = library.provide(order, self._state)
        except library.NoLibraryError as error:
            raise TransferError(str(error), is_lasting=True) from None
        path, access = os.path.join(folder, "task.json"), order.access._asdict()
        storage.save(path, arguments)  # not on the volume, which the job may have filled
        if order.ca_bundle:
            access["ca_bundle"] = os.path.join(folder, "authorities.pem")
            with open(access["ca_bundle"], "w", encoding="utf-8") as file:
                file.write(order.ca_bundle)
        timeout = timeout_for(order.patience)
        argument = {"library": folder, "task": task, "path": path, "timeout": timeout}
        env = {name: text for name, text in os.environ.items() if not name.startswith("AWS_")}
        env.update({library.ACCESS: json.dumps(access), "PYTHONUTF8": "1"})
        return Child.of_module("agent.buckets.library", argument, env=env, cwd="/")

    def _note(self, done: int, total: int, *, is_a_step: bool) -> None:
        self.show(done=done, total=total)
        if self._series == "checkpoint":
            self._state.time_for_checkpoint = self._shown.total / USUAL_RATE
        if is_a_step or done > self._furthest:
            self._furthest = 0 if is_a_step else done
            self._advance()

    def _advance(self) -> None:
        self._advanced = clock.now()
        self._state.sending_until = self._advanced + (self.order.patience if self.order else 0)
