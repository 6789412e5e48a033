"""Which torch the job will import, and what else its software needs of a GPU and its driver."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import asdict, replace

from packaging.markers import Marker

from podguard_entrypoint import versions
from podguard_entrypoint.gate import command_line, targets
from podguard_entrypoint.gate.command_line import split_names
from podguard_entrypoint.gate.facts import Build, Installed
from podguard_entrypoint.gate.probes.sources import Chance
from podguard_entrypoint.gate.tables import cuda, gpus, torch_builds
from podguard_entrypoint.gate.tables import packages as known_packages
from podguard_entrypoint.versions import Version

from .. import data
from ..images.facts import ImageFacts
from ..images.guess import pinned_build
from ..job.assembly import Job
from ..job.checks.source import foreign, package_names
from ..job.resolution import remote_wheels
from ..job.resolution.compilation import Platform
from ..job.resolution.indexes import indexes_for
from ..job.resolution.resolver import ResolveInput, resolve
from ..job.resolution.solution import Package, Packages, Resolution
from ..model.plan import CardNeed, ExpectedSoftware, OtherImage, TorchChoice
from ..model.request import Request

_USUAL_PYTHON = "3.12"
_NEWEST_GLIBC = "2.39"  # an older one would silently pass over the newest wheels
_REQUIREMENTS = "the job's requirements"


def resolve_for(job: Job, image: ImageFacts, *, may_swap_torch: bool) -> Resolution:
    contents, setup = image.contents, job.setup
    platform = _platform_of(image)
    newest = [r.latest for r in torch_builds.releases() if platform.python in r.pythons]
    own = [versions.public(image.build.torch)] if image.build.torch else []
    inputs = ResolveInput(
        steps=job.steps,
        root=job.selection.root,
        lock=job.lock,
        platform=platform,
        may_change_python=setup is not None and not job.task.python,
        preferred_python=setup.preferred_python if setup else "",
        image_torch=_preinstalled_torch(job, image),
        image_is_plain=contents.is_plain and not job.task.python,
        python_is_known=bool(python_of(image)) and not job.task.python,
        indexes=indexes_for(contents.env | job.task.env, os.environ),
        for_another_python=taken_from_the_image(job),
        torches_to_try=[*own, *newest] if may_swap_torch else (),
    )
    resolution = resolve(inputs)
    resolution.gaps += [gap for step in job.steps for gap in step.gaps]
    if job.unknown_installer:
        resolution.gaps.append(
            f"the setup runs {job.unknown_installer}, so it may install anything"
        )
    return resolution


def python_of(image: ImageFacts) -> str:
    return versions.show(image.build.python_version[:2]) or image.contents.python


def taken_from_the_image(job: Job) -> list[str]:
    """Return the stock packages that the job imports without listing them."""
    listed = {line.name for step in job.steps for line in step.requirements}
    stock = data.load("packages")["in_pytorch_images"]
    used = {name for imported in foreign(job) for name in package_names(imported.name)}
    return sorted(used.intersection(stock) - listed)


def packages_of(job: Job, resolution: Resolution) -> Packages:
    """Return what was resolved and, with unknown versions, what is only listed."""
    lines = (line for step in job.steps for line in step.requirements)
    plain = (line for line in lines if line.requirement and not line.requirement.marker)
    return {
        line.name: Package("", (line.place,)) for line in plain if line.name
    } | resolution.packages


def worth_naming(packages: Packages) -> Packages:
    table = data.load("packages")
    names = {*table["gpu"], *table["compiled_against_torch"]}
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


def facts_for_the_plan(image: ImageFacts) -> OtherImage:
    size = image.download_bytes
    is_public = size is not None and not image.private
    return OtherImage(image.name, image.key, image.required_cuda, size and size / 1e9, is_public)


def expected_software(
    image: ImageFacts, job: Job, resolution: Resolution, request: Request
) -> ExpectedSoftware:
    packages = packages_of(job, resolution)
    software = ExpectedSoftware(
        **asdict(facts_for_the_plan(image)),
        build=image.build,
        basis=image.basis,
        source=image.source,
        may_change=job.unknown_installer is not None,
        cpu=image.cpu,
        download_gb=((image.download_bytes or 0) + job.selection.size) / 1e9,
        packages=tuple(sorted(job.needs.packages | set(job.task.require))),
        uses_torch=job.needs.torch,
        is_unresolved=any((resolution.gaps, resolution.problems, *(s.problems for s in job.steps))),
        packages_cuda=driver_floor(packages),
        card_needs=tuple(card_needs(job, packages)),
        allowed=split_names(request.allow),
    )
    if (build := _replacement_torch(image, job, resolution)) is not None:
        source = _REQUIREMENTS if build.torch else None
        software = replace(
            software,
            build=build,
            basis="read" if build.torch else "guessed",
            source=source,
            may_change=False,
            replaces_torch=True,
        )
    software = replace(software, build=_with_pins(software.build, resolution))
    is_guess = software.is_unresolved or (job.task.python and not software.replaces_torch)
    return replace(software, basis="guessed") if is_guess or request.force else software


def with_torch_choice(software: ExpectedSoftware, resolution: Resolution) -> ExpectedSoftware:
    """Allow other torches. Where the job's pins are not all known, only other variants."""
    own = versions.public(software.build.torch)
    allowed = resolution.other_torches
    if software.is_unresolved:
        allowed = tuple(version for version in allowed if version == own)
    compiled = resolution.packages.keys() & data.load("packages")["compiled_against_torch"]
    is_bound = any(resolution.packages[name].wheel for name in compiled)
    major = software.build.cuda[0] if is_bound and software.build.cuda else None
    choice = TorchChoice(allowed, resolution.torches_on_the_index, major)
    return replace(software, torch_choice=choice)


def _preinstalled_torch(job: Job, image: ImageFacts) -> str | None:
    if image.build.torch and versions.parse(image.build.torch) and not job.task.python:
        return image.build.torch
    return "" if image.contents.lacks_torch else None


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


def _with_pins(build: Build, resolution: Resolution) -> Build:
    """Note the packages that another torch would break, so that advice can spare them."""
    pin = f"=={str(build.torch).partition('+')[0]}"
    holders = (
        Installed(known_packages.named(name).name, resolution.packages[name].version, pin)
        for name in resolution.torch_held_by
    )
    return build._replace(packages=tuple(holders) if build.torch else ())


def _replacement_torch(image: ImageFacts, job: Job, resolution: Resolution) -> Build | None:
    """Return the build that the job installs, an empty one if unknown, or None for the image's."""
    platform, torch = f"linux-{image.cpu or 'x86_64'}", resolution.packages.get("torch")
    is_fresh = bool(job.lock or resolution.python)
    if resolution.gaps or resolution.problems:
        guess = pinned_build(
            _as_written(job, image), Build() if is_fresh else image.build, platform
        )
        if guess is not None and (torch is None or job.unknown_installer):
            return guess
    if torch is None:
        return Build() if is_fresh else None
    if torch.is_preinstalled or resolution.torch_is_open:
        return None
    return _build_of(torch, platform)


def _build_of(torch: Package, platform: str) -> Build:
    listed = torch_builds.lookup(torch.version, platform) if torch.is_from_an_index else None
    read = None if listed or not torch.wheel else remote_wheels.build_of(torch.wheel)
    return listed or read or Build()


def _as_written(job: Job, image: ImageFacts) -> str:
    """Return the job's requirements as text, for a guess where they could not be resolved."""
    lines = [line.text for step in job.steps for line in step.requirements]
    for_linux = [text for text in lines if _applies(text, _platform_of(image))]
    options = [option for step in job.steps for option in step.options]
    return "\n".join([job.task.setup or "", *for_linux, *options])


def _platform_of(image: ImageFacts) -> Platform:
    python, glibc = python_of(image) or _USUAL_PYTHON, image.contents.glibc or _NEWEST_GLIBC
    return Platform(python, glibc, image.cpu or "x86_64")


def _applies(requirement: str, platform: Platform) -> bool:
    """Whether its marker holds there. One that is missing or cannot be read does."""
    try:
        return Marker(requirement.partition(";")[2]).evaluate(platform.markers)
    except (ValueError, KeyError):
        return True
