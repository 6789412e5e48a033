"""Whose fault it is, if a gate or a job fails.

A job's output only raises a suspicion, and the gate has to confirm it before the job moves.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from pathlib import Path

from podguard_entrypoint.gate import allowances
from podguard_entrypoint.gate.facts import Gpu
from podguard_entrypoint.gate.report import Finding, Report, conclude
from podguard_entrypoint.gate.rules import fatal_error
from podguard_entrypoint.gate.rules.advice import with_advice
from podguard_entrypoint.gate.rules.fatal_error import MACHINE_BLAMES, FatalError
from podguard_entrypoint.gate.rules.fit import Machine
from podguard_entrypoint.gate.tables import cuda, packages
from podguard_entrypoint.protocol import calls, wire
from podguard_entrypoint.protocol.messages import Ending, Status
from podguard_entrypoint.versions import Version

from ..images import known_builds
from ..model import secrets
from ..model.attempt import Attempt
from ..planning.constraints import uuids
from ..pods import output
from ..system.safeguards import safeguard
from ..system.units import counted, first_few, size
from . import buckets, events
from .context import AttemptContext
from .events import Diagnosis

_OUT_OF_RAM = "The kernel killed a process of the job, because the pod had run out of RAM."
_OF_THE_HOST_ALONE = ("gpu", "vram", "health", "smoke.ptx", "gate", "nodes")
_FROM_OUTSIDE: tuple[int, ...] = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_BETWEEN_GPUS = ("smoke.all_reduce", "smoke.nodes")
_SHORTAGES = ("host-memory", "disk-full")
_OLD_DRIVER = "driver-too-old"


def accept_first_gate(context: AttemptContext, report: Report) -> bool:
    """Return whether the pod may go on to setup, and otherwise report it as rejected.

    Where setup or the command may bring another torch, only a faulty host fails this gate.
    """
    plan, build = context.plan, report.survey.build
    if report.has_crashed:
        context.report(events.Rejected(report.findings, None))
        return False
    context.report(events.GateReported(report, is_first=True), save=False)
    is_bare = context.lease.offer.build is not None
    shows_the_image = not (plan.task.python or context.attempt.taken_from or is_bare)
    if (build.targets or build.cpu_only) and context.software.image_key and shows_the_image:
        known_builds.remember(context.software.image_key, build, "an earlier pod's gate")
    speaks_for_the_job = plan.task.runs_images_torch or not report.survey.gpus
    failures = [f for f in report.failures if speaks_for_the_job or f.check in _OF_THE_HOST_ALONE]
    # Of several nodes, the one that was surveyed need not be the one that failed.
    whole = (other for other in context.other_attempts() if not other.blamed_nodes)
    faulty = (uuids(other) for other in whole if other.found_a_faulty_host)
    if "gpu" not in plan.software.allowed and any(each & uuids(context.attempt) for each in faulty):
        again = Finding("gpu", "fail", "This GPU has failed before.", blame="host")
        context.report(events.Rejected((*failures, allowances.with_allow_hint(again)), "host"))
        return False
    if failures:
        context.report(_rejection(context, failures))
    return not failures


def _rejection(context: AttemptContext, failures: Sequence[Finding]) -> events.Rejected:
    """Blame a gate's failures, but not on the host if another machine had a kernel fail alike."""
    blame = conclude(failures).blame
    kernel = failures[0]
    if blame != "host" or not all(each.symptom for each in failures):  # as where NVML agrees
        return events.Rejected(tuple(failures), blame)
    if not context.failed_before(str(kernel.symptom)):
        return events.Rejected(tuple(failures), blame, kernel.symptom)
    message = (
        f"{kernel.message} Another machine gave the same finding, so the cause is likelier in "
        "the software, or in the gate."
    )
    fix = "Try another PyTorch, image or model of GPU."
    repeated = kernel._replace(message=message, fix=fix, blame="image")
    shown = (allowances.with_allow_hint(repeated), *failures[1:])
    return events.Rejected(shown, "image", kernel.symptom)


def announce_pass(context: AttemptContext, report: Report) -> None:
    passed = (finding.check for finding in report.findings if finding.status == "pass")
    steps = [check.removeprefix("smoke.") for check in passed if check.startswith("smoke.")]
    gpus = ", ".join(dict.fromkeys(gpu.name for gpu in report.survey.gpus))
    ways = [f"PyTorch {report.survey.build.torch}"] if "elementwise" in steps else []
    ways += [packages.named(step).label for step in steps if packages.is_known(step)]
    through = f" through {' and '.join(ways)}" if ways else ""
    proof = f"{counted(len(steps), 'kernel check')} on the {gpus}{through} matched the CPU"
    text = f"The gate passed: {proof}." if steps else "The gate could run no kernel."
    if steps and report.is_of_an_earlier_run:
        text = "The gate passed: the GPU still works, and its software has not changed."
    between = (f for f in report.findings if f.check in _BETWEEN_GPUS and f.status == "pass")
    text = " ".join([text, *(finding.message for finding in between)])
    # A step that was skipped with something to show has begun, and could not be finished.
    doubts = [
        f for f in report.findings if f.status == "warn" or (f.status == "skipped" and f.found)
    ]
    context.say("gate-passed", text, "success" if steps else "warning", doubts)
    for doubt in doubts:
        if doubt.only_warns and doubt.blame == "host" and doubt.check != "speed":  # overruled
            context.warn_at_the_end(doubt.message)
    context.say("job-started", "The pod is ready." if context.request.is_dev else "The job starts.")


def report_ending(
    context: AttemptContext, status: Status, *, is_from_a_receipt: bool = False
) -> None:
    """Judge how the agent's work has ended, and report that. May raise UnreachableError."""
    if status.ending == Ending.REJECTED and (report := status.second_gate):
        context.report(events.GateReported(report), save=False)
        context.report(_rejection(context, report.failures))
        return
    has_finished, diagnosis = status.ending == Ending.FINISHED, Diagnosis()
    if status.out_of_memory and not (has_finished and status.exit_code):
        context.warn_at_the_end(_OUT_OF_RAM)  # such as a worker, for which it then hung
    if has_finished and not context.attempt.is_diagnosed:
        if status.exit_code:
            diagnosis = diagnose(context, status, has_a_pod=not is_from_a_receipt)
        if not diagnosis.blame:
            for finding in diagnosis.findings:
                context.warn_at_the_end(finding.message)
        if status.left_running:
            context.warn_at_the_end(_left_running(context, status.left_running))
    elif status.ending == Ending.FETCH_FAILED and _host_cannot_fetch(context, status):
        diagnosis = Diagnosis(blame="host", error_id=Ending.FETCH_FAILED)
    context.report(events.WorkEnded(status, diagnosis, is_from_a_receipt))


def diagnose(context: AttemptContext, status: Status, *, has_a_pod: bool) -> Diagnosis:
    """Judge a job that has exited with a code other than 0."""
    attempt = context.attempt
    shortages = _shortages(status, attempt)
    is_killed = (status.exit_code or 0) - 128 in _FROM_OUTSIDE
    error = None if is_killed else _fatal_error(context.output_path, _gpu(attempt).arch)
    if error is None:
        return Diagnosis(shortages)
    known, finding = error.signature, error.finding("warn")
    if shortages and known.id in _SHORTAGES:  # which the pod has measured
        return Diagnosis(shortages)
    if known.blame not in MACHINE_BLAMES:
        return Diagnosis((finding, *shortages), error_id=known.id)
    if known.blame == "host" and context.failed_before(known.id):
        reason = "Another machine gave the same error, so it is not the machines'."
        return Diagnosis((_blame_the_job(finding, reason),))
    needed = _next_major(attempt) if known.id == _OLD_DRIVER else ()
    if error.is_conclusive and (needed or known.id != _OLD_DRIVER):
        findings = [error.finding("fail")]
        if not error.package:
            findings = with_advice(findings, attempt.survey.build, Machine(_gpu(attempt)))
        return Diagnosis(tuple(findings), known.blame, known.id, needed)
    return _confirmed(finding, _ask_the_gate(context) if has_a_pod else None)


@safeguard("the gate confirms a suspicion")
def _confirmed(suspicion: Finding, report: Report | None) -> Diagnosis:
    if report is None or report.has_crashed:
        message = f"{suspicion.message} The gate could not check that, so the job does not move."
        return Diagnosis((suspicion._replace(message=message),))
    if report.blame in MACHINE_BLAMES:
        return Diagnosis(tuple(report.failures), report.blame, suspicion.check)
    # The gate only warns of a kernel that the job was not known to use. Now it is known.
    kernels = (f for f in report.findings if f.check.startswith("smoke.") and f.status == "warn")
    if confirmed := next(
        (f for f in kernels if f.blame == suspicion.blame and not (f.only_warns or f.variables)),
        None,
    ):
        failure = allowances.with_allow_hint(confirmed._replace(status="fail"))
        return Diagnosis((failure,), confirmed.blame, suspicion.check)
    reason = "But the gate, asked again, found no fault with this machine."
    return Diagnosis(tuple(report.failures) or (_blame_the_job(suspicion, reason),))


def _ask_the_gate(context: AttemptContext) -> Report | None:
    channel = context.channel()
    context.doing("Checking the GPU again")
    channel.call(calls.CheckAgain())
    status = Status()  # so that the first answer is whole, and does not wait
    while not (context.cancellation or context.is_over_budget()):
        status = channel.status(status, wait=1)
        if not status.is_rechecking:
            return status.recheck
    return None


def _host_cannot_fetch(context: AttemptContext, status: Status) -> bool:
    """Whether the bucket answers here, and no other host has failed so."""
    is_of_the_disk = status.failure and status.failure.errno
    if is_of_the_disk or context.failed_before(Ending.FETCH_FAILED):
        return False
    return buckets.can_fetch(context)


def _fatal_error(path: Path, arch: str) -> FatalError | None:
    if not path.exists():
        return None
    if error := fatal_error.find(output.tail(path, wire.STDOUT, wire.STDERR), arch):
        return error
    # A program that buffers its standard output prints the rest of it after its error.
    error = fatal_error.find(output.tail(path, wire.STDERR), arch)
    return error and error._replace(is_conclusive=False)


def _next_major(attempt: Attempt) -> Version:
    """Return the driver level that would cure "too old", or nothing if the host has the newest.

    A driver runs every toolkit of its own major version, so only a later major can help.
    """
    had = attempt.lease.host_cuda or attempt.survey.driver.cuda
    return next((level for level in sorted(cuda.levels()) if level[:1] > had[:1]), ())


def _shortages(status: Status, attempt: Attempt) -> tuple[Finding, ...]:
    findings = []
    if status.disk_full:
        fix = "Raise --disk, or keep fewer checkpoints."
        findings.append(Finding("disk", "warn", "The pod's disk was full.", fix, "config"))
    if status.out_of_memory or status.exit_code == 128 + signal.SIGKILL:
        likely = "The job was killed with SIGKILL, which most often means that it ran out of RAM."
        ram = attempt.survey.ram
        more = f"more than these {size(ram)}" if ram else "more RAM"
        fix = f"Load less at once, use fewer DataLoader workers, or ask for {more} with --min-ram."
        message = _OUT_OF_RAM if status.out_of_memory else likely
        findings.append(Finding("memory", "warn", message, fix, "config"))
    return tuple(findings)


def _blame_the_job(suspicion: Finding, reason: str) -> Finding:
    message = f"The end of the job's output suggests this: {suspicion.message} {reason}"
    fix = "Look at what the job changes in its own environment, such as its library path and flags."
    return suspicion._replace(message=message, fix=f"{fix}\n{suspicion.fix}", blame="config")


def _gpu(attempt: Attempt) -> Gpu:
    return next(iter(attempt.survey.gpus), Gpu("", ""))


def _left_running(context: AttemptContext, commands: Sequence[str]) -> str:
    """A shell has put the values of variables into these commands."""
    task, request = context.plan.task, context.request
    hidden = secrets.among(task.env, request.env, request.folder) | dict(task.secrets)
    shown = first_few([secrets.masked(command, hidden)[:80] for command in commands], 1)
    return (
        f"A process was still running when the job's command exited, and was killed: "
        f"{shown}. Run it in the foreground, or end the command with `wait`."
    )
