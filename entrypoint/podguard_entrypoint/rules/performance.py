"""Whether GPUs that work are as fast as was paid for. Slow is not broken, so these only warn."""

from __future__ import annotations

from typing import Iterator, Sequence

from ..facts import Gpu
from ..report import Finding
from ..smoke.steps import StepOutcome

POWER = "power"
"""The check whose warning makes a host a poor one."""
SHARE_OF_POWER = 0.7  # an RTX 3090 at 57% of its power gave 53% of its speed
_FEW_LANES = 4
_SHARE_OF_THE_FASTEST = 0.75
_LEAST_TFLOPS = 1.0  # below this, the time is mostly that of launching the kernel
_FIX = "Prefer another machine."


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
    shown = ", ".join(f"{each:.3g}" for each in tflops)
    slowest, fastest = min(tflops), max(tflops)
    if fastest >= _LEAST_TFLOPS and slowest < fastest * _SHARE_OF_THE_FASTEST:
        message = (
            f"GPU {tflops.index(slowest)} has {slowest / fastest:.0%} of the speed of "
            f"GPU {tflops.index(fastest)}, and the others may have to wait for it."
        )
        return Finding("speed", "warn", message, _FIX, "host", f"{shown} TFLOPS")
    return Finding("speed", "pass", "A matmul in fp16 was timed.", found=f"{shown} TFLOPS")


def tflops_in(findings: Sequence[Finding]) -> list[float]:
    """Return the figures that `judge_speeds` has put into a report."""
    found = next((each.found for each in findings if each.check == "speed"), None) or ""
    return [float(word) for word in found.rpartition(" ")[0].split(", ") if word]
