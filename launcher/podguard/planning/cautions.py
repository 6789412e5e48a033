"""The most that a plan can cost, and warnings where it may not do what the user expects."""

from __future__ import annotations

import math
import os
import re
import shlex

from podguard_entrypoint.files.tree import is_within
from podguard_entrypoint.gate import command_line

from .. import providers
from ..job.assembly import Job
from ..job.selection import Selection
from ..model.plan import Plan
from ..system.units import counted
from .ranking import CARD_CHECK, Candidate

_JOINS_NODES = re.compile(r"NODE_RANK|(?i:num_nodes)")


def worst_case(plan: Plan, price: float, traffic: float = 0, runs: int = 1) -> float:
    """Let every pod run to every limit: a job that is moved gets its whole --timeout again."""
    if all(providers.capabilities(endpoint).is_free for endpoint in plan.endpoints):
        return 0
    request = plan.request
    has_setup = plan.task.setup or plan.task.install or plan.buckets
    start_up = request.boot_timeout + (plan.setup_timeout if has_setup else 0)
    seconds = start_up + plan.timeout + request.linger + request.keep_on_failure
    dollars = request.max_attempts * runs * (price * seconds / 3600 + traffic)
    dollars += price * request.keep / 3600
    return dollars if request.budget is None else min(dollars, request.budget)


def cautions_for(plan: Plan, job: Job, first: Candidate, balance: float | None) -> list[str]:
    """Return the warnings for a plan that would begin with this offer."""
    batch = job.variations
    cautions = [
        f"{finding.message} That is a guess, so the gate will decide."
        if finding.status == "fail" and finding.check != CARD_CHECK
        else finding.message
        for finding in first.findings
        if finding.status in ("warn", "fail")
    ]
    cautions += filter(None, [last_resort(first)])
    cautions += _on_several_nodes(plan, job)
    if (
        plan.terms.nodes == 1
        and plan.terms.gpu_count > 1
        and job.is_one_process
        and not plan.request.is_dev
    ):
        cautions.append(
            f"{plan.terms.gpu_count} GPUs are rented for one process. To use them all: "
            f"podguard run -- torchrun --nproc-per-node {plan.terms.gpu_count} SCRIPT"
        )
    processes = command_line.parse(job.task.command).processes or 0
    if processes > plan.terms.gpu_count * plan.terms.nodes:
        cautions.append(
            f"The command starts {processes} processes, and the pod has "
            f"{counted(plan.terms.gpu_count, 'GPU')}. Add --gpu-count {processes}, or start fewer."
        )
    cautions += [
        _off_the_volume(path, str(job.selection.root))
        for path in (*plan.results.collect, plan.results.checkpoint_dir or "")
        if path.startswith("/") and not f"{path}/".startswith(f"{plan.terms.volume_path}/")
        if plan.software.image
    ]
    cautions += _checkpoint_left_at_home(plan.results.checkpoint_dir, job.selection)
    if plan.terms.spot and not plan.results.checkpoint_dir:
        cautions.append("Without --checkpoint-dir, the job starts over whenever it is outbid.")
    price, jobs = first.offer.price, batch.count if batch else 1
    in_all = min(price * jobs * plan.timeout / 3600, plan.request.budget or math.inf)
    if balance is not None and price and balance < in_all:
        hours = max(balance, 0) / price / (min(batch.parallel, jobs) if batch else 1)
        cautions.append(
            f"The balance of ${balance:.2f} lasts {hours:.1f} h, less than the "
            f"{'batch' if batch else 'job'} may take. At zero, the provider ends the pod and its "
            "results with it."
        )
    return cautions


def last_resort(candidate: Candidate) -> str | None:
    """Return the warning for an offer that is taken only because there is no better one."""
    if doubts := " and ".join(doubt.text for doubt in candidate.offer.doubts):
        return f"No better host is on offer, so the filters are loosened: this one has {doubts}."
    if candidate.is_poor and candidate.offer.machine:
        return "No better host is on offer than one that was found to be poor."
    return None


def _on_several_nodes(plan: Plan, job: Job) -> list[str]:
    words, nodes = job.task.command, plan.terms.nodes
    if nodes == 1 or plan.request.is_dev:
        return []
    if alone := next((w for w in words if w in ("--standalone", "--nnodes=1")), None):
        return [f"With {alone}, each node trains alone. A plain torchrun joins all {nodes}."]
    if job.has_a_launcher or any(_JOINS_NODES.search(line) for _, line, _ in job.lines()):
        return []
    return [f"Each of the {nodes} nodes runs the command alone. To join them: -- torchrun SCRIPT"]


def _off_the_volume(path: str, project: str) -> str:
    if is_within(path, project):
        own = os.path.relpath(path, project)
        return f"{path} is a path on this machine. In the pod, that part of the project is {own}."
    return f"{path} is not on the volume, so a restart or stop of the pod would erase it."


def _checkpoint_left_at_home(folder: str | None, selection: Selection) -> list[str]:
    if folder is None or os.path.isabs(folder) or not os.path.isdir(selection.root / folder):
        return []
    files = (path for path in (selection.root / folder).rglob("*") if path.is_file())
    if all(path.relative_to(selection.root).as_posix() in selection.files for path in files):
        return []
    return [
        f"{folder} holds files that are ignored and stay at home, so the job does not find them. "
        f"To go on from that checkpoint, add --include {shlex.quote(folder)}."
    ]
