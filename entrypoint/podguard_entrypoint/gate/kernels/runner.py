"""Leads the workers through a smoke test: its steps, second tries, and cures."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from typing import Callable, Collection, NamedTuple, Sequence

from ...child import Child
from ..facts import Gpu, Needs, variables_in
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
    gpus: Sequence[Gpu]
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
        self._workers = Workers(module, python, Setting(len(conditions.gpus), conditions.is_shared))
        self._cures: tuple[str, ...] = ()
        self._workers.begin(rounds[0], {})

    @classmethod
    def through_torch(cls, python: str, needs: Needs, conditions: Conditions) -> SmokeTest:
        names = [*_ON_EVERY_GPU, *({"triton"} & needs.features), *UNDER_LOAD]
        rounds = _on_all_gpus(names, conditions)
        if conditions.gpus[1:]:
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
        gpus = range(len(self._conditions.gpus))
        for number, steps in enumerate(self._rounds):
            name = steps[0].name
            if not number:
                outcomes = self._workers.outcomes(steps, self._patience(name))
            else:
                if name == "large_matmul" and any(o.failed for o in done if o.step.name == "fp16"):
                    steps[:] = [step._replace(subject="fp32") for step in steps]
                self._workers.end(gpus[len(steps) :])  # a GPU may allow only one process
                outcomes = self._run(steps, meanwhile=read_nvml if name == UNDER_LOAD[0] else None)
            outcomes = self._settled([self._in_context(each, outcomes) for each in outcomes])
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
            return name not in UNDER_LOAD
        is_allowed = f"smoke.{name}" in self._conditions.allowed and name != "ptx"
        # After a wrong result under load it goes on, so that every --allow is shown at once.
        is_fatal = smoke.is_proof(outcome) and outcome.result != "wrong"
        is_essential = name in smoke.ESSENTIAL or is_fatal
        return outcome.failed and (name in _IMPORTS or (is_essential and not is_allowed))

    def _in_context(self, outcome: StepOutcome, beside: list[StepOutcome]) -> StepOutcome:
        """Add what the machine, and the same step on its other GPUs, say about a failure."""
        gpus, gpu = self._conditions.gpus, self._conditions.gpus[outcome.step.gpu :][:1]
        if not (outcome.failed and gpu):
            return outcome
        may_lack_room = self._conditions.is_shared or outcome.step.name in UNDER_LOAD
        if may_lack_room and smoke.is_out_of_memory(outcome, gpu[0]):
            return outcome._replace(result="no_room")
        passed = (gpus[each.step.gpu].name for each in beside if each.result == "ok")
        return outcome._replace(passed_elsewhere=gpu[0].name in passed)

    def _settled(self, outcomes: list[StepOutcome]) -> list[StepOutcome]:
        """Find out whether failures repeat, whether a variable cures them, and whose they are."""
        found = {outcome.step.gpu: outcome for outcome in outcomes}

        def open_ones(*, of_the_host: bool) -> list[StepOutcome]:
            failures = (each for each in found.values() if each.failed and not smoke.is_proof(each))
            return [
                each
                for each in failures
                if each.result not in ("compiling", "no_room")
                and not (of_the_host and smoke.blame_for(each) != "host")
            ]

        def note_passes(
            tries: list[tuple[StepOutcome, StepOutcome]], cure: tuple[str, ...]
        ) -> None:
            for first, then in tries:
                if not then.failed:
                    found[first.step.gpu] = then._replace(earlier=first, cured_by=cure)

        note_passes(self._again(open_ones(of_the_host=True)), ())
        note_passes(*self._cured(open_ones(of_the_host=False)))
        suspects = open_ones(of_the_host=True)
        if suspects and suspects[0].step.name not in ("ptx", "all_reduce"):
            works = self._driver_works([each.step.gpu for each in suspects])
            found.update((each.step.gpu, each._replace(driver_works=works)) for each in suspects)
        return list(found.values())

    def _again(
        self, failures: list[StepOutcome], cure: tuple[str, ...] = ()
    ) -> list[tuple[StepOutcome, StepOutcome]]:
        """Try all at once, and return each failure with its new outcome."""
        steps = [failure.step for failure in failures]
        if steps and steps[0].name == "all_reduce":
            (steps,) = _on_all_gpus(["all_reduce"], self._conditions)
        return list(zip(failures, self._run(steps, cure))) if steps else []

    def _cured(
        self, failures: list[StepOutcome]
    ) -> tuple[list[tuple[StepOutcome, StepOutcome]], tuple[str, ...]]:
        """Try each variable that may help, but for those that the user has set.

        One that only changes the failure is kept, and the others are tried on top of it.
        """
        kept: tuple[str, ...] = ()
        untried = list(smoke.cures_for(failures[0])) if failures else []
        while untried:
            cure = (*kept, untried.pop(0))
            if cure[-1].partition("=")[0] in os.environ:
                continue
            tries = self._again(failures, cure)
            first, then = tries[0]
            if not then.failed:
                self._cures += cure
                return tries, cure
            if not kept and smoke.symptom_of(then) != smoke.symptom_of(first):
                kept, untried = cure, [each for each in smoke.cures_for(then) if each not in cure]
        return [], ()

    def _driver_works(self, gpus: list[int]) -> bool:
        steps = [Step("ptx", gpu) for gpu in gpus]
        bare = SmokeTest("driver_kernels", [steps], sys.executable, self._conditions)
        with contextlib.closing(bare):
            return not any(outcome.failed for outcome in bare.outcomes())

    def _run(
        self,
        steps: list[Step],
        cure: tuple[str, ...] = (),
        meanwhile: Callable[[], object] | None = None,
    ) -> list[StepOutcome]:
        name = steps[0].name
        variables = variables_in((*self._cures, *cure))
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
        """Those between GPUs are the common hangs, and each is waited for several times."""
        deadline = self._conditions.deadline
        return Patience(
            deadline / (4 if name in smoke.BETWEEN_GPUS else 1), deadline * _COMPILING_FACTOR
        )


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
    return [[Step(name, gpu) for gpu in range(len(conditions.gpus))] for name in names]
