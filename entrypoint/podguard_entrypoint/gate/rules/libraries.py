"""Whether compiled packages and native programs can run on a GPU and its driver."""

from __future__ import annotations

import os
import re
from typing import Iterator, Sequence

from ... import versions
from ...versions import Version
from ..facts import Build, Library, Needs
from ..report import Finding, softened
from ..tables import cuda, packages
from ..tables.packages import KnownPackage
from ..targets import is_amd
from . import containers, usage
from .fit import Fit, Machine, best_fit

_VARIANT = re.compile(r"_(cuda|rocm)(\d{1,2}?)(\d)(?!\d)")
_READS_ZSTD_SINCE = (12, 4)
_NVCCS_DEFAULT = ("sm_52", "compute_52")


def judge_libraries(build: Build, machine: Machine, needs: Needs) -> Iterator[Finding]:
    for package, libraries in by_package(build).items():
        known, needed = usage.package_of(libraries[0]), usage.is_needed(libraries, needs)
        for finding in _judge_in_use(known, libraries, build, machine, needs):
            # Without torch, the job's own binaries are the build.
            if finding.check == "architecture" and (not needed or (build.torch and needs.torch)):
                finding = finding._replace(check="extension")
            if finding.status == "fail" and not finding.fix:
                finding = finding._replace(fix=_cure(package, finding, machine))
            yield finding if needed else softened(finding, "The job is not known to use it.")


def by_package(build: Build) -> dict[str, list[Library]]:
    grouped: dict[str, list[Library]] = {}
    for library in build.libraries:
        grouped.setdefault(usage.package_of(library).name, []).append(library)
    return grouped


def loaded(libraries: Sequence[Library], build: Build, arch: str) -> list[Library]:
    """Leave out what a package ships for another vendor or CUDA, or can do without on this GPU."""
    variant = _variant_for(libraries, build)
    kept = [lib for lib in libraries if len(libraries) == 1 or _variant_of(lib) in (None, variant)]
    ours = [lib for lib in kept if lib.problem or is_amd(lib.containers[0][0][0]) == is_amd(arch)]
    known = usage.package_of(libraries[0])
    if not known.optional or (known.core and not any(_cards_for(lib) is not None for lib in kept)):
        return ours or kept  # with other files than those that are known, all of them count
    return [
        library
        for library in ours or kept
        if is_core(library, arch) or not re.search(known.optional, library.file)
    ]


def is_core(library: Library, arch: str) -> bool:
    cards = _cards_for(library)
    return cards is not None and bool(re.fullmatch(cards or ".*", arch))


def cuda_of(library: Library) -> Version:
    """Return the major version of a library's CUDA. A static one shows only in its PTX."""
    level = library.cuda or _level_of_ptx(library)
    return (level[0], 0) if level else ()


def driver_for(library: Library, arch: str) -> Version:
    """Return the driver level that a library needs, which is higher where its PTX is compiled."""
    library = containers.relinked(library, arch)
    fits = (best_fit(names, arch)[0] for names, _ in library.containers)
    return _level_of_ptx(library) if Fit.PTX in fits else cuda_of(library)


def _level_of_ptx(library: Library) -> Version:
    return library.ptx_isa and cuda.level_for_ptx(library.ptx_isa)


def _cards_for(library: Library) -> str | None:
    core, file = usage.package_of(library).core, library.file
    return next((cards for pattern, cards in core.items() if re.search(pattern, file)), None)


def _variant_of(library: Library) -> tuple[str, Version] | None:
    named = _VARIANT.search(os.path.basename(library.path))
    return (named[1], (int(named[2]), int(named[3]))) if named else None


def _variant_for(libraries: Sequence[Library], build: Build) -> tuple[str, Version] | None:
    """Return the variant for torch's CUDA or ROCm, or else the nearest of its major version."""
    vendor, wanted = "rocm" if build.rocm else "cuda", (build.cuda or build.rocm)[:2]
    variants = filter(None, map(_variant_of, libraries))
    near = [variant for variant in variants if (variant[0], variant[1][:1]) == (vendor, wanted[:1])]
    return min(near, key=lambda v: (v[1] > wanted, abs(v[1][1] - wanted[1])), default=None)


def _judge_in_use(
    known: KnownPackage, libraries: list[Library], build: Build, machine: Machine, needs: Needs
) -> list[Finding]:
    """Judge a package, and by itself each of its libraries that the job surely imports by name."""
    for library in libraries:
        module = re.sub(r"[/\\]", ".", library.file.partition(".")[0])
        names = [f"{top}.{module}" if library.place else module for top in library.names]
        if any(f"{each}.".startswith(f"{name}.") for each in needs.sure_imports for name in names):
            alone = _judge_package(known, [library], machine)
            if any(finding.status == "fail" for finding in alone):
                return alone
    return _judge_package(known, loaded(libraries, build, machine.gpu.arch), machine)


def _judge_package(
    known: KnownPackage, libraries: list[Library], machine: Machine
) -> list[Finding]:
    name, arch = known.name, machine.gpu.arch
    unread = [
        Finding(
            "architecture",
            "skipped",
            f"{containers.subject(name, lib)} was not checked: {lib.problem}.",
        )
        for lib in libraries
        if lib.problem
    ]
    readable = [
        containers.relinked(lib, arch, machine.loader) for lib in libraries if not lib.problem
    ]
    others = [library for library in readable if not is_core(library, arch)]
    parts = [[library] for library in readable if is_core(library, arch)]
    findings = [_judge_part(known, part, machine, is_the_core=True) for part in parts]
    if others:
        finding = _judge_part(known, others, machine, is_the_core=False)
        if parts and finding.status == "fail":
            finding = finding._replace(lacks_kernels=name)
        findings.append(softened(finding, f"The core of {name} does run.") if parts else finding)
    failures = [finding for finding in findings if finding.status == "fail"]
    doubts = [finding for finding in findings if finding.status == "warn"]
    return [*(failures or doubts or findings)[:1], *unread[:1]]


def _judge_part(
    known: KnownPackage, libraries: list[Library], machine: Machine, *, is_the_core: bool
) -> Finding:
    driver, newest = machine.driver.cuda, max(libraries, key=cuda_of)
    subject = containers.subject(known.name, newest)
    if () < driver < cuda_of(newest) and not is_amd(machine.gpu.arch):
        with_any_driver = _judge_part(
            known, libraries, Machine(machine.gpu), is_the_core=is_the_core
        )
        if with_any_driver.status == "fail":
            return with_any_driver
        needed = f"CUDA {cuda_of(newest)[0]}"
        message = f"{subject} is built with {needed}, too new for {machine.driver_label}."
        finding = Finding(
            "driver",
            "fail",
            message,
            None,
            "driver",
            machine.driver_label,
            f"a driver for {needed}",
            subject=newest.path,
        )
        is_all = driver < min(map(cuda_of, libraries))
        return finding if is_all else softened(finding, f"Other parts of {known.name} are not.")
    finding = containers.weigh(known.name, libraries, machine, picks_kernels=is_the_core)
    finding = finding._replace(subject=newest.path)
    is_only_ptx = (
        finding.status == "warn" and finding.blame == "gpu" and _all_fit(libraries, machine)
    )
    if is_only_ptx and (known.ptx_is_intended or _has_nvccs_default(libraries)):
        return Finding("architecture", "pass", f"{subject} runs on the {machine.gpu} through PTX.")
    is_packed = any(library.zstd for library in libraries) and () < driver < _READS_ZSTD_SINCE
    if is_packed and finding.status == "pass":
        message = f"{subject} is compressed in a way that {machine.driver_label} may not read."
        return Finding("driver", "warn", message, "Use driver 550 or later.", "driver")
    if finding.status == "warn" and not _all_fit(libraries, machine):
        return finding._replace(fix=_cure(known.name, finding, machine))
    return finding


def _has_nvccs_default(libraries: Sequence[Library]) -> bool:
    """Whether no target was chosen, so that its makers themselves run it through PTX."""
    return all(names == _NVCCS_DEFAULT for lib in libraries for names, _ in lib.containers)


def _all_fit(libraries: Sequence[Library], machine: Machine) -> bool:
    lists = (names for library in libraries for names, _ in library.containers)
    return all(best_fit(names, machine.gpu.arch)[0] >= Fit.PTX for names in lists)


def _cure(package: str, finding: Finding, machine: Machine) -> str:
    arch = machine.gpu.arch
    if finding.blame == "driver":
        level = versions.show(machine.driver.cuda)
        return f"Use a host with a newer driver, or {package} built with CUDA {level} or earlier."
    if is_amd(arch):
        return f"Rebuild {package} with --offload-arch={arch} (PYTORCH_ROCM_ARCH={arch})."
    number = arch[3:]
    of_torch = f' (TORCH_CUDA_ARCH_LIST="{number[:-1]}.{number[-1]}")'
    setting = "" if packages.named(package).is_framework else of_torch
    return (
        f"Install a build of {package} for {arch}, or rebuild it with -gencode "
        f"arch=compute_{number},code={arch}{setting}."
    )
