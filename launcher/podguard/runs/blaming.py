"""Turns what the agent reports into an attempt's reason and blame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from podguard_entrypoint import durations
from podguard_entrypoint.agent.protocol import Ending, Status
from podguard_entrypoint.facts import build_from_json
from podguard_entrypoint.report import Finding, conclude, report_from_json
from podguard_entrypoint.tables import packages

from ..agent_client.channel import AgentError
from ..images import memory
from ..planning.constraints import uuids
from ..plumbing.units import counted
from ..records.attempt import Attempt, Reason, Stage
from ..records.lease import LeaseState
from . import job_failure
from .buckets import keys
from .context import Context
from .next_step import finish_message, limit_message

_DISK_FULL = "The pod's disk is full; raise --disk."
_LIMITS = {
    Ending.CANCELLED: Reason.CANCELLED,
    Ending.BUDGET: Reason.BUDGET,
    Ending.TIMEOUT: Reason.TIMEOUT,
    Ending.IDLE: Reason.IDLE,
}
ENDING_FOR = {reason: ending for ending, reason in _LIMITS.items()}


def accept_first_gate(context: Context, attempt: Attempt, document: dict[str, Any]) -> bool:
    """Return whether the pod may go on to setup, and otherwise give the attempt up.

    Where setup or the command may bring another torch, only a faulty host fails this gate.
    """
    spec = context.run.spec
    if _crashed(context, attempt, document):
        return False
    attempt.first_gate = attempt.gate = document
    build = build_from_json(document.get("_build", {}))
    is_the_images = not (spec.task.python or attempt.lease.taken_from)
    if (build.targets or build.cpu_only) and spec.software.image_key and is_the_images:
        memory.remember(spec.software.image_key, build, "an earlier pod's gate")
    findings = [
        finding
        for finding in report_from_json(document).findings
        if spec.task.runs_images_torch
        or finding.check in ("gpu", "health", "smoke.ptx", "gate")
        or not document.get("gpus")
    ]
    earlier = context.attempts_besides(attempt)
    if any(other.found_a_faulty_host and uuids(other) & uuids(attempt) for other in earlier):
        findings.append(Finding("gpu", "fail", "This GPU has failed before.", blame="host"))
    return not _rejected(context, attempt, findings)


def announce_pass(context: Context, document: dict[str, Any]) -> None:
    report = report_from_json(document)
    passed = (finding.check for finding in report.findings if finding.status == "pass")
    steps = [check.removeprefix("smoke.") for check in passed if check.startswith("smoke.")]
    gpus = ", ".join(dict.fromkeys(gpu["name"] for gpu in document["gpus"]))
    ways = [f"PyTorch {document['torch']}"] if "elementwise" in steps else []
    ways += [packages.named(step).label for step in steps if packages.is_known(step)]
    through = f" through {' and '.join(ways)}" if ways else ""
    proof = f"{counted(len(steps), 'kernel check')} on the {gpus}{through} matched the CPU"
    text = f"The gate passed: {proof}." if steps else "The gate could run no kernel."
    if steps and document.get("_is_of_an_earlier_run"):
        text = "The gate passed: the GPU still works, and its software has not changed."
    doubts = [finding for finding in report.findings if finding.status == "warn"]
    context.say("gate-passed", text, level="success" if steps else "warning", findings=doubts)
    context.say("job-started", "The job starts.")


def record_ending(context: Context, attempt: Attempt, status: Status) -> None:
    """Put the ending on record before anything is collected, so that it is never run again."""
    limits, code, report = context.run.spec.limits, status.exit_code, status.second_gate or {}
    then = (
        Stage.COLLECTING
        if (attempt.job_started or attempt.holds_results) and _has_a_pod(attempt)
        else None
    )
    if status.ending != Ending.FINISHED:
        attempt.note_kill(code or None)
    if status.out_of_memory and not (status.ending == Ending.FINISHED and code):
        context.warn_at_the_end(job_failure.OUT_OF_RAM)  # such as a worker, for which it then hung
    match status.ending:
        case Ending.FINISHED:
            _finished(context, attempt, status)
        case Ending.FAILED:
            blame_agents_error(context, attempt, AgentError(**status.failure or {}), then)
        case Ending.REJECTED if _crashed(context, attempt, report):
            pass
        case Ending.REJECTED:
            attempt.gate = report
            _rejected(context, attempt, list(report_from_json(report).findings))
        case Ending.SETUP_FAILED:
            message = f"Setup failed with exit code {code}." if code else "Setup failed."
            message += f" {_DISK_FULL}" if status.disk_full else ""
            then = Stage.KEEPING if limits.keep_on_failure else then
            context.give_up(attempt, Reason.SETUP_FAILED, message, blame="config", then=then)
        case Ending.FETCH_FAILED:
            _not_fetched(context, attempt, AgentError(**status.failure or {}))
        case Ending.SETUP_TIMEOUT:
            limit = durations.show(context.run.spec.setup_timeout)
            message = f"Setup was ended after {limit}, the limit that --boot-timeout sets."
            context.give_up(attempt, Reason.TIMEOUT, message, then=then)
        case str(ending) if ending in _LIMITS:
            reason = _LIMITS[ending]
            context.give_up(attempt, reason, limit_message(reason, context.run.spec), then=then)
        case Ending.INTERRUPTED:
            reason = Reason.OUTBID if attempt.lease.offer.bid else Reason.LOST
            message = "The container was stopped or restarted under the job."
            context.give_up(attempt, reason, message, then=then)
        case unknown:  # the job may have finished, so it must not run again
            message = f"podguard does not know the ending that its agent reports, {unknown!r}."
            context.give_up(attempt, Reason.DEFECT, message, then=then)


def blame_agents_error(
    context: Context, attempt: Attempt, error: AgentError, then: Stage | None = None
) -> None:
    """Give an attempt up after an error in the agent.

    An error in the agent is the host's only if its disk failed. Otherwise it is ours.
    """
    if error.errno in ("ENOSPC", "EDQUOT"):
        context.give_up(attempt, Reason.REJECTED, _DISK_FULL, blame="config", then=then)
    elif error.errno in ("EIO", "EROFS", "ESTALE", "ENOTCONN"):
        message = f"The pod's disk failed: {error}."
        context.give_up(attempt, Reason.REJECTED, message, blame="host", then=then)
    elif error.errno:  # such as a file where --checkpoint-dir needs a folder
        message = f"The job cannot be prepared: {error}."
        context.give_up(attempt, Reason.SETUP_FAILED, message, blame="config", then=then)
    else:
        context.give_up(attempt, Reason.DEFECT, f"podguard's agent failed: {error}.", then=then)


def _rejected(context: Context, attempt: Attempt, findings: list[Finding]) -> bool:
    blame = conclude(findings).blame
    if blame:
        failures = [finding for finding in findings if finding.status == "fail"]
        message = next(f.message for f in failures if (f.blame or "config") == blame)
        context.give_up(attempt, Reason.REJECTED, message, blame=blame, findings=failures)
    return blame is not None


def _crashed(context: Context, attempt: Attempt, document: dict[str, Any]) -> bool:
    report = report_from_json(document)
    has_crashed = report.verdict == "fail" and report.blame is None
    if has_crashed:
        message = "podguard's gate crashed, which says nothing about the pod."
        context.give_up(attempt, Reason.DEFECT, message, findings=report.findings)
    return has_crashed


def _finished(context: Context, attempt: Attempt, status: Status) -> None:
    if attempt.reason is Reason.FINISHED or attempt.error_id:  # judged before the pod was stopped
        return _collect(context, attempt)
    code = status.exit_code or 0
    verdict = job_failure.judge(context, attempt, status) if code else job_failure.Verdict([])
    attempt.note_exit(code)
    attempt.blame, attempt.error_id = verdict.blame, verdict.error_id
    attempt.needed_cuda = verdict.needed_cuda
    if verdict.blame:
        attempt.reason = Reason.REJECTED
        cause = verdict.findings[0].message
        attempt.message = f"The job died of a fault that is not its own. {cause}"
    else:
        attempt.reason, attempt.message = Reason.FINISHED, finish_message(code)
        for finding in verdict.findings:
            context.warn_at_the_end(finding.message)
    if commands := status.left_running:
        context.warn_at_the_end(_left_running(commands))
    _collect(context, attempt)
    level = "warning" if code else "success"
    return context.say("job-ended", attempt.message, level=level, findings=verdict.findings)


def _not_fetched(context: Context, attempt: Attempt, error: AgentError) -> None:
    """Blame the host if the bucket answers here, and no other host has failed so."""
    buckets = context.run.spec.buckets
    if error.errno:  # of the pod's disk
        return blame_agents_error(context, attempt, error)
    is_first = not context.failed_before(attempt, Ending.FETCH_FAILED)
    if is_first and buckets and keys.can_fetch(context, buckets):
        attempt.error_id = Ending.FETCH_FAILED
        message = f"{error}. The bucket answers here, so the host is replaced."
        return context.give_up(attempt, Reason.POOR_HOST, message, blame="host")
    return context.give_up(attempt, Reason.SETUP_FAILED, f"{error}.", blame="config")


def _has_a_pod(attempt: Attempt) -> bool:
    """Whether there is still a pod to collect from.

    An ending can also be learnt from the bucket, when the pod is needed no more.
    """
    return attempt.lease.state is not LeaseState.DELETING


def _collect(context: Context, attempt: Attempt) -> None:
    context.begin(attempt, Stage.COLLECTING) if _has_a_pod(attempt) else context.save()


def _left_running(commands: Sequence[str]) -> str:
    more = f" and {len(commands) - 1} more" if len(commands) > 1 else ""
    return (
        f"A process was still running when the job's command exited, and was killed: "
        f"{commands[0][:80]}{more}. Run it in the foreground, or end the command with `wait`."
    )
