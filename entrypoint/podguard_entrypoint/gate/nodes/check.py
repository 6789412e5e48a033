"""Runs on every node at once. All come to the same verdict, and each has its own cures."""

from __future__ import annotations

import contextlib
import os
import tempfile
from typing import Iterator, Sequence

from ... import durations
from ...errors import UsageError
from ...protocol import wire
from .. import allowances
from ..check import Options, run_gate, step_deadline
from ..facts import variables_in
from ..kernels import nccl
from ..kernels.steps import Setting, Step, StepOutcome
from ..kernels.workers import Patience, Workers
from ..probes.files import entries
from ..report import Finding, Report, conclude, fails, report_of_bad_setting
from ..rules import smoke
from .meeting import AbsentNodesError, Meeting, unused_port
from .membership import TIMEOUT_VARIABLE, Membership

_CHECK = "smoke.nodes"
_STEPS_IN_A_GATE = 10
_FOR_GLOO, _FOR_NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def run_gate_across(options: Options, member: Membership) -> Report:
    if member.nodes == 1:
        return run_gate(options)
    has_met = False
    try:
        with contextlib.closing(_meet(member)) as meeting:
            has_met = True
            return _check_all(options, member, meeting)
    except AbsentNodesError as error:
        return conclude([_absence(error, member, has_met=has_met)])


def _meet(member: Membership) -> Meeting:
    try:
        return Meeting(member)
    except OSError as error:
        raise UsageError(f"the nodes cannot meet on port {member.port}: {error.strerror}") from None


def _check_all(options: Options, member: Membership, meeting: Meeting) -> Report:
    try:
        own = run_gate(options)
    except UsageError as error:
        own = report_of_bad_setting(error)
    shared = meeting.share([member.name, wire.encode(own)], step_deadline() * _STEPS_IN_A_GATE)
    names, reports = [name for name, _ in shared], [wire.decode(Report, each) for _, each in shared]
    findings = list(_of_all_nodes(names, reports, member.rank, strict=options.strict))
    if failed := [report for report in reports if report.verdict == "fail"]:
        worst = conclude(findings, strict=options.strict)
        blame = worst.blame if any(report.blame for report in failed) else None
        return worst._replace(blame=blame, survey=failed[0].survey)
    # Gloo goes by the host's name, which often stands for its loopback.
    interface = None if _FOR_GLOO in os.environ else meeting.interface
    for_gloo = (f"{_FOR_GLOO}={interface}",) if interface else ()
    message = f"All {member.nodes} nodes have passed, and reach the first: {', '.join(names)}."
    findings.append(Finding("nodes", "pass", message, variables=for_gloo))
    if options.kernels == "all":
        between = _all_reduce(meeting, names, reports, member.rank, for_gloo)
        for finding in allowances.applied(between, options.allow):
            is_failure = fails(finding, strict=options.strict)
            findings.append(allowances.with_allow_hint(finding) if is_failure else finding)
    return conclude(findings, strict=options.strict)._replace(survey=own.survey)


def _of_all_nodes(
    names: list[str], reports: list[Report], rank: int, *, strict: bool
) -> Iterator[Finding]:
    """Yield this node's findings, and those of the others that are news."""
    own = reports[rank].findings
    for number, (name, report) in enumerate(zip(names, reports)):
        for finding in report.findings:
            is_news = finding.status == "warn" and finding not in own
            if fails(finding, strict=strict) or is_news:
                cures = finding.variables if number == rank else ()
                message = f"On node {name}: {finding.message}"
                yield finding._replace(message=message, node=name, variables=cures)
            elif number == rank:
                yield finding


def _absence(error: AbsentNodesError, member: Membership, *, has_met: bool) -> Finding:
    several = len(error.ranks) > 1
    who = f"Node{'s' if several else ''} {', '.join(map(member.label_of, error.ranks))}"
    how = f"did not come within {durations.show(member.timeout)}"
    fix = (
        f"See why {'they have' if several else 'it has'} not started, and that all nodes reach "
        f"{member.head} on port {member.port}. {TIMEOUT_VARIABLE} gives them longer."
    )
    if has_met:
        how, fix = "stopped answering during the check", "Use another machine."
    names = ",".join(member.names[rank] for rank in error.ranks if member.names[rank:])
    found = str(error) or None
    return Finding("nodes", "fail", f"{who} {how}.", fix, "host", found, node=names or None)


def _all_reduce(
    meeting: Meeting, names: list[str], reports: list[Report], rank: int, for_gloo: Sequence[str]
) -> Iterator[Finding]:
    """Judge one among all GPUs. If it fails, try the interface that the gates have met by."""
    if not all(any(f.check == "smoke.elementwise" for f in each.findings) for each in reports):
        yield Finding(_CHECK, "skipped", "An all-reduce across the nodes needs a job with PyTorch.")
        return
    by_interface = f"{_FOR_NCCL}=={meeting.interface}" if meeting.interface else ""
    first: Finding | None = None
    for remedies in ((), (by_interface,), (by_interface, "NCCL_IB_DISABLE=1")):
        cure = tuple(w for w in remedies if w and w.partition("=")[0] not in os.environ)
        outcomes = _try_all_reduce(meeting, reports, rank, (*for_gloo, *cure))
        if not (failures := [each for each in zip(names, outcomes) if each[1].failed]):
            yield from _success(outcomes, reports)
            if first:
                message = f"{first.message} It works with {' and '.join(cure) or 'a second try'}."
                yield Finding(_CHECK, "warn", message, found=first.found, variables=cure)
            return
        # A node that merely waits for the others says least.
        name, outcome = min(failures, key=lambda each: each[1].result == "hang")
        first = first or _failure(name, outcome)
        if outcome.result == "wrong":
            first = _failure(name, outcome)
            break
    yield from filter(None, [first])


def _try_all_reduce(
    meeting: Meeting, reports: list[Report], rank: int, words: Sequence[str]
) -> list[StepOutcome]:
    """Return each node's outcome."""
    counts, deadline = [len(each.survey.gpus) for each in reports], step_deadline()
    patience, own = deadline * _STEPS_IN_A_GATE, reports[rank]
    store = (meeting.head_address, meeting.share(unused_port(), patience)[0])
    setting = Setting(sum(counts), True, sum(counts[:rank]), store)
    variables = {**own.variables, **variables_in(words)}
    workers = Workers("torch_kernels", str(own.survey.build.python), setting)
    with tempfile.TemporaryDirectory(prefix="podguard-") as logs, contextlib.closing(workers):
        for name, subject, limit in (("import_torch", "", 1), ("all_reduce", logs, 1 / 4)):
            steps = [Step(name, gpu, subject) for gpu in range(counts[rank])]
            workers.begin(steps, variables)
            (outcome,) = workers.outcomes(
                steps, Patience(deadline * limit, deadline * 2), as_one=True
            )
            shared = meeting.share(wire.encode(nccl.with_the_log(outcome, logs)), patience)
            outcomes = [StepOutcome(**{**each, "step": outcome.step}) for each in shared]
            if any(each.failed for each in outcomes):
                break
    return outcomes


def _success(outcomes: list[StepOutcome], reports: list[Report]) -> Iterator[Finding]:
    if absent := next((each for each in outcomes if each.result == "absent"), None):
        yield Finding(_CHECK, "skipped", f"An all-reduce across the nodes: {absent.detail}.")
        return
    gpus = sum(len(each.survey.gpus) for each in reports)
    rate = min(each.figures["gb_per_s"] for each in outcomes)
    transport = f" through {outcomes[0].transport}" if outcomes[0].transport else ""
    message = (
        f"An all-reduce across {len(reports)} nodes and {gpus} GPUs matched the CPU, "
        f"at {rate:.3g} GB/s{transport}."
    )
    yield Finding(_CHECK, "pass", message, figures=(rate,))
    if nccl.SOCKETS in transport and entries("/sys/class/infiniband"):
        message = "The nodes have InfiniBand or RoCE adapters, but NCCL uses TCP."
        yield Finding(_CHECK, "warn", message, "Install libibverbs.", "image", only_warns=True)


def _failure(name: str, outcome: StepOutcome) -> Finding:
    """It names no node to blame, since any of them, or the network, may be the cause."""
    message = f"An all-reduce across the nodes {smoke.VERBS[outcome.result]}, as seen on {name}."
    fix = "Use other nodes, or set NCCL_SOCKET_IFNAME to the interface that joins them."
    found, symptom = smoke.excerpt(outcome.detail), f"nodes {smoke.symptom_of(outcome)}"
    return Finding(_CHECK, "fail", message, fix, "host", found, symptom=symptom)
