"""Turns what the agent reports into an attempt's reason and blame."""

from __future__ import annotations

from typing import Any

from podguard_entrypoint import durations
from podguard_entrypoint.agent import protocol
from podguard_entrypoint.agent.protocol import Ending
from podguard_entrypoint.facts import Gpu, build_from_json
from podguard_entrypoint.report import Finding, Status, conclude, report_from_json
from podguard_entrypoint.rules import signatures
from podguard_entrypoint.rules.advice import with_advice
from podguard_entrypoint.rules.machine import Machine

from ..images import memory
from ..planning.decision import finish_message, limit_message
from ..planning.lessons import uuids
from ..plumbing.units import counted
from ..records.run import Attempt, Phase, Reason
from .context import Context

_TAIL_BYTES = 1 << 18
_MOVES_THE_JOB = ("gpu", "driver", "host")
_LIMITS = {
    Ending.CANCELLED: Reason.CANCELLED,
    Ending.BUDGET: Reason.BUDGET,
    Ending.TIMEOUT: Reason.TIMEOUT,
}
ENDING_FOR = {reason: ending for ending, reason in _LIMITS.items()}


def accept_first_gate(context: Context, attempt: Attempt, document: dict[str, Any]) -> bool:
    """Where setup or the command may bring another torch, only a faulty host fails this gate."""
    spec = context.run.spec
    attempt.first_gate = attempt.gate = document
    build = build_from_json(document.get("_build", {}))
    if (build.targets or build.cpu_only) and not spec.task.python:
        memory.remember(spec.software.image_key, build, "an earlier pod's gate")
    findings = [
        finding
        for finding in report_from_json(document).findings
        if spec.task.runs_images_torch
        or finding.check in ("gpu", "health", "smoke.ptx", "gate")
        or not document.get("gpus")
    ]
    earlier = (other for other in context.run.attempts if other is not attempt)
    if any(other.blame == "host" and uuids(other) & uuids(attempt) for other in earlier):
        findings.append(Finding("gpu", "fail", "This GPU has failed before.", blame="host"))
    return not _rejected(context, attempt, findings)


def announce_pass(context: Context, document: dict[str, Any]) -> None:
    report = report_from_json(document)
    kernels = sum(f.check.startswith("smoke.") and f.status == "pass" for f in report.findings)
    gpus = ", ".join(dict.fromkeys(gpu["name"] for gpu in document["gpus"]))
    through = f" through PyTorch {document['torch']}" if document["torch"] and kernels > 1 else ""
    proof = f"{counted(kernels, 'kernel check')} on the {gpus}{through} matched the CPU"
    text = f"The gate passed: {proof}." if kernels else "The gate could run no kernel."
    doubts = [finding for finding in report.findings if finding.status == "warn"]
    context.say("gate-passed", text, level="success" if kernels else "warning", findings=doubts)
    context.say("job-started", "The job starts.")


def record_ending(context: Context, attempt: Attempt, status: dict[str, Any]) -> None:
    """Put the ending on record before anything is collected, so that it is never run again."""
    limits, code = context.run.spec.limits, status["exit_code"]
    then = Phase.COLLECTING if attempt.job_started else Phase.DELETING
    match status["ending"]:
        case Ending.FINISHED:
            _finished(context, attempt, code)
        case Ending.REJECTED:
            attempt.gate = status["second_gate"]
            _rejected(context, attempt, list(report_from_json(status["second_gate"]).findings))
        case Ending.SETUP_FAILED:
            message = f"Setup failed with exit code {code}." if code else "Setup failed."
            then = Phase.KEEPING if limits.keep_on_failure else then
            context.give_up(attempt, Reason.SETUP_FAILED, message, blame="config", then=then)
        case Ending.SETUP_TIMEOUT:
            limit = durations.show(limits.boot_timeout)
            message = f"Setup was ended after {limit}, the limit that --boot-timeout sets."
            context.give_up(attempt, Reason.TIMEOUT, message, then=then)
        case ending if ending in _LIMITS:
            reason = _LIMITS[ending]
            context.give_up(attempt, reason, limit_message(reason, limits), then=then)
        case _:
            reason = Reason.OUTBID if attempt.offer.bid else Reason.LOST
            message = "The container was stopped or restarted under the job."
            context.give_up(attempt, reason, message, then=then)
    if attempt.job_started and code:  # not sooner: a code without a reason stands for a finish
        attempt.job_exit_code = code
        context.save()


def _rejected(context: Context, attempt: Attempt, findings: list[Finding]) -> bool:
    blame = conclude(findings).blame
    if blame:
        failures = [finding for finding in findings if finding.status == "fail"]
        message = next(f.message for f in failures if (f.blame or "config") == blame)
        context.give_up(attempt, Reason.REJECTED, message, blame=blame, findings=failures)
    return blame is not None


def _finished(context: Context, attempt: Attempt, code: int) -> None:
    cause = signatures.cause_of_death(_last_output(context, attempt)) if code else None
    findings = []
    if cause:
        status: Status = "fail" if cause.blame in _MOVES_THE_JOB else "warn"
        finding = Finding(cause.id, status, cause.cause, cause.cure, cause.blame)
        gate = attempt.gate or {}
        gpu = next((Gpu(g["name"], g["arch"]) for g in gate.get("gpus", ())), Gpu("", ""))
        findings = with_advice([finding], build_from_json(gate.get("_build", {})), Machine(gpu))
    attempt.phase, attempt.job_exit_code = Phase.COLLECTING, code
    if cause and cause.blame in _MOVES_THE_JOB:
        attempt.reason, attempt.blame = Reason.REJECTED, cause.blame
        attempt.message = f"The job died of a fault that is not its own. {cause.cause}"
    else:
        attempt.reason, attempt.blame = Reason.FINISHED, None
        attempt.message = finish_message(code)
    context.save()
    context.say(
        "job-ended", attempt.message, level="warning" if code else "success", findings=findings
    )


def _last_output(context: Context, attempt: Attempt) -> str:
    """Return the end of standard error or, if that shows no error, of standard output."""
    tails = {stream: bytearray() for stream in (protocol.STDERR, protocol.STDOUT, protocol.SETUP)}
    with context.run.output_path(attempt).open("rb") as file:
        for stream, data in protocol.frames(file):
            tails[stream] += data
            del tails[stream][:-_TAIL_BYTES]
    errors, output = (tails[s].decode(errors="replace") for s in (protocol.STDERR, protocol.STDOUT))
    return errors if "Traceback" in errors or signatures.cause_of_death(errors) else output
