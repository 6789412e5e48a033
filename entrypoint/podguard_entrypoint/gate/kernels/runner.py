"""Leads the workers through a smoke test: its steps, second tries, and cures."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from typing import Callable, Collection, Mapping, NamedTuple, Sequence

from ...child import Child
from ..facts import Needs
from ..rules import smoke
from . import nccl
from .steps import UNDER_LOAD, Setting, Step, StepOutcome
from .workers import Patience, Workers

_ON_EVERY_GPU = (
    *("import_torch", "elementwise", "matmul", "fp16", "bf16", "outer_product"),
    *("convolution", "convolution_backward", "attention", "nvrtc", "nms"),
)
_IMPORTS = ("import_torch", "import")
_USER_DEADLINE_FACTOR = 2
_COMPILING_FACTOR = 2.5


class Conditions(NamedTuple):
    models: Sequence[str]
    """The name of each GPU."""
    deadline: float
    is_shared: bool = True
    allowed: Collection[str] = ()


class SmokeTest:
    """Runs steps, each on all of its GPUs at once.

    Starts at once, so that the caller can do other work while torch loads.
    """

    def __init__(
        self, module: str, rounds: list[list[Step]], python: str, conditions: Conditions
    ) -> None:
        self._rounds = rounds
        self._conditions = conditions
        self._workers = Workers(
            module, python, Setting(len(conditions.models), conditions.is_shared)
        )
        self._variables: dict[str, str] = {}
        self._workers.begin(rounds[0], {})

    @classmethod
    def through_torch(cls, python: str, needs: Needs, conditions: Conditions) -> SmokeTest:
        names = [*_ON_EVERY_GPU, *({"triton"} & needs.features), *UNDER_LOAD]
        rounds = _on_all_gpus(names, conditions)
        if conditions.models[1:]:
            rounds += [*_on_all_gpus(["all_reduce"], conditions), [Step("peer_copy")]]
        return cls("torch_kernels", rounds, python, conditions)

    @classmethod
    def through_driver(cls, conditions: Conditions, *, with_load: bool) -> SmokeTest:
        rounds = _on_all_gpus(["ptx", *(UNDER_LOAD if with_load else ())], conditions)
        return cls("driver_kernels", rounds, sys.executable, conditions)

    @classmethod
    def through_packages(cls, python: str, steps: list[Step], conditions: Conditions) -> SmokeTest:
        return cls("package_kernels", [[step] for step in steps], python, conditions)

    def close(self) -> None:
        self._workers.close()

    def outcomes(self, read_nvml: Callable[[], object] | None = None) -> list[StepOutcome]:
        """Run the steps, and return how each went. NVML is read under the load, and after it."""
        done: list[StepOutcome] = []
        gpus = range(len(self._conditions.models))
        for steps in self._rounds:
            name = steps[0].name
            if steps is self._rounds[0]:
                outcomes = self._workers.outcomes(steps, self._patience(name))
            else:
                self._workers.end(gpus[len(steps) :])  # a GPU may allow only one process
                outcomes = self._run(steps, meanwhile=read_nvml if name == UNDER_LOAD[0] else None)
            outcomes = [self._settled(outcome, steps, outcomes) for outcome in outcomes]
            done += outcomes
            if name in _IMPORTS:
                self._workers.prelude.append(steps[0])
            if any(map(self._ends_the_test, outcomes)):
                break
        if read_nvml and any(outcome.step.name in UNDER_LOAD for outcome in done):
            read_nvml()
        self.close()
        return done

    def _ends_the_test(self, outcome: StepOutcome) -> bool:
        """Whether the steps that are left would only fail in the same way."""
        name = outcome.step.name
        if outcome.result == "no_room":
            return True
        is_allowed = f"smoke.{name}" in self._conditions.allowed and name != "ptx"
        is_essential = name in smoke.ESSENTIAL or smoke.is_proof(outcome)
        return outcome.failed and (name in _IMPORTS or (is_essential and not is_allowed))

    def _settled(
        self, first: StepOutcome, steps: list[Step], beside: list[StepOutcome]
    ) -> StepOutcome:
        """Find out more about a failure: whether it repeats, and whether a variable cures it."""
        step, models = first.step, self._conditions.models
        if not first.failed or first.result == "compiling":
            return first
        if smoke.is_out_of_memory(first) and (
            self._conditions.is_shared or step.name in UNDER_LOAD
        ):
            return first._replace(result="no_room")
        passed = (models[each.step.gpu] for each in beside if each.result == "ok")
        first = first._replace(passed_elsewhere=len(beside) > 1 and models[step.gpu] in passed)
        is_suspect = smoke.blame_for(first) == "host"
        if is_suspect and smoke.is_proof(first):
            return first
        again = steps if step.name == "all_reduce" else [step]
        if is_suspect and not (second := self._run(again)[0]).failed:
            return second._replace(earlier=first)
        if cured := self._cured(first, again):
            return cured
        if is_suspect and step.name not in ("ptx", *UNDER_LOAD, "all_reduce"):
            return first._replace(driver_works=self._driver_works(step.gpu))
        return first

    def _cured(self, failure: StepOutcome, steps: list[Step]) -> StepOutcome | None:
        """Try each variable that may cure a failure, but for those that the user has set."""
        for cure in smoke.cures_for(failure):
            name, _, value = cure.partition("=")
            if (
                name not in os.environ
                and (tried := self._run(steps, {name: value})[0]).result == "ok"
            ):
                self._variables[name] = value
                return tried._replace(earlier=failure, cured_by=cure)
        return None

    def _driver_works(self, gpu: int) -> bool:
        bare = SmokeTest("driver_kernels", [[Step("ptx", gpu)]], sys.executable, self._conditions)
        with contextlib.closing(bare):
            return not bare.outcomes()[0].failed

    def _run(
        self,
        steps: list[Step],
        variables: Mapping[str, str] | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> list[StepOutcome]:
        name, variables = steps[0].name, {**self._variables, **(variables or {})}
        if name != "all_reduce":
            self._workers.begin(steps, variables)
            return self._workers.outcomes(steps, self._patience(name), meanwhile)
        try:
            meeting_place = tempfile.TemporaryDirectory(prefix="podguard-")
        except OSError as error:
            return [StepOutcome(steps[0], "absent", f"no folder can be written ({error.strerror})")]
        with meeting_place as folder:
            steps = [step._replace(subject=folder) for step in steps]
            self._workers.begin(steps, variables)
            (outcome,) = self._workers.outcomes(steps, self._patience(name), as_one=True)
            return [nccl.with_the_log(outcome, folder)]

    def _patience(self, name: str) -> Patience:
        """NCCL's are the common hangs, and each is waited for several times."""
        deadline = self._conditions.deadline
        return Patience(deadline / (4 if name == "all_reduce" else 1), deadline * _COMPILING_FACTOR)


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


def _on_all_gpus(names: Sequence[str], conditions: Conditions) -> list[list[Step]]:
    return [[Step(name, gpu) for gpu in range(len(conditions.models))] for name in names]
