"""The agent's work: gate, set up, gate again, restore, run."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import Any, Callable, Mapping

from .. import storage
from ..files.local import remove_path
from ..gate.check import Options
from ..gate.probes import resources
from ..gate.probes.processes import Family
from ..gate.report import Report
from ..protocol.messages import (
    FINISHED_MARKER,
    GRACE,
    IN_USE_MARKER,
    STARTED_MARKER,
    AgentPhase,
    Downloads,
    Ending,
    Failure,
    Fingerprints,
    Install,
    JobOrder,
    PodSettings,
)
from ..protocol.wire import SETUP
from . import (
    baseline,
    caches,
    clock,
    content,
    dev_pod,
    environment,
    first_gate,
    gate_process,
    guest,
    installing,
    nodes,
    post_mortem,
    restore,
    reuse,
    software,
)
from .buckets import fetch
from .buckets.transfers import TransferError, Transfers, UnwantedError
from .marks import Mark
from .output import Output, tell_provider
from .places import Places, statuses_under
from .process import Process
from .sessions import Sessions
from .snapshots import JobFiles
from .state import AgentState, DoneSetup, PassedGate
from .usage import Sampler

_TIME_TO_BE_TOLD = 1.0


class Workflow:
    def __init__(self, state: AgentState, output: Output) -> None:
        self._state = state
        self._output = output
        self.transfers = Transfers(state)
        self.sessions = Sessions()
        self._job: JobOrder | None = None
        self._process: Process | None = None
        self._family: Family | None = None
        self._gate: gate_process.Gate | gate_process.GateOfNodes | None = None
        self._cures_of_nodes: list[Mapping[str, str]] = []
        self.files = JobFiles(state)
        self._may_run = False
        self._fingerprints: Fingerprints | None = None
        self._trial: first_gate.Trial | None = None

    @property
    def variables(self) -> Mapping[str, str]:
        """The job's own, which the launcher no longer has once its run has ended."""
        return self._job.env if self._job else {}

    def try_the_gate(self, job: JobOrder) -> Report | None:
        with self._state.changed:
            self._trial = self._trial or first_gate.Trial(job, self._state)
            return self._trial.report

    def configure(
        self,
        job: JobOrder,
        settings: PodSettings,
        downloads: Downloads | None,
        fingerprints: Fingerprints | None,
    ) -> None:
        """Take the job on and run the first gate, unless an earlier attempt finished it."""
        state = self._state
        with state.changed:
            if state.phase != AgentPhase.NEW:
                return
            tell_provider(IN_USE_MARKER)
            if self._trial:
                self._trial.close()
            job = job._replace(python=job.python and os.path.expanduser(job.python))
            self._job, self._fingerprints = job, fingerprints
            self._may_run = False
            state.set_lifetime(settings.lifetime)
            state.update(settings=settings, run=job.run, attempt=job.attempt, python=None)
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

    def go(self) -> None:
        with self._state.changed:
            self._may_run = self._state.phase == AgentPhase.READY
            self._state.changed.notify_all()

    def check_again(self) -> None:
        """Run the second gate once more, now that the job has died. After a restart, do not."""
        state = self._state
        with state.changed:
            has_run = state.ending == Ending.FINISHED and state.second_gate
            if self._job and has_run and not (state.recheck or state.is_rechecking):
                state.update(is_rechecking=True)
                self._in_background(self._recheck, self._job)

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
        showing = threading.Thread(
            target=post_mortem.dump_stacks, args=(family, self._output), daemon=True
        )
        showing.start()
        showing.join(GRACE / 2)
        process.end(signal.SIGTERM, GRACE)

    def _first_gate(self, job: JobOrder, downloads: Downloads | None) -> None:
        options = first_gate.options_for(job)
        with gate_process.measuring_downloads(
            downloads, environment.for_job(job, self._state)
        ) as rates:
            report = self._run_gate(job, options, self._state.folder)
        report = report._replace(downloads=tuple(rates))
        environment.choose_python(job, self._state, report.survey.build.python)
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
        if job.smoke or (not state.last_setup and (install or job.setup)):
            reuse.before_setup(state)
        try:
            fetch.last_copy(state, self.transfers, self._output)
            with contextlib.closing(fetch.Inputs(state, self.transfers)) as inputs:
                if (exit_code := self._set_up_unless_done(job, install, inputs)) == 0:
                    inputs.wait()
        except UnwantedError:
            exit_code = None
        except TransferError as error:
            failure = Failure(str(error), error.errno)
            self._end(Ending.FETCH_FAILED, failure=failure)
            return
        if exit_code != 0:
            self._end_setup(exit_code)
            return
        report = self._second_gate(job)
        if report.verdict == "fail":
            self._end(Ending.REJECTED)
            return
        command = [*job.command, *(job.resume_args if self._restore(job) else ())]
        software.note(state, environment.for_job(job, state))
        with state.changed:
            state.update(phase=AgentPhase.READY)
            state.changed.wait_for(lambda: self._may_run or state.ending)
        if job.nodes > 1 and job.command:
            command = self._on_all_nodes(job, command)
        else:
            job = job._replace(env={**job.env, **report.variables})
        if job.command:
            exit_code = self._execute(job, command, AgentPhase.RUNNING)
        else:
            exit_code = self._stay_open()
        software.note(state, environment.for_job(job, state))
        self._end(Ending.FINISHED, exit_code)

    def _on_all_nodes(self, job: JobOrder, command: list[str]) -> list[str]:
        from . import ranks

        allocation, env = nodes.Allocation.find(), environment.for_job(job, self._state)
        commands = nodes.folder_of_commands(guest.own_folder())
        path = {"PATH": os.pathsep.join([commands, *os.get_exec_path(env)])}
        parts = []
        for member, cures in zip(allocation.members(env), self._cures_of_nodes):
            told = nodes.variables_of(member, job.gpus).items()
            variables = {**{n: v for n, v in told if n not in job.env}, **cures, **path}
            parts.append(ranks.NodesPart(member.name, allocation.way_to(member.rank), variables))
        return ranks.command_for(parts, self._state.failed_node_path, command)

    def _stay_open(self) -> int | None:
        """Be a dev pod, which has no exit code."""
        state = self._state
        with state.changed:
            if state.ending:
                return None
            self._note_start()
        dev_pod.stay_open(state, self._output, self.sessions)
        state.release_room()
        if Places(state).checkpoint:
            self.files.saves.stop(0 if state.ending == Ending.IDLE else 1, was_killed=False)
        caches.put_away(state)
        return None

    def _note_start(self) -> None:
        tell_provider(STARTED_MARKER)
        now = clock.now()
        self._state.update(
            phase=AgentPhase.RUNNING, job_started=now, holds_results=True, usage=None
        )

    def _restore(self, job: JobOrder) -> bool:
        """Give the job what its last pod left. Return whether that has a checkpoint."""
        state = self._state
        found, manifest = baseline.stamps_of(Places(state).scan()), restore.manifest_of(state)
        goes_on = baseline.exists(state) or job.resumes or (manifest and manifest.checkpoint)
        for text in restore.restore(state, job.resumes):
            self._output.write(SETUP, f"podguard: {text}\n".encode())
        baseline.record(state, found)  # only now does the volume count as having the job's files
        software.note_inventory(state)
        remove_path(content.last_results(state))
        self.files = JobFiles(state)
        if checkpoint := Places(state).checkpoint:
            self.files.saves.watch(self.files.given.look)
        return bool(goes_on and checkpoint and statuses_under(checkpoint))

    def _set_up_unless_done(
        self, job: JobOrder, install: Install | None, inputs: fetch.Inputs
    ) -> int | None:
        state, last = self._state, self._state.last_setup
        fingerprint = self._fingerprints.setup if self._fingerprints else None
        if last and fingerprint and last.fingerprint == fingerprint:
            state.update(python=last.python, installed=last.installed)
            return 0
        if state.has_own_container:
            environment.allow_debian_upgrades()
        if (exit_code := self._set_up(job, install, inputs)) == 0:
            inputs.wait()
            environment.choose_python(job, state, state.python)
            done = DoneSetup(fingerprint, state.python, state.installed)
            state.update(last_setup=done, last_pass=None)
        return exit_code

    def _second_gate(self, job: JobOrder) -> Report:
        state, last = self._state, self._state.last_pass
        known = None if guest.folder() else self._fingerprints  # its owner may change the machine
        stamp = software.stamp_of(state.python) if known else ""
        fingerprint = " ".join((known.gate, stamp, *job.allow)) if known else None
        if last and fingerprint and last.fingerprint == fingerprint:
            report = last.report._replace(is_of_an_earlier_run=True)
        else:
            state.update(phase=AgentPhase.GATING_AGAIN)
            report = self._whole_gate(job)
        passed = PassedGate(fingerprint, report)
        state.update(second_gate=report, last_pass=None if report.verdict == "fail" else passed)
        return report

    def _set_up(self, job: JobOrder, install: Install | None, inputs: fetch.Inputs) -> int | None:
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
        is_full = post_mortem.has_a_full_disk(state.folder, guest.own_folder())
        state.release_room()
        self._end(Ending.SETUP_FAILED, exit_code, disk_full=is_full)

    def _recheck(self, job: JobOrder) -> None:
        report = None
        try:
            report = self._whole_gate(job._replace(smoke=None))  # which may not bear repeating
        finally:
            self._state.update(recheck=report, is_rechecking=False, last_pass=None)

    def _whole_gate(self, job: JobOrder) -> Report:
        python = (
            self._state.python if job.python and self._state.folders_of_commands else job.python
        )
        options = Options(tuple(job.command), python, "all", job.require, job.smoke)
        options = first_gate.with_the_rental(options._replace(usual_python=self._state.python), job)
        return self._run_gate(job, options, self._state.working_folder)

    def _run_gate(self, job: JobOrder, options: Options, cwd: str) -> Report:
        of_nodes = None
        if job.nodes > 1:
            of_nodes = gate_process.GateOfNodes(options, cwd, nodes.Allocation.find())
        self._gate = of_nodes or gate_process.Gate(options, cwd)
        try:
            return self._gate.run(environment.for_job(job, self._state), list(job.env))
        finally:
            self._cures_of_nodes = of_nodes.cures if of_nodes else []
            self._gate = None

    def _execute(self, job: JobOrder, command: list[str], phase: str) -> int | None:
        state, folder = self._state, self._state.working_folder
        env = environment.for_job(job, state)
        mark, earlier_kills = Mark(post_mortem.JOB_MARK), resources.memory_kills()
        is_job = phase == AgentPhase.RUNNING
        with state.changed:
            if state.ending:
                return None
            if is_job:
                self._note_start()
                for_stacks = {post_mortem.FAULT_HANDLER: "1"} if state.idle_timeout else {}
                env = {**for_stacks, **env}
                process = Process(command, env, folder, self._output, in_order=True, mark=mark)
            else:
                streams = (SETUP, SETUP)
                process = Process(command, env, folder, self._output, streams=streams)
            family = Family(process.pid, mark.is_on)
            self._process, self._family = process, family
        with contextlib.closing(Sampler(state, self._output, family, is_job=is_job)):
            exit_code, helpers = process.wait(), post_mortem.helpers_of(process, mark)
            if is_job and not exit_code:
                post_mortem.wait_for_workers(state, helpers)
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
        state = self._state
        is_full = bool(exit_code) and post_mortem.has_a_full_disk(state.folder, guest.own_folder())
        state.release_room()
        with state.changed:
            if exit_code and guest.folder():  # Slurm, or a shutdown, may tell the job before us
                state.changed.wait_for(lambda: state.ending, _TIME_TO_BE_TOLD)
            self._process = None
            if not state.ending:
                tell_provider(f"{FINISHED_MARKER} {exit_code}")
                with contextlib.suppress(OSError):
                    marker = {"attempt": job.attempt, "exit_code": exit_code}
                    storage.save(self._state.finished_path, marker)
                state.update(
                    ending=Ending.FINISHED,
                    exit_code=exit_code,
                    disk_full=is_full,
                    failed_node=storage.load(state.failed_node_path) if exit_code else None,
                )

    def _end(self, ending: str, exit_code: int | None = None, **changes: Any) -> None:
        with self._state.changed:
            ending = self._state.ending or ending
            self._state.update(
                phase=AgentPhase.ENDED, ending=ending, exit_code=exit_code, **changes
            )

    def _in_background(self, work: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:  # whatever it is, the pod must not wait for ever
                self._state.release_room()
                self._end(Ending.FAILED, self._state.exit_code, failure=Failure.of(error))

        threading.Thread(target=guarded, daemon=True).start()
