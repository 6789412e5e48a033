"""The agent's work: gate, unpack, set up, gate again, run."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
import time
from typing import Any, Callable, Mapping

from .. import storage
from ..child import Child
from ..facts import Rental
from ..gate import Options
from ..probes import pythons
from . import environment, gating, results, uploads
from .interrupted_saves import Witness
from .output import Output
from .process import Process
from .protocol import FINISHED_MARKER, SETUP, STARTED_MARKER, Ending, Job, Phase, Plan
from .state import State

GRACE = 30.0


class Workflow:
    def __init__(self, state: State, output: Output) -> None:
        self._state = state
        self._output = output
        self._job: Job | None = None
        self._process: Process | None = None
        self._gate: Child | None = None
        self._witness: Witness | None = None
        self._may_run = False
        self._marker = os.path.join(state.run_folder, "finished.json")

    def configure(self, job: Job, plan: Plan) -> None:
        """Take the job on and run the first gate, unless an earlier attempt finished it."""
        state = self._state
        with state.changed:
            if state["phase"] != Phase.NEW:
                return
            self._job = job
            expires = None if plan.lifetime is None else time.time() + plan.lifetime
            state.update(plan=plan._asdict(), attempt=job.attempt, expires=expires, python=None)
            finished = storage.load(self._marker)
            if finished and finished["attempt"] > job.superseded:
                self._end(Ending.FINISHED, finished["exit_code"], job_started=time.time())
            else:
                state.update(phase=Phase.GATING)
                self._in_background(self._first_gate, job)

    def prepare(self, digests: Mapping[str, str]) -> None:
        with self._state.changed:
            if self._state["phase"] == Phase.GATED and self._job:
                self._state.update(phase=Phase.SETUP)
                self._in_background(self._prepare_and_run, self._job, digests)

    def go(self) -> None:
        with self._state.changed:
            self._may_run = self._state["phase"] == Phase.READY
            self._state.changed.notify_all()

    def end_early(self, ending: str, number: int = signal.SIGTERM) -> None:
        """Ask whatever runs to end, and record why. The first reason given stands."""
        with self._state.changed:
            if self._state["phase"] == Phase.ENDED:
                return
            repeated = self._state["ending"] is not None
            if not repeated:
                self._state.update(ending=ending, ending_since=time.time())
            if self._process and (not repeated or number == signal.SIGKILL):
                self._process.end(number, GRACE)
            elif self._gate:
                self._gate.close()
            elif self._state["phase"] in (Phase.NEW, Phase.GATED):
                self._end(ending)

    def _first_gate(self, job: Job) -> None:
        """Quick, and without torch: the project has not arrived, and setup may replace torch."""
        python = job.python if job.python and pythons.ask(pythons.program_of(job.python)) else None
        report = self._run_gate(job, Options(python=python, kernels="driver"), self._state.folder)
        environment.choose_python(job, self._state, report.get("python"))
        with self._state.changed:
            self._state.update(first_gate=report, phase=Phase.GATED)
            if self._state["ending"]:
                self._end(self._state["ending"])

    def _prepare_and_run(self, job: Job, digests: Mapping[str, str]) -> None:
        state = self._state
        self._unpack(digests)
        if job.setup:
            exit_code = self._execute(job, ["/bin/sh", "-c", job.setup], Phase.SETUP)
            if exit_code != 0:
                return self._end(Ending.SETUP_FAILED, exit_code)
        environment.choose_python(job, state, state["python"])
        state.update(phase=Phase.GATING_AGAIN)
        options = Options(tuple(job.command), job.python, "all", job.require, job.smoke)
        options = options._replace(usual_python=state["python"])
        report = self._run_gate(job, options, state.job_folder)
        state.update(second_gate=report)
        if report["verdict"] == "fail":
            return self._end(Ending.REJECTED)
        if folder := results.checkpoint_folder(state):
            self._witness = Witness(folder, state.run_folder)
            self._witness.watch()
        results.record_baseline(state)
        with state.changed:
            state.update(phase=Phase.READY)
            state.changed.wait_for(lambda: self._may_run or state["ending"])
        return self._end(Ending.FINISHED, self._execute(job, job.command, Phase.RUNNING))

    def _unpack(self, digests: Mapping[str, str]) -> None:
        """On a network volume, an earlier attempt may have left both, and a newer checkpoint."""
        state = self._state
        archives = {name: uploads.path_of(state.folder, name) for name in digests}
        for name, path in archives.items():
            if uploads.digest(path) != digests[name]:
                raise uploads.BadArchiveError(f"the {name} did not arrive whole")
        continued = os.path.exists(os.path.join(state.run_folder, "baseline.json"))
        if not continued:
            uploads.unpack(archives["project"], state.job_folder)
        if folder := results.checkpoint_folder(state):
            self._restore_checkpoint(folder, archives.get("checkpoint"), continued=continued)
        for path in archives.values():
            os.unlink(path)

    def _restore_checkpoint(self, folder: str, copy: str | None, *, continued: bool) -> None:
        state = self._state
        aside = os.path.join(state.folder, "set-aside")
        born = os.path.getmtime(os.path.join(state.folder, "born"))  # by the volume's own clock
        if continued and Witness(folder, state.run_folder).recover(copy, aside, dead_by=born):
            text = f"podguard: the last save was cut short; its files are in {aside}\n"
            self._output.write(SETUP, text.encode())
        elif copy and not continued:
            # An absolute folder may hold more than came with the project; then only overwrite.
            if folder.startswith(os.path.realpath(state.job_folder) + os.sep):
                shutil.rmtree(folder, ignore_errors=True)
            uploads.unpack(copy, folder)

    def _run_gate(self, job: Job, options: Options, cwd: str) -> dict[str, Any]:
        options = options._replace(rental=Rental(job.gpus, job.vram_gb))
        self._gate = gating.start(options, environment.for_job(job, self._state), cwd)
        try:
            return gating.report_of(self._gate)
        finally:
            self._gate = None

    def _execute(self, job: Job, command: list[str], phase: str) -> int | None:
        state = self._state
        env = environment.for_job(job, state)
        with state.changed:
            if state["ending"]:
                return None
            if phase == Phase.RUNNING:
                _tell_provider(STARTED_MARKER)
                state.update(phase=phase, job_started=time.time())
                process = Process(command, env, state.job_folder, self._output)
            else:
                streams = (SETUP, SETUP)
                process = Process(command, env, state.job_folder, self._output, streams=streams)
            self._process = process
        exit_code = process.wait()
        with state.changed:
            self._process = None
            if phase == Phase.RUNNING and not state["ending"]:
                _tell_provider(f"{FINISHED_MARKER} {exit_code}")
                with contextlib.suppress(OSError):
                    marker = {"format": 1, "attempt": job.attempt, "exit_code": exit_code}
                    storage.save(self._marker, marker)
                state.update(ending=Ending.FINISHED, exit_code=exit_code)
        if self._witness:
            self._witness.stop(job_was_killed=process.was_killed)
        process.drain()
        return exit_code

    def _end(self, ending: str, exit_code: int | None = None, **more: Any) -> None:
        with self._state.changed:
            ending = self._state["ending"] or ending
            self._state.update(phase=Phase.ENDED, ending=ending, exit_code=exit_code, **more)

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:  # whatever it is, the pod must not wait for ever
                self._output.write(SETUP, f"podguard: cannot prepare the job: {error}\n".encode())
                self._end(Ending.SETUP_FAILED)

        threading.Thread(target=guarded, daemon=True).start()


def _tell_provider(line: str) -> None:
    """Write to the container's log, which a stopped pod still shows."""
    with contextlib.suppress(OSError):
        print(line, flush=True)
