"""Whose fault a job's failure is. Its output raises a suspicion, and the gate has to confirm it."""

from __future__ import annotations

import signal
from typing import NamedTuple

from podguard_entrypoint import versions
from podguard_entrypoint.agent import protocol
from podguard_entrypoint.agent.protocol import Status
from podguard_entrypoint.facts import Gpu, build_from_json
from podguard_entrypoint.report import Blame, Finding, Report, report_from_json
from podguard_entrypoint.rules import fatal_error
from podguard_entrypoint.rules.advice import with_advice
from podguard_entrypoint.rules.fatal_error import MACHINE_BLAMES, FatalError
from podguard_entrypoint.rules.machine import Machine
from podguard_entrypoint.tables import cuda
from podguard_entrypoint.versions import Version

from ..agent_client import output
from ..plumbing.units import size
from ..records.attempt import Attempt
from .context import Context

OUT_OF_RAM = "The kernel killed a process of the job, because the pod had run out of RAM."
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SHORTAGES = ("host-memory", "disk-full")
_OLD_DRIVER = "driver-too-old"


class Verdict(NamedTuple):
    findings: list[Finding]
    blame: Blame | None = None
    """Set only if the machine is shown to be at fault, so that the job is to move."""
    error_id: str | None = None
    needed_cuda: Version = ()


def judge(context: Context, attempt: Attempt, status: Status) -> Verdict:
    """Judge a job that has exited with a code other than 0. May raise UnreachableError."""
    shortages = _shortages(status, attempt)
    is_killed = (status.exit_code or 0) - 128 in _FROM_OUTSIDE
    error = None if is_killed else _fatal_error(context, attempt)
    if error is None:
        return Verdict(shortages)
    known = error.signature
    finding = error.finding("warn")
    if shortages and known.id in _SHORTAGES:  # which the pod has measured
        return Verdict(shortages)
    if known.blame not in MACHINE_BLAMES:
        return Verdict([finding, *shortages], error_id=known.id)
    if known.blame == "host" and context.failed_before(attempt, known.id):
        reason = "Another machine gave the same error, so it is not the machines'."
        return Verdict([_the_jobs_own(finding, reason)])
    needed = _next_major(attempt) if known.id == _OLD_DRIVER else ()
    if error.is_conclusive and (needed or known.id != _OLD_DRIVER):
        findings = [error.finding("fail")]
        findings = findings if error.package else _advised(findings[0], attempt)
        return Verdict(findings, known.blame, known.id, needed)
    return _by_the_gate(context, attempt, finding)


def _by_the_gate(context: Context, attempt: Attempt, suspicion: Finding) -> Verdict:
    report = _ask_the_gate(context, attempt)
    if report is None or (report.verdict == "fail" and report.blame is None):
        message = f"{suspicion.message} The gate could not check that, so the job does not move."
        return Verdict([suspicion._replace(message=message)])
    failures = [finding for finding in report.findings if finding.status == "fail"]
    if report.blame in MACHINE_BLAMES:
        return Verdict(failures, report.blame, suspicion.check)
    # The gate only warns of a kernel that the job was not known to use. Now it is known.
    kernels = (f for f in report.findings if f.check.startswith("smoke.") and f.status == "warn")
    if confirmed := next((f for f in kernels if f.blame == suspicion.blame), None):
        return Verdict([confirmed._replace(status="fail")], confirmed.blame, suspicion.check)
    reason = "But the gate, asked again, found no fault with this machine."
    return Verdict(failures or [_the_jobs_own(suspicion, reason)])


def _ask_the_gate(context: Context, attempt: Attempt) -> Report | None:
    channel = context.channel(attempt)
    context.doing("Checking the GPU again")
    channel.call("check_again")
    status = Status()  # so that the first answer is whole, and does not wait
    while not (context.cancellation or context.is_over_budget(attempt)):
        status = channel.status(status, wait=1)
        if status.last_gate != protocol.PENDING:
            document = status.last_gate
            return report_from_json(document) if isinstance(document, dict) else None
    return None


def _fatal_error(context: Context, attempt: Attempt) -> FatalError | None:
    path, arch = context.run.output_path(attempt), _gpu(attempt).arch
    if not path.exists():
        return None
    if error := fatal_error.find(output.tail(path, protocol.STDOUT, protocol.STDERR), arch):
        return error
    # A program that buffers its standard output prints the rest of it after its error.
    error = fatal_error.find(output.tail(path, protocol.STDERR), arch)
    return error and error._replace(is_conclusive=False)


def _next_major(attempt: Attempt) -> Version:
    """Return the driver level that would cure "too old", or nothing if the host has the newest.

    A driver runs every toolkit of its own major version, so only a later major can help.
    """
    reported = (attempt.gate or {}).get("driver", {}).get("cuda")
    had = attempt.lease.host_cuda or versions.parse(reported)
    return next((level for level in sorted(cuda.levels()) if level[:1] > had[:1]), ())


def _shortages(status: Status, attempt: Attempt) -> list[Finding]:
    findings = []
    if status.disk_full:
        fix = "Raise --disk, or keep fewer checkpoints."
        findings.append(Finding("disk", "warn", "The pod's disk was full.", fix, "config"))
    is_shown = status.out_of_memory
    if is_shown or status.exit_code == 128 + signal.SIGKILL:
        message = (
            OUT_OF_RAM
            if is_shown
            else "The job was killed with SIGKILL, which most often means that it ran out of RAM."
        )
        ram = (attempt.gate or {}).get("_ram_bytes")
        more = f"more than these {size(ram)}" if ram else "more RAM"
        fix = f"Load less at once, use fewer DataLoader workers, or ask for {more} with --min-ram."
        findings.append(Finding("memory", "warn", message, fix, "config"))
    return findings


def _the_jobs_own(suspicion: Finding, reason: str) -> Finding:
    message = f"The end of the job's output suggests this: {suspicion.message} {reason}"
    fix = "Look at what the job changes in its own environment, such as its library path and flags."
    return suspicion._replace(message=message, fix=f"{fix}\n{suspicion.fix}", blame="config")


def _advised(finding: Finding, attempt: Attempt) -> list[Finding]:
    build = build_from_json((attempt.gate or {}).get("_build", {}))
    return with_advice([finding], build, Machine(_gpu(attempt)))


def _gpu(attempt: Attempt) -> Gpu:
    seen = (attempt.gate or {}).get("gpus", ())
    return next((Gpu(gpu["name"], gpu["arch"]) for gpu in seen), Gpu("", ""))
