"""The gate before setup, and its trial on a pod that may yet lose the race for the job."""

from __future__ import annotations

import threading

from ..gate.check import Options
from ..gate.facts import Rental
from ..gate.probes import pythons
from ..gate.report import Report, report_of_crash
from ..protocol.messages import JobOrder
from . import environment
from .gate_process import Gate
from .state import AgentState


def options_for(job: JobOrder) -> Options:
    """It checks the machine without torch, which setup may yet replace."""
    python = job.python if job.python and pythons.ask(pythons.program_of(job.python)) else None
    return with_the_rental(Options(python=python, kernels="driver"), job)


def with_the_rental(options: Options, job: JobOrder) -> Options:
    rental = Rental(job.gpus, job.vram_gb, is_own=job.is_on_own_machine)
    return options._replace(rental=rental, allow=job.allow)


class Trial:
    """It leaves the agent as new."""

    def __init__(self, job: JobOrder, state: AgentState) -> None:
        self.report: Report | None = None
        self._gate = Gate(options_for(job), state.folder)
        env = environment.for_job(job, state)
        threading.Thread(target=self._run, args=(env,), daemon=True).start()

    def close(self) -> None:
        self._gate.close()

    def _run(self, env: dict[str, str]) -> None:
        try:
            self.report = self._gate.run(env, [])
        except OSError as error:
            self.report = report_of_crash(str(error))
