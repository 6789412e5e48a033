"""The whole static judgement of a build on a machine: the one rule engine behind every command."""

from __future__ import annotations

import re
from typing import Iterator, Mapping

from ... import versions
from ..facts import NOTHING, Build, Needs
from ..report import Finding
from ..tables import packages
from ..targets import capability, is_amd
from . import usage
from .architecture import judge_architecture
from .fit import Machine
from .libraries import judge_libraries
from .toolkit import judge_components, judge_driver

UNKNOWN_JOB = Needs()


def judge_build(
    build: Build, machine: Machine, needs: Needs = UNKNOWN_JOB, env: Mapping[str, str] = NOTHING
) -> list[Finding]:
    findings = []
    if build.torch or build.targets:
        architecture = judge_architecture(build, machine)
        findings = [architecture]
        if architecture.check != "driver":
            findings += judge_driver(build, machine)
        if architecture.status != "fail":
            findings += judge_components(build, machine, needs, env)
    if not needs.torch:
        findings = [
            _of_an_unused_torch(finding) for finding in findings if finding.status == "fail"
        ][:1]
    return [
        *findings,
        *judge_packages(build, machine, needs),
        *judge_libraries(build, machine, needs),
    ]


def judge_packages(build: Build, machine: Machine, needs: Needs) -> Iterator[Finding]:
    """Yield what is known to go wrong with a package, whatever its libraries hold."""
    gpu = machine.gpu
    for name, version, _ in (
        package for package in build.packages if package.name in needs.packages
    ):
        known = packages.named(name)
        is_too_old = not is_amd(gpu.arch) and capability(gpu.arch) < capability(known.oldest_card)
        if is_too_old and versions.satisfies(version, known.oldest_card_in):
            message = f"{known.label} {version} does not support the {gpu}."
            needed = f"{known.oldest_card} or later"
            yield Finding("card", "fail", message, None, "gpu", gpu.arch, needed)
        for pair in packages.bad_pairs():
            if pair.package == name and _applies(pair, build, gpu.arch):
                message = f"{known.label} {version} {pair.problem} ({pair.source})."
                finding = Finding("package", "warn", message, pair.fix, "image")
                yield finding._replace(blame="gpu", lacks_kernels=name) if pair.cards else finding
    alone = usage.without_gpu_code(build, needs)
    for known in usage.built_for_the_cpu(build, needs):
        if known in alone or needs.devices.get(known.name) == "gpu":
            message = f"{known.label} is installed without GPU code, so it would use the CPU."
            yield Finding("package", "warn", message, f"Install {known.replacement}.", "image")


def _of_an_unused_torch(finding: Finding) -> Finding:
    message = f"{finding.message} The job does not seem to use it on the GPU."
    return Finding("torch", "skipped", message)


def _applies(pair: packages.BadPair, build: Build, arch: str) -> bool:
    wanted = [(pair.package, pair.versions), *([pair.beside] if pair.beside else [])]
    have = ((build.version_of(name), specifier) for name, specifier in wanted)
    is_installed = all(version and versions.satisfies(version, each) for version, each in have)
    return is_installed and bool(re.fullmatch(pair.cards or ".*", arch))
