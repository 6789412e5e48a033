"""Whatever `podguard inspect` is pointed at, as a build, and its verdict on each GPU."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from podguard_entrypoint import versions
from podguard_entrypoint.errors import UnreadableBinaryError, UsageError
from podguard_entrypoint.gate import targets
from podguard_entrypoint.gate.binaries import NO_DECODER
from podguard_entrypoint.gate.command_line import is_python
from podguard_entrypoint.gate.facts import Build, Driver, Gpu, Library, Needs
from podguard_entrypoint.gate.probes import native_code, pythons, torch_build
from podguard_entrypoint.gate.probes.distributions import Distributions
from podguard_entrypoint.gate.report import Finding, Report, conclude
from podguard_entrypoint.gate.rules.advice import with_advice
from podguard_entrypoint.gate.rules.compatibility import judge_build
from podguard_entrypoint.gate.rules.fit import Machine
from podguard_entrypoint.gate.rules.toolkit import judge_driver_knows_gpu
from podguard_entrypoint.gate.tables import gpus, torch_builds
from podguard_entrypoint.gate.tables.packages import normalised
from podguard_entrypoint.versions import Version

from ..images.streams import read_member
from ..job.resolution.remote_wheels import described_in

FROM_ITS_FILES = "its files"
_LOOKS_LIKE_A_PATH = re.compile(r"^([./~]|[A-Za-z]:\\)|\.(whl|so|dll|pyd|exe)$")
# zipfile raises RuntimeError for a method that it lacks, and for a member that needs a password.
_OF_A_DAMAGED_ZIP = (OSError, EOFError, RuntimeError, UnicodeError, zipfile.BadZipFile, zlib.error)


def read_wheel(path: str) -> Build:
    try:
        with zipfile.ZipFile(path) as wheel:
            build = _torch(wheel) if "torch/version.py" in wheel.namelist() else _extension(wheel)
    except _OF_A_DAMAGED_ZIP as error:
        reason = str(error) or "it is truncated"
        raise UnreadableBinaryError(f"{path}: could not read it: {reason}") from None
    name = os.path.basename(path)
    python = re.search(r"-cp(\d)(\d+)-cp", name)
    return build._replace(
        platform=pythons.platform_name(name.rpartition("-")[2]),
        python_version=(int(python[1]), int(python[2])) if python else (),
    )


@dataclass(frozen=True)
class Subject:
    build: Build
    basis: str
    source: str | None
    """Where the knowledge came from; None if there is none."""
    warnings: tuple[str, ...] = ()
    required_cuda: Version = ()

    @property
    def needs(self) -> Needs:
        """Beside torch, an extension may go unused. Without it, the binaries are the subject."""
        libraries = () if self.build.torch else self.build.libraries
        return Needs(frozenset(name for library in libraries for name in library.names))

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets that torch declares, or that all of the binaries' containers have."""
        if self.build.torch or self.build.targets:
            return self.build.targets
        readable = (library for library in self.build.libraries if library.containers)
        return targets.common([library.common_targets for library in readable])


def resolve(target: str, platform: str, *, deep: bool = False) -> Subject:
    if os.path.exists(target):
        return Subject(_from_disk(target), "read", FROM_ITS_FILES)
    if release := re.fullmatch(r"torch ?==? ?(\S+)", target.strip()):
        build = torch_builds.lookup(release[1], platform)
        if build is None:
            warning = f"The table of official builds has no torch {release[1]} for {platform}."
            return Subject(Build(platform=platform), "guessed", None, (warning,))
        return Subject(build, "guessed", f"the table of official builds ({build.confidence})")
    if names := targets.parse_list(target):
        return Subject(Build(targets=names, platform=platform), "read", "the list given")
    if _LOOKS_LIKE_A_PATH.search(target):
        raise UsageError(f"{target}: no such file or folder")
    if re.match(r"(sm|compute)_|gfx\d|torch[<>~!]", target) or " " in target:
        raise UsageError(
            f"cannot read {target!r}; write it like 'sm_80 sm_90' or torch==2.4.1+cu124"
        )
    from ..images.facts import learn

    facts = learn(target, cpu=platform.partition("-")[2], deep=deep, try_engine=True)
    return Subject(facts.build, facts.basis, facts.source, facts.warnings, facts.required_cuda)


@dataclass(frozen=True)
class Generation:
    name: str
    arch: str
    examples: tuple[str, ...]
    verdict: str
    limit: str | None
    """The package that keeps it from passing."""


def details(subject: Subject) -> dict[str, object]:
    build = subject.build
    return {
        "targets": list(subject.targets),
        "basis": subject.basis,
        "source": subject.source,
        "torch": build.torch,
    }


def on_gpu(subject: Subject, model: gpus.Model, driver: Driver) -> Report:
    machine = Machine(Gpu(model.name, model.arch), driver)
    findings = [*caveats(subject), *judge_build(subject.build, machine, subject.needs)]
    findings += judge_driver_knows_gpu(machine)
    if not model.confirmed:
        message = f"That the {model.name} is {model.arch} is unconfirmed."
        findings.append(Finding("gpu", "warn", message))
    if () < driver.cuda < subject.required_cuda:
        needed = f"CUDA {versions.show(subject.required_cuda)}"
        message = f"The image asks for {needed}, so {machine.driver_label} may refuse to start it."
        fix = "Use a newer driver, or set NVIDIA_DISABLE_REQUIRE=1."
        findings.append(Finding("driver", "warn", message, fix, "driver"))
    return conclude(with_advice(findings, subject.build, machine, subject.needs), details(subject))


def caveats(subject: Subject) -> list[Finding]:
    findings = [Finding("source", "warn", warning) for warning in subject.warnings]
    build = subject.build
    if not (build.torch or build.targets or build.libraries):
        message = "No GPU code was found." if subject.source else "Nothing is known of its build."
        fix = None if subject.source or subject.warnings else "Read its layers with --deep."
        if subject.source == FROM_ITS_FILES:
            fix = "NVIDIA's and AMD's own libraries are left out, unless you name the file itself."
        findings.append(Finding("architecture", "skipped", message, fix))
    return findings


def by_generation(subject: Subject, driver: Driver) -> list[Generation]:
    """Cover the well-known GPUs of the build's vendor."""
    names = [*subject.targets, *(t for lib in subject.build.libraries for t in lib.common_targets)]
    vendors = {targets.is_amd(name) for name in names} or {bool(subject.build.rocm)}
    grouped: dict[str, list[gpus.Model]] = {}
    for model in gpus.models():
        if model.common and targets.is_amd(model.arch) in vendors:
            grouped.setdefault(model.arch, []).append(model)
    return [_generation(subject, models, driver) for models in grouped.values()]


def _torch(wheel: zipfile.ZipFile) -> Build:
    names, build = wheel.namelist(), described_in(wheel)
    for name in () if build.targets or build.cpu_only else torch_build.KERNEL_LIBRARIES:
        library = _library(wheel, f"torch/{name}") if f"torch/{name}" in names else None
        if library and library.containers:
            return build._replace(targets=library.containers[0][0])
    return build


def _extension(wheel: zipfile.ZipFile) -> Build:
    """Take a wheel's modules for one package, as the gate does once it is installed."""
    found = (_library(wheel, n) for n in wheel.namelist() if native_code.is_worth_reading(n))
    libraries = [native_code.attributed(library, library.path) for library in found if library]
    if len({library.package for library in libraries}) > 1:
        name = normalised(os.path.basename(wheel.filename or "").partition("-")[0])
        libraries = [library._replace(package=name) for library in libraries]
    return Build(libraries=tuple(libraries))


def _library(wheel: zipfile.ZipFile, name: str) -> Library | None:
    with wheel.open(name) as member:
        return read_member(member.read, wheel.getinfo(name).file_size, name)


def _from_disk(path: str) -> Build:
    if path.endswith(".whl"):
        return read_wheel(path)
    if is_python(os.path.basename(program := pythons.program_of(path))) and os.path.isfile(program):
        python = pythons.named(os.path.abspath(path))
        return _with_packages(torch_build.read_build(python), python.paths)
    if os.path.isfile(os.path.join(path, "torch", "version.py")):
        return _with_packages(torch_build.read_folder(os.path.join(path, "torch")), [path])
    if os.path.isdir(path):
        return Build(libraries=native_code.scan_folder(path))
    libraries = native_code.read_program(path)
    if libraries and libraries[0].problem and libraries[0].problem != NO_DECODER:
        raise UnreadableBinaryError(f"{path}: {libraries[0].problem}")
    if libraries and re.fullmatch(r"(lib)?torch(_cuda|_hip)?\.(so|dll)", os.path.basename(path)):
        return Build(targets=libraries[0].containers[0][0] if libraries[0].containers else ())
    return Build(libraries=libraries)


def _with_packages(build: Build, folders: Sequence[str]) -> Build:
    installed = Distributions(folders)
    libraries = native_code.scan(folders, installed)
    return build._replace(libraries=libraries, packages=installed.noteworthy(libraries))


def _generation(subject: Subject, models: list[gpus.Model], driver: Driver) -> Generation:
    build, first = subject.build, models[0]
    machine = Machine(Gpu(first.name, first.arch), driver)
    report = conclude(judge_build(build, machine, subject.needs))
    parts = {"torch" if build.torch else "": build._replace(libraries=())}
    for package in dict.fromkeys(library.package for library in build.libraries):
        own = tuple(library for library in build.libraries if library.package == package)
        parts[package] = build._replace(torch=None, targets=(), libraries=own)
    limits = [
        name
        for name, part in parts.items()
        if any(
            f.status in ("warn", "fail")
            for f in judge_build(part, Machine(machine.gpu), subject.needs)
        )
    ]
    if any(finding.blame == "driver" for finding in report.findings):
        limits.append("the driver")
    examples = tuple(gpus.short_name(model.name) for model in models)
    return Generation(
        first.generation, first.arch, examples, report.verdict, ", ".join(limits) or None
    )
