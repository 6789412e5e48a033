"""Whether the host is sound, and has what was rented."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from ..facts import GIB, Gpu, Health, Host, Rental
from ..report import Finding
from . import signatures

_NO_DEVICE, _DRIVER_MISMATCH = 100, 803
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NVML_FAULTS = {8: "is short of power", 15: "has fallen off the bus", 16: "needs a reset"}
_ANOTHER_HOST = "Use another machine, and report this one to its provider."
# Catalogues count a gigabyte as 10^9 or 2^30 bytes, and ECC takes up to an eighth.
_SHARE_OF_NOMINAL_VRAM = 0.8
SHARE_OF_POWER = 0.7  # an RTX 3090 at 57% of its power gave 53% of its speed
_FEW_LANES = 4
_RECOVER_LINKS_BETWEEN_MACHINES = 5
_HARDWARE, _SOFTWARE_HEAT, _HARDWARE_HEAT, _POWER_BRAKE = 0x8, 0x20, 0x40, 0x80
_THROTTLES = {
    _POWER_BRAKE: "its machine's power brake",
    _HARDWARE_HEAT: "heat",
    _SOFTWARE_HEAT: "heat",
    _HARDWARE: "heat or a lack of power",
}
PREFER_ANOTHER = "Prefer another machine."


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
    if host.nvml_breakdown:
        yield _without_nvml(host.nvml_breakdown)
    for index, gpu in enumerate(host.gpus):
        label = _label(index, gpu)
        problems = [*_judge_memory(gpu, label, rental, host), *_judge_signals(gpu.health, label)]
        # The other reasons also show on a GPU that is idle, or is just changing its clock.
        reasons = (gpu.health.throttle_reasons or 0) & (_POWER_BRAKE | _HARDWARE_HEAT)
        problems += _judge_throttling(reasons, label)
        if _is_rented(rental) and is_capped(gpu.health):
            limit, default = gpu.health.power_limit, gpu.health.default_power_limit
            problems.append(
                _doubt("power", f"{label} is capped at {limit:.0f} of its {default:.0f} W.")
            )
        memory = f"{gpu.memory / GIB:.0f} GiB" if gpu.memory else "memory of unknown size"
        kind = "a MIG slice of " if gpu.mig else ""
        yield Finding("gpu", "pass", f"GPU {index} is {kind}the {gpu}, with {memory}.")
        yield from problems


def judge_readings(
    host: Host, readings: Sequence[Sequence[Health] | None], rental: Rental | None
) -> Iterator[Finding]:
    """Judge what NVML has said of the GPUs under load, and in the last reading, after it."""
    if None in readings:
        yield _without_nvml("stopped answering under load")
    for index, (gpu, *healths) in enumerate(zip(host.gpus, *filter(None, readings))):
        if not healths:
            return
        label, loaded = _label(index, gpu), healths[:-1]
        yield from _judge_signals(healths[-1], label)
        seen = [health.throttle_reasons or 0 for health in loaded]
        lasting = (bit for bit in _THROTTLES if 2 * sum(bool(r & bit) for r in seen) > len(seen))
        yield from _judge_throttling(sum(lasting), label)
        # An idle link may narrow.
        lanes, most = max(each.pcie_width or 0 for each in healths), gpu.health.max_pcie_width or 0
        if _is_rented(rental) and 0 < lanes <= _FEW_LANES and lanes < most:
            message = f"{label} has {lanes} of its {most} PCIe lanes, so copies to it are slow."
            yield _doubt("pcie", message)


def is_capped(health: Health) -> bool:
    limit, default = health.power_limit, health.default_power_limit
    return bool(limit and default and limit < default * SHARE_OF_POWER)


def is_shared(host: Host, rental: Rental | None) -> bool:
    """Whether other work may need the GPUs while the gate runs."""
    return not (_is_rented(rental) and rental and rental.fresh) or host.used_here


def lacking_memory(host: Host, rental: Rental | None) -> list[int]:
    """Return the bytes that each GPU must have free, or 0 where NVML says that it has."""
    share = _tolerated_share(rental, host)
    sizes = ((gpu.health.used_memory or 0, gpu.memory or 0) for gpu in host.gpus)
    return [int(total * (1 - share)) if used > total * share else 0 for used, total in sizes]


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
        yield _fault("vram", f"{label} reports no memory at all.")
    elif rental and total < rental.vram_gb * _SHARE_OF_NOMINAL_VRAM * 1e9:
        kind = " It is a MIG slice." if gpu.mig else ""
        message = f"{label} has {total / GIB:.0f} GiB, but {rental.vram_gb:g} GB were rented.{kind}"
        yield _fault("vram", message)
    elif used > max(2 * GIB, total / 10):
        whom = "another process here" if host.used_here else "someone else"
        message = f"{label} has {used / GIB:.0f} of its {total / GIB:.0f} GiB taken by {whom}."
        if used > total * _tolerated_share(rental, host):
            yield _fault("vram", message)
        else:
            yield Finding("vram", "warn", message, "End the other process if you can.", "host")


def _tolerated_share(rental: Rental | None, host: Host) -> float:
    """Return how much of a GPU's memory may be taken before that shows a faulty machine."""
    if rental is None or rental.is_own:
        return 0.9  # on one's own machine, sharing a GPU may be intended
    if host.used_here:
        return 1  # such as the user's notebook, which another machine would not cure
    return 0.25 if rental.fresh else 0.5


def _judge_signals(health: Health, label: str) -> Iterator[Finding]:
    is_between_machines = health.recovery_action == _RECOVER_LINKS_BETWEEN_MACHINES
    faults = (
        (health.fault, _NVML_FAULTS.get(health.fault or 0)),
        (health.uncorrected_ecc, f"has had {health.uncorrected_ecc} uncorrected ECC errors"),
        (health.remap_failed, "has bad memory rows that it could not remap"),
        (health.recovery_action and not is_between_machines, "asks for a reset or a reboot"),
        (health.compute_prohibited, "is set to allow no computing"),
    )
    yield from (_fault("health", f"{label} {text}.") for seen, text in faults if seen)
    if health.remap_pending:
        doubt = _doubt("remap", f"{label} has bad memory that it will retire at its next reset.")
        yield doubt._replace(is_poor=bool(health.uncorrectable_rows))
    if is_between_machines:
        yield _doubt("health", f"{label} has lost its NVLink to other machines.")


def _judge_throttling(reasons: int, label: str) -> Iterator[Finding]:
    if cause := next((text for bit, text in _THROTTLES.items() if reasons & bit), None):
        yield _doubt("throttling", f"{label} is slowed down by {cause}.")._replace(is_poor=True)


def _without_nvml(ending: str) -> Finding:
    return _doubt("health", f"The GPUs' health is unknown: the process that asked NVML {ending}.")


def _is_rented(rental: Rental | None) -> bool:
    """One's own GPUs may be held back on purpose."""
    return rental is not None and not rental.is_own


def _label(index: int, gpu: Gpu) -> str:
    return f"GPU {index}, the {gpu},"


def _doubt(check: str, message: str) -> Finding:
    return Finding(check, "warn", message, PREFER_ANOTHER, "host")


def _fault(check: str, message: str) -> Finding:
    return Finding(check, "fail", message, _ANOTHER_HOST, "host")
