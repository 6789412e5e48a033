"""The agent's work: gate, set up, gate again, restore, run."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import Any, Callable, Mapping

from .. import storage
from ..facts import Rental
from ..gate import Options
from ..probes import pythons, resources
from ..probes.process_use import Family
from . import (
    after_exit,
    baseline,
    caches,
    clock,
    debian_packages,
    environment,
    gating,
    installing,
    protocol,
    restoring,
    reuse,
    stacks,
)
from .buckets import fetching
from .buckets.transfers import TransferError, Transfers, UnwantedError
from .output import Output
from .places import Places, statuses_under
from .process import Process
from .protocol import (
    FINISHED_MARKER,
    SETUP,
    STARTED_MARKER,
    AgentPhase,
    Ending,
    Fingerprints,
    Install,
    JobOrder,
    PodSettings,
)
from .sampling import Sampler
from .snapshots import JobFiles
from .state import AgentState
from .system_log import tell_provider

GRACE = 30.0


class Workflow:
    def __init__(self, state: AgentState, output: Output) -> None:
        self._state = state
        self._output = output
        self.transfers = Transfers(state)
        self._job: JobOrder | None = None
        self._process: Process | None = None
        self._family: Family | None = None
        self._gate: gating.Gate | None = None
        self.files = JobFiles(state)
        self._may_run = False
        self._fingerprints: Fingerprints | None = None

    @property
    def variables(self) -> Mapping[str, str]:
        """The job's own, which the launcher no longer has once its run has ended."""
        return self._job.env if self._job else {}

    def configure(
        self,
        job: JobOrder,
        plan: PodSettings,
        downloads: Mapping[str, Any] | None,
        fingerprints: Fingerprints | None,
    ) -> None:
        """Take the job on and run the first gate, unless an earlier attempt finished it."""
        state = self._state
        with state.changed:
            if state.phase != AgentPhase.NEW:
                return
            self._job, self._fingerprints = job, fingerprints
            self._may_run = False
            expires = None if plan.lifetime is None else clock.now() + plan.lifetime
            state.update(plan=plan, run=job.run, attempt=job.attempt, expires=expires, python=None)
            state.update(tool_caches=caches.named_by(environment.for_job(job, state)))
            finished = storage.load(self._state.finished_path)
            if finished and finished["attempt"] > job.superseded:
                state.update(job_started=clock.now(), holds_results=True)
                self._end(Ending.FINISHED, finished["exit_code"])
            else:
                state.update(phase=AgentPhase.GATING)
                self._in_background(self._first_gate, job, downloads)

    def prepare(self, install: Install | None) -> None:
        with self._state.changed:
            if self._state.phase == AgentPhase.GATED and self._job:
                self._state.update(phase=AgentPhase.SETUP)
                self._in_background(self._prepare_and_run, self._job, install)

    def go(self, idle_timeout: float | None) -> None:
        with self._state.changed:
            self._state.idle_timeout = idle_timeout
            self._may_run = self._state.phase == AgentPhase.READY
            self._state.changed.notify_all()

    def check_again(self) -> None:
        """Run the second gate once more, now that the job has died. After a restart, do not."""
        state = self._state
        with state.changed:
            has_run = state.ending == Ending.FINISHED and state.second_gate
            if self._job and has_run and not state.last_gate:
                state.update(last_gate=protocol.PENDING)
                self._in_background(self._last_gate, self._job)

    def end_early(self, ending: str, number: int = signal.SIGTERM) -> None:
        """Ask whatever runs to end, and record why. The first reason given stands."""
        with self._state.changed:
            if self._state.phase == AgentPhase.ENDED:
                return
            repeated = self._state.ending is not None
            if not repeated:
                self._state.update(ending=ending, ending_since=clock.now())
            if self._process and (not repeated or number == signal.SIGKILL):
                self._process.end(number, GRACE)
            elif self._gate:
                self._gate.close()
            elif self._state.phase in (AgentPhase.NEW, AgentPhase.GATED):
                self._end(ending)

    def end_as_idle(self) -> None:
        """Show where the job hangs, and end it."""
        with self._state.changed:
            process, family = self._process, self._family
            if self._state.ending or not (process and family):
                return
            self._state.update(ending=Ending.IDLE, ending_since=clock.now())
        # Even reading /proc can block on a process that hangs inside the driver.
        showing = threading.Thread(target=stacks.show, args=(family, self._output), daemon=True)
        showing.start()
        showing.join(GRACE / 2)
        process.end(signal.SIGTERM, GRACE)

    def _first_gate(self, job: JobOrder, downloads: Mapping[str, Any] | None) -> None:
        """Check the machine without torch, which setup may yet replace."""
        python = job.python if job.python and pythons.ask(pythons.program_of(job.python)) else None
        options = Options(python=python, kernels="driver")
        with gating.measuring_downloads(downloads, environment.for_job(job, self._state)) as rates:
            report = self._run_gate(job, options, self._state.folder)
        report["_downloads"] = rates
        environment.choose_python(job, self._state, report.get("python"))
        with self._state.changed:
            self._state.update(first_gate=report, phase=AgentPhase.GATED)
            if self._state.ending:
                self._end(self._state.ending)

    def _prepare_and_run(self, job: JobOrder, install: Install | None) -> None:
        state = self._state
        os.makedirs(state.working_folder, exist_ok=True)
        state.update(has_project=True)
        state.reserve_room()
        caches.bring(state)
        if self._fingerprints and (job.smoke or (not state.last_setup and (install or job.setup))):
            reuse.before_setup(state)
        try:
            fetching.last_copy(state, self.transfers, self._output)
            with contextlib.closing(fetching.Inputs(state, self.transfers)) as inputs:
                if (exit_code := self._set_up_unless_done(job, install, inputs)) == 0:
                    inputs.wait()
        except UnwantedError:
            exit_code = None
        except TransferError as error:
            failure = {"error": str(error), "errno": error.errno}
            return self._end(Ending.FETCH_FAILED, failure=failure)
        if exit_code != 0:
            return self._end_setup(exit_code)
        report = self._second_gate(job)
        if report["verdict"] == "fail":
            return self._end(Ending.REJECTED)
        command = [*job.command, *(job.resume_args if self._restore(job) else ())]
        with state.changed:
            state.update(phase=AgentPhase.READY)
            state.changed.wait_for(lambda: self._may_run or state.ending)
        return self._end(Ending.FINISHED, self._execute(job, command, AgentPhase.RUNNING))

    def _restore(self, job: JobOrder) -> bool:
        """Give the job what its last pod left. Return whether that has a checkpoint."""
        state = self._state
        found, manifest = baseline.stamps_of(Places(state).scan()), restoring.manifest_of(state)
        goes_on = baseline.exists(state) or job.resumes or (manifest and manifest.checkpoint)
        for text in restoring.restore(state, job.resumes):
            self._output.write(SETUP, f"podguard: {text}\n".encode())
        baseline.record(state, found)  # only now does the volume count as having the job's files
        if self._fingerprints:
            reuse.note_software(state)
        self.files = JobFiles(state)
        if checkpoint := Places(state).checkpoint:
            self.files.saves.watch(self.files.given.look)
        return bool(goes_on and checkpoint and statuses_under(checkpoint))

    def _set_up_unless_done(
        self, job: JobOrder, install: Install | None, inputs: fetching.Inputs
    ) -> int | None:
        state, last = self._state, self._state.last_setup
        fingerprint = self._fingerprints and self._fingerprints.setup
        if last and fingerprint and last["fingerprint"] == fingerprint:
            state.update(python=last["python"], installed=last["installed"])
            return 0
        if state.has_own_container:
            debian_packages.allow_upgrades()
        if (exit_code := self._set_up(job, install, inputs)) == 0:
            inputs.wait()
        if exit_code == 0:
            environment.choose_python(job, state, state.python)
            done = {
                "fingerprint": fingerprint,
                "python": state.python,
                "installed": state.installed,
            }
            state.update(last_setup=done, last_pass=None)
        return exit_code

    def _second_gate(self, job: JobOrder) -> dict[str, Any]:
        state, last = self._state, self._state.last_pass
        known = self._fingerprints
        fingerprint = known and known.gate + reuse.software_stamp(state.python)
        if last and fingerprint and last["fingerprint"] == fingerprint:
            report = {**last["report"], "_is_of_an_earlier_run": True}
        else:
            state.update(phase=AgentPhase.GATING_AGAIN)
            report = self._whole_gate(job, timed=True)
        passed = {"fingerprint": fingerprint, "report": report}
        state.update(second_gate=report, last_pass=None if report["verdict"] == "fail" else passed)
        return report

    def _set_up(
        self, job: JobOrder, install: Install | None, inputs: fetching.Inputs
    ) -> int | None:
        """Install the job's packages, then run its own setup. Return the first exit code not 0."""
        state = self._state
        if install:
            installing.remove_overlay()  # or the installer would take it for part of the image
            command = installing.command(state.python or sys.executable, install, state.folder)
            if (exit_code := self._execute(job, command, AgentPhase.SETUP)) != 0:
                return exit_code
            python, installed = installing.result(state.folder)
            state.update(python=python, installed=installed)
        if job.setup:
            if inputs.are_for_setup:
                inputs.wait()
            return self._execute(job, ["/bin/sh", "-c", job.setup], AgentPhase.SETUP)
        return 0

    def _end_setup(self, exit_code: int | None) -> None:
        state = self._state
        is_full = after_exit.has_a_full_disk(state.folder, os.path.expanduser("~"))
        state.release_room()
        self._end(Ending.SETUP_FAILED, exit_code, disk_full=is_full)

    def _last_gate(self, job: JobOrder) -> None:
        report = None
        try:
            report = self._whole_gate(job._replace(smoke=None))  # which may not bear repeating
        finally:
            self._state.update(last_gate=report, last_pass=None)

    def _whole_gate(self, job: JobOrder, *, timed: bool = False) -> dict[str, Any]:
        options = Options(tuple(job.command), job.python, "all", job.require, job.smoke)
        options = options._replace(usual_python=self._state.python, timed=timed)
        return self._run_gate(job, options, self._state.working_folder)

    def _run_gate(self, job: JobOrder, options: Options, cwd: str) -> dict[str, Any]:
        self._gate = gating.Gate(options._replace(rental=Rental(job.gpus, job.vram_gb)), cwd)
        try:
            return self._gate.run(environment.for_job(job, self._state), list(job.env))
        finally:
            self._gate = None

    def _execute(self, job: JobOrder, command: list[str], phase: str) -> int | None:
        state, folder = self._state, self._state.working_folder
        env = environment.for_job(job, state)
        mark, earlier_kills = os.urandom(8).hex(), resources.memory_kills()
        is_job = phase == AgentPhase.RUNNING
        with state.changed:
            if state.ending:
                return None
            if is_job:
                tell_provider(STARTED_MARKER)
                state.update(phase=phase, job_started=clock.now(), holds_results=True, usage=None)
                for_stacks = {stacks.VARIABLE: "1"} if state.idle_timeout else {}
                marked = {**for_stacks, **env, after_exit.JOB_MARK: mark}
                process = Process(command, marked, folder, self._output, in_order=True)
            else:
                streams = (SETUP, SETUP)
                process = Process(command, env, folder, self._output, streams=streams)
            family = Family(process.pid, f"{after_exit.JOB_MARK}={mark}")
            self._process, self._family = process, family
        with contextlib.closing(Sampler(state, self._output, family, is_job=is_job)):
            exit_code, helpers = process.wait(), after_exit.helpers_of(process, mark)
            if is_job and not exit_code:
                after_exit.wait_for_workers(state, helpers)
        if not is_job:
            self._process = None
            process.drain()
            return exit_code
        self._record_exit(job, exit_code)
        if Places(state).checkpoint:
            self.files.saves.stop(exit_code, was_killed=process.was_killed)
        left_running = process.drain(helpers)
        caches.put_away(state)
        out_of_memory = resources.memory_kills() > earlier_kills
        state.update(left_running=left_running, out_of_memory=out_of_memory)
        return exit_code

    def _record_exit(self, job: JobOrder, exit_code: int) -> None:
        state, home = self._state, os.path.expanduser("~")
        is_full = bool(exit_code) and after_exit.has_a_full_disk(state.folder, home)
        state.release_room()
        with state.changed:
            self._process = None
            if not state.ending:
                tell_provider(f"{FINISHED_MARKER} {exit_code}")
                with contextlib.suppress(OSError):
                    marker = {"format": 1, "attempt": job.attempt, "exit_code": exit_code}
                    storage.save(self._state.finished_path, marker)
                state.update(ending=Ending.FINISHED, exit_code=exit_code, disk_full=is_full)

    def _end(self, ending: str, exit_code: int | None = None, **more: Any) -> None:
        with self._state.changed:
            ending = self._state.ending or ending
            self._state.update(phase=AgentPhase.ENDED, ending=ending, exit_code=exit_code, **more)

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:  # whatever it is, the pod must not wait for ever
                self._state.release_room()
                self._end(Ending.FAILED, self._state.exit_code, failure=protocol.failure(error))

        threading.Thread(target=guarded, daemon=True).start()
