"""Whether a build's CUDA suits the driver, and whether its libraries know the GPU."""

from __future__ import annotations

from typing import Iterator, Mapping

from ... import versions
from ...versions import show
from ..facts import Build, Needs
from ..report import Finding
from ..tables import cuda
from ..targets import capability, is_amd
from .fit import Machine

_CUDNN_9_SINCE_TORCH = (2, 4)


def judge_driver(build: Build, machine: Machine) -> Iterator[Finding]:
    """Judge whether the driver is new enough for the build's CUDA.

    Within a major version of CUDA an older driver will do; across majors it will not.
    """
    driver = machine.driver
    if not build.cuda or not driver.cuda or is_amd(machine.gpu.arch):
        return
    floor = cuda.floor_level(build.cuda)
    oldest = cuda.floor_driver(build.cuda, build.platform)
    have = versions.parse(driver.version)
    below_floor = () < have < versions.parse(oldest)[: len(have)]
    relies_on_floor = driver.cuda < build.cuda and not driver.is_compat
    subject = f"{build.label} is built with CUDA {show(build.cuda)}"
    if driver.cuda < floor or (relies_on_floor and below_floor):
        yield Finding(
            "driver",
            "fail",
            f"{subject}, too new for {machine.driver_label}.",
            blame="driver",
            found=machine.driver_label,
            needed=f"driver {oldest} or later" if oldest else f"a driver for CUDA {show(floor)}",
        )
    else:
        through = f" through {driver.library}" if driver.is_compat else ""
        yield Finding("driver", "pass", f"{subject}, which {machine.driver_label} runs{through}.")


def judge_driver_knows_gpu(machine: Machine) -> Iterator[Finding]:
    """Judge whether a driver supports a GPU.

    For a machine that is only described. A live driver that lists a GPU supports it.
    """
    support = cuda.support(machine.gpu.arch)
    driver = machine.driver
    if driver.cuda and driver.cuda < support.first_cuda:
        message = f"The {machine.gpu} is newer than {machine.driver_label}."
        fix = f"Use a driver for CUDA {show(support.first_cuda)} or later."
        # Within a generation the table is unconfirmed; before it, no driver can know the card.
        predates = driver.cuda < cuda.support(f"sm_{capability(machine.gpu.arch)[0]}0").first_cuda
        yield Finding("driver", "fail" if predates else "warn", message, fix, "driver")
    elif () < support.last_driver < versions.parse(driver.version)[:1]:
        message = f"Drivers after R{support.last_driver[0]} do not support the {machine.gpu}."
        yield Finding("driver", "warn", message, f"Use R{support.last_driver[0]}.", "driver")


def judge_components(
    build: Build, machine: Machine, needs: Needs, env: Mapping[str, str]
) -> Iterator[Finding]:
    """Warn where NVRTC, cuDNN or Triton do not know the GPU.

    Torch's kernels may fit a GPU that its compilers and libraries do not know.
    """
    gpu = machine.gpu
    if not build.cuda or is_amd(gpu.arch):
        return
    support = cuda.support(gpu.arch)
    nvrtc = versions.parse(build.components.get("nvrtc"))[:2] or build.cuda
    if nvrtc < support.first_cuda:
        yield _warning(
            f"The {gpu} is newer than the build's CUDA {show(nvrtc)}, so operators that are "
            "compiled at run time may fail with 'invalid value for --gpu-architecture'.",
            f"Use a build with CUDA {show(support.first_cuda)} or later.",
        )
    cudnn = versions.parse(build.components.get("cudnn"))[:2]
    assumed = (9, 0) if versions.parse(build.torch) >= _CUDNN_9_SINCE_TORCH else ()
    if () < support.dropped_by_cudnn <= (cudnn or assumed):
        yield _warning(
            f"cuDNN {show(support.dropped_by_cudnn)} and later do not support the {gpu}, so "
            "convolutions may fail.",
            "Set torch.backends.cudnn.enabled = False, or use a build with an older cuDNN.",
        )
    elif () < cudnn < support.first_cudnn:
        yield _warning(
            f"cuDNN {show(cudnn)} predates the {gpu}, so convolutions may fail or be slow.",
            f"Use a build with cuDNN {show(support.first_cudnn)} or later.",
        )
    if "triton" in needs.features:
        yield from _judge_triton(versions.parse(build.components.get("triton"))[:2], machine, env)


def _judge_triton(
    triton: versions.Version, machine: Machine, env: Mapping[str, str]
) -> Iterator[Finding]:
    first = cuda.support(machine.gpu.arch).first_triton
    if capability(machine.gpu.arch) < (7, 0):
        yield _warning(
            f"Triton and torch.compile do not support the {machine.gpu}.",
            "Use a GPU with compute capability 7.0 or later, or set TORCHDYNAMO_DISABLE=1.",
        )
    elif () < triton < first and not env.get("TRITON_PTXAS_PATH"):
        yield _warning(
            f"The ptxas inside Triton {show(triton)} does not know the {machine.gpu}.",
            f"Use Triton {show(first)} or later, or point TRITON_PTXAS_PATH at a newer ptxas.",
        )


def _warning(message: str, fix: str) -> Finding:
    return Finding("toolkit", "warn", message, fix, "gpu")
