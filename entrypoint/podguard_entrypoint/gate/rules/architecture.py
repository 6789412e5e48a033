"""Whether torch, or a bare list of targets, has kernels for a GPU."""

from __future__ import annotations

from ... import versions
from ...versions import Version
from ..facts import Build
from ..report import Blame, CheckStatus, Finding, softened
from ..tables import cuda
from ..targets import capability, is_amd
from .fit import DEFAULT_LOADER, Fit, Machine, best_fit

_OVERRIDES = {
    "gfx103": ("gfx1030", "10.3.0"),
    "gfx110": ("gfx1100", "11.0.0"),
}


def judge_architecture(build: Build, machine: Machine) -> Finding:
    gpu = machine.gpu
    if build.cpu_only:
        return cpu_only(build)
    if (build.cuda if is_amd(gpu.arch) else build.rocm) != ():
        made_for, needed = ("CUDA", "ROCm") if build.cuda else ("ROCm", "CUDA")
        message = f"{build.label} is a {made_for} build, which cannot use the {gpu}."
        found = f"a {made_for} build"
        return Finding("architecture", "fail", message, None, "gpu", found, f"a {needed} build")
    if not build.targets:
        return Finding(
            "architecture", "skipped", f"Could not tell what {build.label} was built for."
        )
    finding = judge_targets(build.label, build.targets, machine, build.cuda)
    if finding.status == "pass" and _lacks_blas(build, machine):
        message = f"The rocBLAS inside {build.label} has no files for the {gpu}."
        found = " ".join(build.blas_targets)
        return Finding("architecture", "fail", message, None, "gpu", found, gpu.arch)
    if build.confidence != "unconfirmed" or _toolkit_cannot_target(build.cuda, gpu.arch):
        return finding
    caveat = "This rests on an unconfirmed list of targets."
    if finding.status == "fail":
        return softened(finding, caveat)
    return finding._replace(message=f"{finding.message} {caveat}")


def cpu_only(build: Build) -> Finding:
    return Finding(
        "architecture",
        "fail",
        f"{build.label} is a CPU-only build.",
        "Install a CUDA or ROCm build of PyTorch.",
        "image",
        found="no GPU code at all",
        needed="a CUDA or ROCm build",
    )


def judge_targets(
    subject: str,
    names: tuple[str, ...],
    machine: Machine,
    toolkit: Version = (),
    ptx_isa: Version = (),
) -> Finding:
    """Judge the targets of one container, or those that all of a build's containers share."""
    gpu, loader = machine.gpu, machine.loader
    subject = subject[0].upper() + subject[1:] if subject.startswith("the ") else subject
    fit, target = best_fit(names, gpu.arch, toolkit, loader)

    def finding(status: CheckStatus, message: str, fix: str | None, blame: Blame) -> Finding:
        found = " ".join(names)
        return Finding("architecture", status, message, fix, blame, found, _wanted(gpu.arch))

    if fit == Fit.NATIVE and is_amd(gpu.arch) and loader.gfx_override not in (None, gpu.arch):
        message = f"HSA_OVERRIDE_GFX_VERSION passes the {gpu} off as {loader.gfx_override}."
        return finding("warn", message, "Unset it if the job hangs or crashes.", "config")
    if fit == Fit.NATIVE:
        return Finding("architecture", "pass", f"{subject} runs on the {gpu} through {target}.")
    if fit == Fit.DOUBTFUL:
        message = f"{subject} may run on the {gpu} through {target}, but that is not certain."
        return finding("warn", message, None, "gpu")
    if fit == Fit.PTX:
        level = cuda.level_for_ptx(ptx_isa) if ptx_isa else toolkit
        if machine.driver.cuda and machine.driver.cuda < level:
            message = f"{subject} has only PTX for the {gpu}, too new for {machine.driver_label}."
            needed = f"a driver for CUDA {versions.show(level)} or later"
            return Finding("driver", "fail", message, None, "driver", machine.driver_label, needed)
        message = (
            f"{subject} runs on the {gpu} only by compiling {target} at start-up, "
            "which is slow and does not cover every library."
        )
        return finding("warn", message, None, "gpu")
    if best_fit(names, gpu.arch, toolkit, DEFAULT_LOADER)[0] != Fit.NONE:
        variable = _variable_at_fault(machine)
        message = f"{variable} keeps the {gpu} from using the code that {subject} has for it."
        return finding("fail", message, f"Unset {variable}.", "config")
    message = f"{subject} has no kernels for the {gpu}."
    return finding("fail", message, _override_hint(names, gpu.arch), "gpu")


def _wanted(arch: str) -> str:
    major, minor = capability(arch)
    if is_amd(arch):
        return arch
    cubins = f"sm_{major}0 to {arch}" if minor and arch not in ("sm_53", "sm_62") else arch
    return f"{cubins}, or PTX up to compute_{major}{minor}"


def _variable_at_fault(machine: Machine) -> str:
    if is_amd(machine.gpu.arch):
        return "HSA_OVERRIDE_GFX_VERSION"
    return "CUDA_FORCE_PTX_JIT" if machine.loader.ptx_only else "CUDA_DISABLE_PTX_JIT"


def _override_hint(names: tuple[str, ...], arch: str) -> str | None:
    target, value = _OVERRIDES.get(arch[:6], ("", ""))
    if target not in names or arch == "gfx1103":  # which is reported to hang under the override
        return None
    return (
        f"HSA_OVERRIDE_GFX_VERSION={value} may help on Linux: it runs the {target} code on this "
        "card, although AMD does not support that."
    )


def _lacks_blas(build: Build, machine: Machine) -> bool:
    fit, _ = best_fit(build.blas_targets, machine.gpu.arch, loader=machine.loader)
    return bool(build.blas_targets) and fit == Fit.NONE


def _toolkit_cannot_target(toolkit: Version, arch: str) -> bool:
    """Whether no build with this toolkit can hold a cubin for the GPU, whatever a table says."""
    generation = cuda.support(f"sm_{capability(arch)[0]}0")
    last = cuda.support(arch).last_cuda
    return bool(toolkit) and (toolkit < generation.first_cuda or () < last < toolkit)
