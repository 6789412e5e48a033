"""Whether a pod that an earlier run has kept suits a request, and if not, why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from podguard_entrypoint import archive
from podguard_entrypoint.gate.facts import Survey

from .. import providers
from ..model.attempt import Attempt
from ..model.offer import SHARE_OF_NOMINAL_RAM, Terms
from ..model.plan import Plan
from ..model.run import Run, RunState
from ..model.store import Store
from . import ranking
from .constraints import constraints_of
from .ranking import Candidate, Obstacle

_OBSTACLES = {
    Obstacle.NOT_NAMED: "--gpu names another GPU",
    Obstacle.PRICE: "it costs more than --max-price allows",
    Obstacle.DRIVER: "its driver is too old for the job",
    Obstacle.BUILD: "it cannot run the job's PyTorch",
    Obstacle.CARD: "it is too old for the job",
    Obstacle.VRAM: "it has too little VRAM",
    Obstacle.MACHINE: "it has too little RAM or too few CPUs",
}


class KeptPod(NamedTuple):
    run: Run
    candidate: Candidate


def of_project(project: str, store: Store, now: float) -> list[Run]:
    """Return the runs of a project whose pods can still be taken, the latest first."""
    return [
        run
        for run in reversed(store.with_a_kept_pod())
        if run.state is RunState.ENDED and run.plan.project == project
        if run.kept and run.kept.lease.can_be_taken(now)
        if not ((batch := store.batch(run.batch)) and batch.state is not RunState.ENDED)
    ]


def choose(plan: Plan, store: Store, now: float) -> tuple[KeptPod | None, list[str]]:
    """Return the pod to take, or else why each of the project's kept pods will not do."""
    notes = []
    for run in () if plan.request.schedule else of_project(plan.project or "", store, now):
        attempt = run.main_attempts[-1]
        candidate = _as_an_offer(attempt, plan)
        why_not = next(_differences(plan, run, attempt, candidate), None)
        if not (why_not or attempt.lease.has_time_for(plan.planned_time, now)):
            why_not = "its time limit could strike before --timeout"
        if why_not is None:
            return KeptPod(run, candidate), []
        notes.append(
            f"The {attempt.lease.offer.gpu} that run {run.id} keeps is not taken, since {why_not}. "
            f"`podguard cancel {run.id}` deletes it."
        )
    return None, notes


def _as_an_offer(attempt: Attempt, plan: Plan) -> Candidate:
    lease = attempt.lease
    offer = replace(lease.offer, stock="kept", traffic_cost=0, doubts=())
    offer = replace(offer, cuda=lease.host_cuda or offer.cuda)
    constraints = constraints_of(Run("", plan, 0), lease.endpoint)
    return ranking.consider(offer, plan.gpu_filter, constraints)


def _differences(plan: Plan, run: Run, attempt: Attempt, candidate: Candidate) -> Iterator[str]:
    lease = attempt.lease
    had, wanted = run.plan.software.at(lease.endpoint), plan.software.at(lease.endpoint)
    if lease.endpoint not in plan.endpoints:
        yield f"it is at another provider, {lease.endpoint.label}"
    if had.image != wanted.image:
        yield f"it has another image, {had.image}" if had.image else "it has no image"
    if had.image_key != wanted.image_key and wanted.image not in (had.image_key, wanted.image_key):
        yield "its image has changed since"
    yield from _other_terms(run.plan.terms, plan.terms, attempt)
    if candidate.obstacle:
        yield _OBSTACLES.get(candidate.obstacle, f"it is {candidate.obstacle}")
    if not run.agent_path.exists() or run.agent_path.read_bytes() != archive.build():
        yield "another version of podguard rented it"


def _other_terms(had: Terms, wanted: Terms, attempt: Attempt) -> Iterator[str]:
    lease, measured = attempt.lease, attempt.first_gate.survey if attempt.first_gate else Survey()
    if had.gpu_count != wanted.gpu_count:
        yield "it has another number of GPUs"
    is_a_machine = providers.capabilities(lease.endpoint).is_a_machine
    if is_a_machine and had.names_an_image != wanted.names_an_image:
        yield "it has another --image"
    if is_a_machine and (had.nodes, had.sbatch) != (wanted.nodes, wanted.sbatch):
        yield "it has another --nodes or --sbatch"
    if (had.volume, had.volume_path) != (wanted.volume, wanted.volume_path):
        yield "it has another --volume"
    if lease.offer.bid and not wanted.spot:
        yield "it is a spot pod"
    if had.cloud not in (wanted.cloud, Terms.cloud):
        yield f"it was rented with --cloud {had.cloud}"
    if wanted.regions and had.regions != wanted.regions and lease.region not in wanted.regions:
        yield "it is in another region"
    if had.disk_gb < wanted.disk_gb and not is_a_machine:
        yield f"its disk has only {had.disk_gb} GB"
    ram = (measured.ram or 0) / 1e9 / SHARE_OF_NOMINAL_RAM
    if max(ram, had.min_ram_gb) < wanted.min_ram_gb:
        yield _OBSTACLES[Obstacle.MACHINE]
    if max(round(measured.cpus or 0), had.min_cpus) < wanted.min_cpus:
        yield _OBSTACLES[Obstacle.MACHINE]
