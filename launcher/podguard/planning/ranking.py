"""Judges offers against a job's needs, and puts them in order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, partial

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate import allowances, targets
from podguard_entrypoint.gate.facts import Build, Driver, Gpu
from podguard_entrypoint.gate.report import Finding, conclude
from podguard_entrypoint.gate.rules.compatibility import judge_build
from podguard_entrypoint.gate.rules.fit import Fit, Machine, best_fit
from podguard_entrypoint.gate.tables import cuda, gpus
from podguard_entrypoint.versions import Version

from .. import data, providers
from ..model.offer import SHARE_OF_NOMINAL_RAM, Endpoint, Offer
from ..model.plan import ExpectedSoftware, GpuFilter
from ..providers.provider import Hints
from .constraints import Constraints
from .gpu_names import is_named, oldest_arch
from .swaps import swap_for

REFERENCE = "RTX 4090"
_HOURS_TO_SPREAD_TRAFFIC_OVER = 2
CARD_CHECK = "card"


def estimate(name: str) -> float | None:
    """Return a GPU's speed as a multiple of the reference's, or None if it is not in the table.

    Some jobs are bound by arithmetic and others by memory, so this is the geometric mean of both.
    """
    figure = _figure(name)
    return figure and figure / (_figure(REFERENCE) or math.inf)


class Obstacle(StrEnum):
    """Why an offer is out, from the furthest from being rented to the nearest."""

    NOT_NAMED = "not asked for"
    CPU = "wrong CPU"
    VRAM = "too little VRAM"
    MACHINE = "too little RAM or too few CPUs"
    CARD = "too old for the job"
    BUILD = "cannot run the build"
    DRIVER = "driver too old"
    PRICE = "too dear"
    BUDGET = "beyond the budget"
    FAULTY = "faulty hosts"
    STOCK = "out of stock"


@dataclass(frozen=True)
class Candidate:
    offer: Offer
    verdict: str
    findings: tuple[Finding, ...]
    min_cuda: Version
    regions: tuple[str, ...]
    """The data centres to ask for; empty for any."""
    obstacle: Obstacle | None
    swap: Build | None = None
    """The torch to install there in place of the job's own."""
    endpoint: Endpoint = Constraints.endpoint
    is_poor: bool = False
    """Whether it may well lead to a host that was found to be slow."""
    had_a_setback: bool = False
    """Whether the run was just outbid there, or got no answer from its provider."""

    @property
    def whole_price(self) -> float:
        """Dollars an hour, with the disks and a share of the traffic."""
        offer = self.offer
        return offer.price + offer.disk_price + offer.traffic_cost / _HOURS_TO_SPREAD_TRAFFIC_OVER


def rank(
    offers: Iterable[Offer], gpu_filter: GpuFilter, constraints: Constraints
) -> list[Candidate]:
    """Return one provider's offers, those to try first at the front."""
    return in_order((consider(offer, gpu_filter, constraints) for offer in offers), gpu_filter)


def in_order(candidates: Iterable[Candidate], gpu_filter: GpuFilter) -> list[Candidate]:
    """Sort the offers of any providers."""

    def order(candidate: Candidate) -> tuple[float, ...]:
        offer = candidate.offer
        doubt = ("pass", "unknown", "warn", "fail").index(candidate.verdict)
        # With nothing known of the build, it is far likelier to be for CUDA than for ROCm.
        if candidate.verdict == "unknown" and targets.is_amd(offer.arch or "gfx"):
            doubt += 1
        return (
            candidate.obstacle is not None,
            candidate.verdict == "fail",
            not providers.capabilities(candidate.endpoint).is_free,
            candidate.swap is not None,
            doubt,
            candidate.is_poor,
            sum(each.weight for each in offer.doubts),
            candidate.had_a_setback,
            -merit(candidate, gpu_filter.prefer),
            candidate.whole_price,
        )

    return sorted(candidates, key=order)


def merit(candidate: Candidate, prefer: str) -> float:
    """Return what --prefer wants the most of. A GPU of unknown speed has none of it."""
    speed = 0 if prefer == "price" else estimate(candidate.offer.gpu) or 0
    return speed / (candidate.whole_price or 1) if prefer == "value" else speed


def hints(gpu_filter: GpuFilter, constraints: Constraints) -> Hints:
    software = constraints.software
    named = [_model(name) for name in gpu_filter.names]
    archs = {model.arch for model in named if model} if all(named) else set()
    nvidia = {model.arch for model in gpus.models() if not targets.is_amd(model.arch)}
    floors = [oldest_arch(name) for name in gpu_filter.names]
    if floors and all(floors):
        oldest = min(targets.capability(str(floor)) for floor in floors)
        archs = {arch for arch in nvidia if targets.capability(arch) >= oldest}
    if not gpu_filter.names and _is_binding(software, gpu_filter):
        builds = {a: swap_for(software, software.build, a, ()) or software.build for a in nvidia}
        fitting = {a for a in nvidia if _judge(Gpu(a, a), builds[a], software)[0] != "fail"}
        archs = fitting - constraints.unfit_archs
    sizes = [size for model in named if model for size in model.vram_gb or (0, 1000)]
    ceiling = gpu_filter.price_ceiling
    return Hints(
        archs=targets.ordered(archs),
        min_vram_gb=max(gpu_filter.vram_floor, min(sizes, default=0)),
        max_vram_gb=max(sizes) * 1.2 if sizes and all(named) else None,
        min_cuda=_floor(None, Build() if software.torch_choice else software.build, constraints),
        max_price=ceiling and ceiling * constraints.terms.gpu_count,
        cpu=software.cpu,
        download_gb=software.download_gb,
        avoided_machines=tuple(filter(None, constraints.faulty_machines)),
        is_named=partial(_is_wanted, gpu_filter=gpu_filter) if _names_models(named) else None,
        prefer=gpu_filter.prefer,
        image=software.image,
        seconds=constraints.seconds,
    )


def consider(offer: Offer, gpu_filter: GpuFilter, constraints: Constraints) -> Candidate:
    constraints = replace(constraints, software=software_on(offer, constraints.software))
    software, terms = constraints.software, constraints.terms
    swap = swap_for(software, software.build, offer.arch, offer.cuda)
    build = swap or software.build
    gpu = Gpu(offer.gpu, offer.arch or "")
    verdict, findings = _judge(gpu, build, software) if offer.arch else ("unknown", ())
    is_too_old = any(f.check == CARD_CHECK and f.status == "fail" for f in findings)
    cannot_run = any(f.check != CARD_CHECK and f.status == "fail" for f in findings)
    floor = _floor(offer.arch, build, constraints)
    avoided = {region for name, region in constraints.faulty_places if name == offer.id}
    regions = tuple(region for region in offer.regions if region not in avoided)
    poor = {region for name, region in constraints.poor_places if name == offer.id}
    sound_regions = tuple(region for region in regions if region not in poor)
    ceiling = gpu_filter.price_ceiling
    is_free = providers.capabilities(constraints.endpoint).is_free
    vram_floor = gpu_filter.vram_floor
    if is_free:  # the usual floor is for what costs money
        vram_floor = (gpu_filter.min_vram_gb or 0) if offer.vram_gb else 0
    obstacles = {
        Obstacle.NOT_NAMED: gpu_filter.names and not _is_wanted(offer, gpu_filter),
        Obstacle.CPU: software.cpu not in (None, offer.cpu),
        Obstacle.VRAM: offer.vram_gb < vram_floor * 0.93,
        Obstacle.MACHINE: (offer.ram_gb or math.inf) < terms.min_ram_gb * SHARE_OF_NOMINAL_RAM
        or (offer.cpus or math.inf) < terms.min_cpus,
        Obstacle.CARD: is_too_old and not gpu_filter.names_a_gpu,
        Obstacle.BUILD: (cannot_run and _is_binding(software, gpu_filter))
        or offer.arch in constraints.unfit_archs
        or offer.id in constraints.unfit_offers,
        Obstacle.DRIVER: () < offer.cuda < floor
        or (is_free and constraints.min_cuda and not offer.cuda),
        Obstacle.PRICE: ceiling and offer.price > ceiling * terms.gpu_count,
        Obstacle.BUDGET: offer.traffic_cost >= constraints.dollars_left,
        Obstacle.FAULTY: (offer.machine and offer.machine in constraints.faulty_machines)
        or (avoided and (None in avoided or not regions)),
        Obstacle.STOCK: offer.stock == "none" or offer.id in constraints.sold_out,
    }
    obstacle = next((obstacle for obstacle, applies in obstacles.items() if applies), None)
    is_poor = offer.machine in constraints.poor_machines or bool(poor and not sound_regions)
    return Candidate(
        offer,
        verdict,
        findings,
        floor,
        (sound_regions or regions) if avoided or poor or terms.regions else (),
        obstacle,
        swap,
        constraints.endpoint,
        is_poor,
        had_a_setback=offer.id in constraints.outbid_on or constraints.did_not_answer,
    )


def software_on(offer: Offer, software: ExpectedSoftware) -> ExpectedSoftware:
    """Return the job's software with a machine's own torch, if it runs there without an image."""
    if offer.build is None:
        return software
    build = software.build if software.replaces_torch else offer.build
    return replace(software, build=build, required_cuda=(), cpu=None)


@cache
def _figure(name: str) -> float | None:
    given = set(gpus.words(name))
    matches = [
        (len(words), math.sqrt(row["tflops"] * row["gb_per_s"]))
        for row in data.load("gpu_speeds")["gpus"]
        for words in map(gpus.words, (row["name"], *row.get("aliases", ())))
        if set(words) <= given
    ]
    is_a_lesser_form = given & {"mig", "laptop", "mobile"}
    return max(matches)[1] if matches and not is_a_lesser_form else None


def _names_models(named: list[gpus.Model | None]) -> bool:
    """Whether all that was named are models that we know, and not architectures."""
    return bool(named) and all(model and model.name != model.arch for model in named)


def _is_wanted(offer: Offer, gpu_filter: GpuFilter) -> bool:
    return any(is_named(offer, name) for name in gpu_filter.names)


def _judge(gpu: Gpu, build: Build, software: ExpectedSoftware) -> tuple[str, tuple[Finding, ...]]:
    of_the_build = judge_build(build, Machine(gpu, Driver()), software.needs)
    is_told = any(finding.check == CARD_CHECK for finding in of_the_build)
    findings = [*of_the_build, *(() if is_told else _unmet_needs(gpu, software))]
    report = conclude(allowances.applied(findings, software.allowed))
    is_open = report.verdict == "pass" and software.is_unresolved
    return "unknown" if is_open else report.verdict, report.findings


def _unmet_needs(gpu: Gpu, software: ExpectedSoftware) -> Iterator[Finding]:
    for need in () if targets.is_amd(gpu.arch) else software.card_needs:
        if targets.capability(gpu.arch) < targets.capability(need.arch):
            verb = "needs" if need.is_used else "may need"
            message = f"{need.of} {verb} {need.arch} or later, and this is the {gpu}."
            yield Finding(CARD_CHECK, "fail" if need.is_used else "warn", message, blame="gpu")


def _is_binding(software: ExpectedSoftware, gpu_filter: GpuFilter) -> bool:
    """Whether a failing verdict rules an offer out.

    Tags and tables can be wrong, so a guess never overrules a GPU that the user named.
    """
    return not software.may_change and (software.basis == "read" or not gpu_filter.names_a_gpu)


def _floor(arch: str | None, build: Build, constraints: Constraints) -> Version:
    if targets.is_amd(arch or ""):
        return ()
    software = constraints.software
    if "driver" in software.allowed:
        return max(software.required_cuda, constraints.min_cuda)
    for_torch = cuda.floor_level(build.cuda) if software.uses_torch else ()
    if arch and best_fit(build.targets, arch, build.cuda)[0] is Fit.PTX:
        for_torch = build.cuda
    return max(for_torch, software.required_cuda, software.packages_cuda, constraints.min_cuda)


def _model(name: str) -> gpus.Model | None:
    try:
        return None if oldest_arch(name) else gpus.resolve(name)
    except UsageError:
        return None
