"""What a job's packages and source need of a card and its driver, besides torch's needs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from podguard_entrypoint import command_line, targets, versions
from podguard_entrypoint.probes.sources import Chance
from podguard_entrypoint.tables import cuda, gpus
from podguard_entrypoint.tables import packages as known_packages
from podguard_entrypoint.versions import Version

from .. import data
from ..project.job import Job
from ..records.spec import CardNeed
from ..resolving.packages import Package, Packages, Resolution


def packages_of(job: Job, resolution: Resolution) -> Packages:
    """Return what was resolved and, with unknown versions, what is only listed."""
    lines = (line for step in job.steps for line in step.requirements)
    plain = (line for line in lines if line.requirement and not line.requirement.marker)
    return {
        line.name: Package("", (line.place,)) for line in plain if line.name
    } | resolution.packages


def worth_naming(packages: Packages) -> Packages:
    more = data.load("packages")
    names = {*more["gpu"], *more["compiled_against_torch"]}
    return {n: p for n, p in sorted(packages.items()) if n in names or _has_gpu_code(n)}


def driver_floor(packages: Packages) -> Version:
    return max(map(_cuda_of, packages), default=())


def card_needs(job: Job, packages: Packages) -> Iterator[CardNeed]:
    yield from _needs_of_packages(job, packages)
    lines = list(job.lines(Chance.MAYBE))
    for name, need in data.load("packages")["card_features"].items():
        words, unless = re.compile(need["words"]), re.compile(need["unless"])
        likely = (each for each in lines if each[2] >= Chance[need["counts_from"]])
        place = next((place for place, line, _ in likely if words.search(line)), None)
        if place and not any(unless.search(line) for _, line, _ in lines):
            yield CardNeed(need["arch"], f"{name} ({place})", is_used=False)


def _needs_of_packages(job: Job, packages: Packages) -> Iterator[CardNeed]:
    """A package is certain to be used if it is the command, or is imported in any case."""
    imported = (each.name for each in job.code.source.imports if each.chance is Chance.SURE)
    used = {*map(str.lower, imported), command_line.parse(job.task.command).program}
    listed = {known_packages.named(name).name: each.version for name, each in packages.items()}
    for known in known_packages.known():
        version = listed.get(known.name)
        applies = not version or versions.satisfies(version, known.oldest_card_in)
        if known.oldest_card and applies and known.name in {*listed, *used, *job.needs.packages}:
            yield CardNeed(known.oldest_card, known.label, known.name in used)
    for name in filter(_cuda_of, packages):
        archs = {model.arch for model in gpus.models() if not targets.is_amd(model.arch)}
        served = [arch for arch in archs if not () < cuda.support(arch).last_cuda < _cuda_of(name)]
        is_used = known_packages.named(name).name in used
        yield CardNeed(min(served, key=targets.capability), name, is_used)


def _has_gpu_code(name: str) -> bool:
    known = known_packages.named(name)
    is_a_wrapper = known_packages.is_known(name) and known.uses and "torch" not in known.uses
    return bool(_cuda_of(name)) or (known_packages.is_known(name) and not is_a_wrapper)


def _cuda_of(name: str) -> Version:
    named = re.fullmatch(data.load("packages")["cuda_in_the_name"], name)
    return (int(named[1]), 0) if named else ()
