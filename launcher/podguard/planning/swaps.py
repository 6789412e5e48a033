"""For `--torch auto`: the official torch to install where the job's own cannot run."""

from __future__ import annotations

from functools import lru_cache

from podguard_entrypoint import versions
from podguard_entrypoint.gate import targets
from podguard_entrypoint.gate.facts import Build, Driver, Gpu
from podguard_entrypoint.gate.rules.advice import caveats_of
from podguard_entrypoint.gate.rules.compatibility import judge_build
from podguard_entrypoint.gate.rules.fit import Machine
from podguard_entrypoint.gate.tables import torch_builds
from podguard_entrypoint.versions import Version

from .. import data
from ..model.plan import ExpectedSoftware, TorchChoice


def swap_for(
    software: ExpectedSoftware, own: Build, arch: str | None, driver: Version
) -> Build | None:
    """Return the build to install, or None if `own` will do or no other would."""
    if not (software.torch_choice and software.uses_torch and arch) or targets.is_amd(arch):
        return None
    machine = Machine(Gpu(arch, arch), Driver(driver))
    findings = judge_build(own._replace(libraries=(), packages=()), machine, software.needs)
    if not any(finding.status == "fail" for finding in findings):
        return None
    return _best(software.torch_choice, versions.public(own.torch), own.platform, machine)


def is_on_the_index(build: Build, choice: TorchChoice | None) -> bool:
    public = versions.public(build.torch)
    is_there = choice is not None and public in choice.on_the_index
    return is_there and torch_builds.lookup(public, build.platform) == build


def download_gb(build: Build) -> float:
    """Return about how much a build weighs with NVIDIA's libraries."""
    sizes = {versions.parse(cuda): gb for cuda, gb in data.load("packages")["torch_gb"].items()}
    return float(sizes[max((cuda for cuda in sizes if cuda <= build.cuda), default=min(sizes))])


@lru_cache(maxsize=256)
def _best(choice: TorchChoice, own: str, platform: str, machine: Machine) -> Build | None:
    """Prefer the same version, and then the nearest, a newer before an older one.

    Among other versions, those on the job's own index come first: a pod may reach no other.
    """
    wanted, options = versions.parse(own), []
    for version in choice.versions:
        number = versions.parse(version)
        for build in _variants(version, platform):
            caveats = caveats_of(build, machine)
            if caveats is not None and choice.cuda_major in (None, build.cuda[0]):
                is_far = not is_on_the_index(build, choice)
                nearness = [-part if number < wanted else part for part in number]
                kind = (number != wanted, number < wanted, bool(caveats), is_far)
                options.append(
                    ((kind, nearness, machine.driver.cuda < build.cuda, build.cuda), build)
                )
    return min(options, key=lambda option: option[0])[1] if options else None


def _variants(version: str, platform: str) -> list[Build]:
    release = next((r for r in torch_builds.releases() if version in r.torchvision), None)
    names = torch_builds.wheels(release, platform) if release else ()
    builds = (torch_builds.lookup(f"{version}+{name}", platform) for name in names)
    return [build for build in builds if build and build.cuda]
