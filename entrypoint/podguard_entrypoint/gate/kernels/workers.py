"""A worker process for each GPU, as a job has. They take each step together."""

from __future__ import annotations

import os
import time
from typing import Callable, Mapping, Sequence

from ...child import Child
from .steps import Setting, Step, StepOutcome

_POLL = 0.25
_PAGES_A_SECOND_AT_WORK = 20


class Workers:
    def __init__(self, module: str, python: str, setting: Setting) -> None:
        self._module = f"gate.kernels.{module}"
        self._python = python
        self._setting = setting
        self._children: dict[int, Child] = {}
        self._unanswered: dict[int, int] = {}
        self.prelude: list[Step] = []
        """What a worker that is started anew does first."""

    def begin(self, steps: Sequence[Step], variables: Mapping[str, str]) -> None:
        """Give each step to its GPU's worker. `variables` are for those that have to be started."""
        for step in steps:
            orders = [step]
            if step.gpu not in self._children:
                env = {**os.environ, **variables}
                child = Child.of_module(self._module, self._setting, python=self._python, env=env)
                self._children[step.gpu], orders = child, [*self.prelude, step]
            for order in orders:
                self._children[step.gpu].tell(order)
            self._unanswered[step.gpu] = len(orders)

    def outcomes(
        self,
        steps: Sequence[Step],
        patience: Patience,
        meanwhile: Callable[[], object] | None = None,
        *,
        as_one: bool = False,
    ) -> list[StepOutcome]:
        """Wait for the steps, and end the workers that fail.

        Where the steps wait for each other, `as_one` returns only the first failure or outcome.
        """
        done: dict[Step, StepOutcome] = {}
        while waiting := [step for step in steps if step not in done]:
            if meanwhile:
                meanwhile()
            answers = (self._answer(step, _POLL / len(waiting)) for step in waiting)
            done.update((outcome.step, outcome) for outcome in answers if outcome)
            if ending := patience.ending([self._children[step.gpu].pid for step in steps]):
                done.update(
                    (each, StepOutcome(each, *ending)) for each in steps if each not in done
                )
            if as_one and (failure := next((o for o in done.values() if o.failed), None)):
                self.close()
                return [failure]
        self.end([step.gpu for step in steps if done[step].failed])
        return [done[step] for step in steps][: 1 if as_one else None]

    def close(self) -> None:
        self.end(list(self._children))

    def end(self, gpus: Sequence[int]) -> None:
        for gpu in gpus:
            if child := self._children.pop(gpu, None):
                child.close()

    def _answer(self, step: Step, timeout: float) -> StepOutcome | None:
        child = self._children[step.gpu]
        while True:
            try:
                message = child.receive(timeout)
            except TimeoutError:
                return None
            if message is None:
                detail = f"the process {child.ending()}\n{child.last_output()}"
                return StepOutcome(step, "crash", detail)
            if message["result"] == "cpu":  # the reason is only ever printed
                message["detail"] += f"\n{child.last_output()}"
            self._unanswered[step.gpu] -= 1
            outcome = StepOutcome(step, **message)
            if outcome.failed or not self._unanswered[step.gpu]:
                return outcome


class Patience:
    """A step's deadline, which moves on for as long as a worker compiles, up to `longest`.

    A compiler and a hung NCCL both keep a CPU busy, but only the first touches new memory.
    """

    def __init__(self, deadline: float, longest: float) -> None:
        self._deadline = deadline
        self._longest = longest
        self._began = self._looked = time.monotonic()
        self._pages: int | None = None

    def ending(self, workers: Sequence[int]) -> tuple[str, str] | None:
        """Return a result and its detail, once there is no more use in waiting."""
        now, stretch = time.monotonic(), self._deadline / 2
        if now - self._looked < stretch:
            return None
        from ..probes import processes

        pages = sum(each.new_pages for each in processes.all_but() if each.session in workers)
        before, self._pages, self._looked = self._pages, pages, now
        if before is not None and abs(pages - before) < _PAGES_A_SECOND_AT_WORK * stretch:
            return "hang", f"no answer in {now - self._began:.0f} s"
        if now - self._began >= self._longest:
            return "compiling", f"still at work after {now - self._began:.0f} s"
        return None
