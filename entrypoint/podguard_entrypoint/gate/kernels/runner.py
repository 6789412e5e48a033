"""Drives the smoke test's child process: deadlines, second tries, and going on after a crash."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Mapping

from ...child import Child
from ..facts import Needs
from ..rules.smoke import ESSENTIAL, blame_for
from .steps import Step, StepOutcome

_ON_EVERY_GPU = (
    "elementwise",
    "matmul",
    "fp16",
    "bf16",
    "convolution",
    "attention",
    "nvrtc",
    "nms",
)
_NCCL_CURES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")
_USER_DEADLINE_FACTOR = 2


class SmokeTest:
    """Runs the steps of a smoke test in a child process.

    Starts at once, so that the caller can do other work while torch loads.
    """

    def __init__(self, module: str, steps: list[Step], python: str, deadline: float) -> None:
        self._module = f"gate.kernels.{module}"
        self._python = python
        self._deadline = deadline
        self._prelude = [step for step in steps if step.name in ("load", "import")]
        self._steps = steps
        self._child = self._start(steps, {})

    @classmethod
    def through_torch(
        cls, python: str, gpus: int, needs: Needs, deadline: float, *, timed: bool = False
    ) -> SmokeTest:
        names = [*_ON_EVERY_GPU, *({"triton"} & needs.features)]
        steps = [Step("load"), *(Step(name, gpu) for name in names for gpu in range(gpus))]
        steps += [Step("peer_copy", gpu) for gpu in range(1, gpus)]
        steps += [Step("all_reduce", gpus - 1)] if gpus > 1 else []
        steps += [Step("speed", gpus - 1)] if timed else []
        return cls("torch_kernels", steps, python, deadline)

    @classmethod
    def through_driver(cls, gpus: int, deadline: float) -> SmokeTest:
        return cls(
            "ptx_kernel", [Step("ptx", gpu) for gpu in range(gpus)], sys.executable, deadline
        )

    @classmethod
    def through_packages(cls, python: str, steps: list[Step], deadline: float) -> SmokeTest:
        return cls("package_kernels", steps, python, deadline)

    def close(self) -> None:
        self._child.close()

    def outcomes(self) -> list[StepOutcome]:
        """Run the steps, and return how each went.

        After a step that may fail without ending the test, go on in a new process.
        """
        done: dict[Step, StepOutcome] = {}
        steps = self._steps
        while True:
            *earlier, last = self._listen(steps)
            last = self._second_opinion(last) if last.failed else last
            done.update((outcome.step, outcome) for outcome in (*earlier, last))
            remaining = [step for step in self._steps if step not in done]
            if last.failed and last.step.name == "import":  # the rest would fail in the same way
                return list(done.values())
            if not remaining or (last.failed and last.step.name in ESSENTIAL):
                return list(done.values())
            steps = list(dict.fromkeys(self._prelude + remaining))
            self._child = self._start(steps, {})

    def _second_opinion(self, first: StepOutcome) -> StepOutcome:
        """Try a failed step again, and then the driver without torch, before blaming the host."""
        if first.step.name == "speed" or blame_for(first) != "host":
            return first
        step = first.step
        second = self._alone(step, {})
        if not second.failed or step.name == "ptx":
            return second
        if step.name == "all_reduce":
            cures = (name for name in _NCCL_CURES if not self._alone(step, {name: "1"}).failed)
            second = second._replace(cured_by=next(cures, None))
        gpus = 1 + max(each.gpu for each in self._steps)
        with contextlib.closing(self.through_driver(gpus, self._deadline)) as bare:
            return second._replace(
                driver_works=not any(outcome.failed for outcome in bare.outcomes())
            )

    def _alone(self, step: Step, env: Mapping[str, str]) -> StepOutcome:
        steps = list(dict.fromkeys([*self._prelude, step]))
        self._child = self._start(steps, env)
        return self._listen(steps)[-1]._replace(step=step)

    def _start(self, steps: list[Step], env: Mapping[str, str]) -> Child:
        return Child.of_module(self._module, steps, python=self._python, env={**os.environ, **env})

    def _listen(self, steps: list[Step]) -> list[StepOutcome]:
        outcomes = []
        with self._child as child:
            for step in steps:
                # NCCL's are the common hangs, and each is waited for up to three times.
                deadline = self._deadline / (4 if step.name == "all_reduce" else 1)
                try:
                    message = child.receive(deadline)
                except TimeoutError:
                    message = {"result": "hang", "detail": f"no answer in {deadline:g} s"}
                if message is None:
                    detail = f"the process {child.ending()}\n{child.last_output()}"
                    message = {"result": "crash", "detail": detail}
                elif message["result"] == "cpu":  # the reason is only ever printed
                    message["detail"] += f"\n{child.last_output()}"
                outcomes.append(StepOutcome(step, **message))
                if outcomes[-1].failed:
                    break
        return outcomes


def run_user_command(command: str, python: str | None, deadline: float) -> StepOutcome:
    step = Step("command")
    shell = ["cmd", "/c"] if sys.platform == "win32" else ["/bin/sh", "-c"]
    path = os.pathsep.join([*([os.path.dirname(python)] if python else []), *os.get_exec_path()])
    deadline *= _USER_DEADLINE_FACTOR
    with Child([*shell, command], {**os.environ, "PATH": path}, reports=False) as child:
        status = child.wait(deadline)
        if status is None:
            return StepOutcome(step, "hang", f"no end in {deadline:g} s")
        child.close()
        if status:
            return StepOutcome(step, "error", f"it {child.ending()}\n{child.last_output()}")
        return StepOutcome(step, "ok")
