"""Whether the host is sound, has what was rented, and is as fast as was paid for.

Slow is not broken, so what is said of speed only warns.
"""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from ..facts import GIB, Gpu, Host, Rental
from ..kernels.steps import StepOutcome
from ..report import Finding
from . import signatures

_NO_DEVICE, _DRIVER_MISMATCH = 100, 803
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NVML_FAULTS = {8: "is short of power", 15: "has fallen off the bus", 16: "needs a reset"}
_ANOTHER_HOST = "Use another machine, and report this one to its provider."
# Catalogues count a gigabyte as 10^9 or 2^30 bytes, and ECC takes up to an eighth.
_SHARE_OF_NOMINAL_VRAM = 0.8
POWER = "power"
"""The check whose warning makes a host a poor one."""
SHARE_OF_POWER = 0.7  # an RTX 3090 at 57% of its power gave 53% of its speed
_FEW_LANES = 4
_SHARE_OF_THE_FASTEST = 0.75
_LEAST_TFLOPS = 1.0  # below this, the time is mostly that of launching the kernel
_FIX = "Prefer another machine."


def judge_host(host: Host, rental: Rental | None, env: Mapping[str, str]) -> Iterator[Finding]:
    if host.breakdown:
        yield _fault("gpu", f"The process that asked the NVIDIA driver {host.breakdown}.")
    elif host.error not in (None, _NO_DEVICE):
        yield _start_up_error(host)
    elif not host.gpus:
        yield _no_gpu(host, rental, env)
    elif rental and len(host.gpus) < rental.gpus and not any(name in env for name in _HIDING):
        yield _fault(
            "gpu", f"{rental.gpus} GPUs were rented, but only {len(host.gpus)} can be used."
        )
    for index, gpu in enumerate(host.gpus):
        label = f"GPU {index}, the {gpu},"
        problems = [*_judge_memory(gpu, label, rental, host), *_judge_signals(gpu, label)]
        memory = f"{gpu.memory / GIB:.0f} GiB" if gpu.memory else "memory of unknown size"
        kind = "a MIG slice of " if gpu.mig else ""
        yield Finding("gpu", "pass", f"GPU {index} is {kind}the {gpu}, with {memory}.")
        yield from problems


def judge_limits(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Warn of what the host holds back from rented GPUs. One's own may be capped on purpose."""
    for index, gpu in enumerate(gpus):
        health, label = gpu.health, f"GPU {index}, the {gpu},"
        limit, default = health.power_limit, health.default_power_limit
        if limit and default and limit < default * SHARE_OF_POWER:
            message = f"{label} is capped at {limit:.0f} of its {default:.0f} W."
            yield Finding(POWER, "warn", message, _FIX, "host")
        lanes, most = health.pcie_width, health.max_pcie_width
        if lanes and most and lanes <= _FEW_LANES and lanes < most:
            message = f"{label} has {lanes} of its {most} PCIe lanes, so copies to it are slow."
            yield Finding("pcie", "warn", message, _FIX, "host")


def judge_speeds(outcome: StepOutcome) -> Finding:
    """Report the timed matmuls, and compare the GPUs with each other."""
    tflops = list(outcome.figures)
    if not tflops:
        return Finding("speed", "skipped", "The GPU's speed could not be measured.")
    shown = ", ".join(f"{figure:.3g}" for figure in tflops)
    measured = Finding("speed", "pass", "A matmul in fp16 was timed.", found=f"{shown} TFLOPS")
    measured = measured._replace(figures=tuple(float(f"{figure:.3g}") for figure in tflops))
    slowest, fastest = min(tflops), max(tflops)
    if fastest >= _LEAST_TFLOPS and slowest < fastest * _SHARE_OF_THE_FASTEST:
        message = (
            f"GPU {tflops.index(slowest)} has {slowest / fastest:.0%} of the speed of "
            f"GPU {tflops.index(fastest)}, and the others may have to wait for it."
        )
        return measured._replace(status="warn", message=message, fix=_FIX, blame="host")
    return measured


def tflops_in(findings: Sequence[Finding]) -> list[float]:
    """Return the figures that `judge_speeds` has put into a report."""
    return next(([*finding.figures] for finding in findings if finding.check == "speed"), [])


def _start_up_error(host: Host) -> Finding:
    known = signatures.for_code(host.error)
    found = f"CUDA error {host.error} from {host.driver.library or 'libcuda'}"
    if host.error == _DRIVER_MISMATCH and host.driver.is_compat:
        message = "A compat libcuda is forced onto a host driver that it does not match."
        fix = "Take the compat folder out of LD_LIBRARY_PATH and the linker's cache."
        return Finding("driver", "fail", message, fix, "config", found)
    if known is None or known.blame is None:
        return _fault("driver", "The NVIDIA driver does not start.")._replace(found=found)
    blame = "host" if known.at_start_up_is_host else known.blame
    fix = _ANOTHER_HOST if known.at_start_up_is_host else known.cure
    return Finding("driver", "fail", f"CUDA does not start. {known.cause}", fix, blame, found)


def _no_gpu(host: Host, rental: Rental | None, env: Mapping[str, str]) -> Finding:
    for name in _HIDING:
        if name in env and (host.listed_gpus or host.error or not rental):
            message = f"No GPU is visible, and {name} is set to {env[name]!r}."
            return Finding("gpu", "fail", message, f"Unset {name}, or name a GPU in it.", "config")
    if host.listed_gpus:
        message = "The system lists a GPU, but CUDA cannot use it (as with MIG on and no instance)."
        return _fault("gpu", message)
    if rental:
        return _fault("gpu", "A GPU was rented, but the container has none.")
    return Finding(
        "gpu",
        "fail",
        "No GPU is visible." if host.driver.cuda else "No NVIDIA or AMD driver was found.",
        "Run on a machine with a GPU. Docker needs --gpus all for NVIDIA, and "
        "--device /dev/kfd --device /dev/dri for AMD.",
        "config",
    )


def _judge_memory(gpu: Gpu, label: str, rental: Rental | None, host: Host) -> Iterator[Finding]:
    if gpu.memory is None:
        return
    total, used = gpu.memory, gpu.health.used_memory or 0
    if not total:
        yield _fault("health", f"{label} reports no memory at all.")
    elif rental and total < rental.vram_gb * _SHARE_OF_NOMINAL_VRAM * 1e9:
        kind = " It is a MIG slice." if gpu.mig else ""
        message = f"{label} has {total / GIB:.0f} GiB, but {rental.vram_gb:g} GB were rented.{kind}"
        yield _fault("health", message)
    elif used > max(2 * GIB, total / 10):
        whom = "another process here" if host.used_here else "someone else"
        message = f"{label} has {used / GIB:.0f} of its {total / GIB:.0f} GiB taken by {whom}."
        if used > total * _tolerated_share(rental, host):
            yield _fault("health", message)
        else:
            yield Finding("health", "warn", message, "End the other process if you can.", "host")


def _tolerated_share(rental: Rental | None, host: Host) -> float:
    """Return how much of a GPU's memory may be taken before that shows a faulty machine."""
    if rental is None:
        return 0.9  # on one's own machine, sharing a GPU may be intended
    if host.used_here:
        return 1  # such as the user's notebook, which another machine would not cure
    return 0.25 if rental.fresh else 0.5


def _judge_signals(gpu: Gpu, label: str) -> Iterator[Finding]:
    health = gpu.health
    faults = (
        (health.fault, _NVML_FAULTS.get(health.fault or 0)),
        (health.uncorrected_ecc, f"has had {health.uncorrected_ecc} uncorrected ECC errors"),
        (health.remap_failed, "has bad memory rows that it could not remap"),
        (health.needs_recovery, "asks for a reset or a reboot"),
        (health.compute_prohibited, "is set to allow no computing"),
    )
    doubts = (
        (health.remap_pending, "has bad memory that it will retire at its next reset"),
        (health.slowed_down, "is being slowed down by heat or a lack of power"),
    )
    yield from (_fault("health", f"{label} {text}.") for seen, text in faults if seen)
    for seen, text in doubts:
        if seen:
            yield Finding("health", "warn", f"{label} {text}.", "Prefer another machine.", "host")


def _fault(check: str, message: str) -> Finding:
    return Finding(check, "fail", message, _ANOTHER_HOST, "host")
