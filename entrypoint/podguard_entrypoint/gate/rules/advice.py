"""Which PyTorch would run on a GPU, and which GPUs would run a build."""

from __future__ import annotations

import shlex
from typing import Iterator, NamedTuple, Sequence

from ... import versions
from ...versions import Version
from ..facts import Build, Driver, Gpu, Needs
from ..report import Finding
from ..tables import cuda, gpus, packages, torch_builds
from ..targets import is_amd
from . import libraries, signatures
from .architecture import judge_architecture
from .compatibility import UNKNOWN_JOB, judge_build
from .fit import Fit, Machine, best_fit

_COMES_WITH_TORCH = ("torchvision", "torchaudio")


class Recommendation(NamedTuple):
    torch: str
    variant: str
    torchvision: str
    platform: str
    caveats: tuple[str, ...]

    def command(self, python: str | None = None, *, with_audio: bool = False) -> str:
        """Return a pip command that also replaces another variant of the same version."""
        program = python or "python"
        if not self.platform.startswith("windows"):
            program = shlex.quote(program)
        elif " " in program:
            program = f'"{program}"'
        torch, vision = f"torch=={self.torch}+{self.variant}", f"torchvision=={self.torchvision}"
        if self.platform.endswith("aarch64"):  # where not every wheel names its variant
            names = f"--force-reinstall torch=={self.torch} {vision}"
        else:
            names = f"{torch} {vision}+{self.variant}"
        if with_audio:
            names += " torchaudio"
        return f"{program} -m pip install {names} --index-url {torch_builds.INDEX}/{self.variant}"


def recommend(
    machine: Machine, platform: str, python: Version = (), pins: str = "", cuda_major: Version = ()
) -> Recommendation | None:
    """Return the newest official build with cubins for the GPU that the driver can run."""
    for release in _releases(python):
        allowed = [each for each in release.torchvision if versions.satisfies(each, pins)]
        options = []
        for variant, build in torch_builds.wheels(release, platform).items() if allowed else ():
            caveats = caveats_of(build, machine)
            if caveats is not None and cuda_major in ((), build.cuda[:1]):
                level = machine.driver.cuda
                matched = not level or level >= build.cuda
                is_default = variant == release.pypi.get(platform)
                rank = (not caveats, matched, is_default, build.cuda or build.rocm)
                options.append((rank, variant, caveats))
        if options:
            _, variant, caveats = max(options)
            torch = max(allowed, key=versions.parse)
            return Recommendation(torch, variant, release.torchvision[torch], platform, caveats)
    return None


def plain_install(machine: Machine, platform: str, python: Version = ()) -> tuple[bool, str | None]:
    """Return whether `pip install torch` works, and the last series for which it does."""
    for age, release in enumerate(_releases(python)):
        build = torch_builds.wheels(release, platform).get(release.pypi.get(platform, ""))
        if build and caveats_of(build, machine) is not None:
            return age == 0, release.series
    return False, None


def working_gpus(build: Build, needs: Needs = UNKNOWN_JOB) -> list[str]:
    """Return well-known GPUs that run the build, those with caveats only as a last resort."""
    sure, doubtful = [], []
    for model in gpus.models():
        if model.common and (not model.arm_host or build.platform.endswith("aarch64")):
            findings = judge_build(build, Machine(Gpu(model.name, model.arch)), needs)
            statuses = {f.status for f in findings if f.check != "extension" or f.status == "fail"}
            if statuses == {"pass"}:
                sure.append(gpus.short_name(model.name))
            elif "fail" not in statuses and statuses - {"skipped"}:
                doubtful.append(gpus.short_name(model.name))
    return sure or doubtful


def with_advice(
    findings: Sequence[Finding], build: Build, machine: Machine, needs: Needs = UNKNOWN_JOB
) -> list[Finding]:
    """End the last architecture or driver failure with a build and with GPUs that would work."""
    advised = list(findings)
    for index, finding in reversed(list(enumerate(findings))):
        if finding.check in (known.id for known in signatures.known() if known.no_build_helps):
            continue
        if finding.status == "fail" and (finding.blame in ("gpu", "driver") or build.cpu_only):
            lines = [finding.fix, *_advice(finding, build, machine, needs)]
            advised[index] = finding._replace(fix="\n".join(filter(None, lines)) or None)
            break
    return advised


def caveats_of(build: Build, machine: Machine) -> tuple[str, ...] | None:
    """Return what is doubtful about a build on a machine, or None if it will not do."""
    arch = machine.gpu.arch
    if best_fit(build.targets, arch, build.cuda)[0] not in (Fit.NATIVE, Fit.DOUBTFUL):
        return None
    driver = Driver() if is_amd(arch) else machine.driver
    findings = judge_build(build, Machine(machine.gpu, driver))
    if any(finding.status == "fail" for finding in findings):
        return None
    caveats = [finding.message for finding in findings if finding.status == "warn"]
    if build.confidence == "unconfirmed":
        caveats.append("Its list of targets is inferred from neighbouring releases.")
    return tuple(caveats)


def _advice(finding: Finding, build: Build, machine: Machine, needs: Needs) -> Iterator[str]:
    if _is_torchs_fault(finding, build, machine, needs):
        if finding.blame == "driver" and build.cuda:
            yield from _driver_advice(build, machine)
        if machine.gpu.arch:
            yield from _torch_advice(build, machine)
    working = working_gpus(build, needs)
    if working and finding.blame == "driver":
        yield f"With such a driver this build runs on: {', '.join(working)}."
    elif working:
        yield f"Or use a GPU that runs this build: {', '.join(working)}."


def _is_torchs_fault(finding: Finding, build: Build, machine: Machine, needs: Needs) -> bool:
    if not needs.torch or (build.libraries and not build.torch):
        return False
    alone = judge_build(build._replace(libraries=(), packages=()), machine, needs)
    is_a_packages = (
        finding.check in ("extension", "card", "import")
        or (finding.check == "driver" and bool(build.libraries))
        or packages.is_known(finding.check.partition("smoke.")[2])
    )
    return not is_a_packages or any(each.status == "fail" for each in alone)


def _torch_advice(build: Build, machine: Machine) -> Iterator[str]:
    """Name a build that runs and that the installed packages allow, or else those in the way."""
    pinning = [p for p in build.packages if p.torch_pin and p.name not in _COMES_WITH_TORCH]
    bound = [package.name for package in pinning if package.torch_pin.startswith("==")]
    compiled = (lib for name in bound for lib in libraries.by_package(build).get(name, ()))
    major = max((library.cuda[:1] for library in compiled), default=())
    where = (machine, build.platform, build.python_version)
    best = recommend(*where, ",".join(package.torch_pin for package in pinning), major)
    if best and f"{best.torch}+{best.variant}" != build.torch:
        command = best.command(build.python, with_audio=bool(build.version_of("torchaudio")))
        yield f"Install a PyTorch that runs here:\n  {command}"
    elif not best and (free := recommend(*where)):
        in_the_way = [
            p for p in pinning if not versions.satisfies(free.torch, p.torch_pin)
        ] or pinning
        for name, version, pin in in_the_way:
            yield f"{name} {version} needs torch{pin}, of which no build suits it and this machine."
        names = " and ".join(package.name for package in in_the_way)
        example = f"{free.torch}+{free.variant}"
        yield f"Install a release of {names} whose own torch runs here, as {example} does."
    elif not best:
        yield f"No official PyTorch for this Python, driver and platform runs on {machine.gpu}."


def _driver_advice(build: Build, machine: Machine) -> Iterator[str]:
    matching = cuda.matching_driver(build.cuda, build.platform)
    last = cuda.support(machine.gpu.arch).last_driver
    if last and versions.parse(matching)[:1] > last:
        yield f"A newer driver is no cure: R{last[0]} is the last for this GPU."
    elif machine.gpu.arch and judge_architecture(build, Machine(machine.gpu)).status == "fail":
        yield "A newer driver is no cure: this build has no code for this GPU either."
    else:
        driver = f"driver {matching} or later" if matching else "a newer driver"
        yield f"Use a host with {driver} (CUDA {versions.show(build.cuda)})."


def _releases(python: Version) -> list[torch_builds.Release]:
    wanted = versions.show(python[:2])
    return [r for r in torch_builds.releases() if not python or wanted in r.pythons]
