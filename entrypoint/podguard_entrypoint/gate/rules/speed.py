"""Whether the GPUs are as fast as their model, and as each other.

No card has confirmed the published figures, so nothing here fails the gate.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from ..facts import Gpu
from ..kernels.steps import StepOutcome
from ..report import Finding
from ..tables import gpus as table
from .health import PREFER_ANOTHER, is_capped

# Published figures are for each card's best size, and a healthy card has given 64% at another.
_SLOW, _POOR = 0.6, 0.5
# Where a power cap or a faster GPU of the same model bears the loss out, less is believed.
_SURELY_SLOWER = 0.75


class _Measure(NamedTuple):
    title: str
    step: str
    figure: str
    unit: str
    published: str
    is_judged: bool


_MEASURES = (
    _Measure("matmul", "large_matmul", "tflops", "TFLOPS", "tflops", is_judged=True),
    _Measure("memory", "memory", "gb_per_s", "GB/s", "memory_gb_per_s", is_judged=True),
    _Measure("host copy", "host_copy", "gb_per_s", "GB/s", "host_copy_gb_per_s", is_judged=False),
    _Measure(
        "all-reduce", "all_reduce", "gb_per_s", "GB/s", "all_reduce_gb_per_s", is_judged=False
    ),
)


class _Loss(NamedTuple):
    share: float
    message: str
    is_poor: bool


def judge_speed(outcomes: Sequence[StepOutcome], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    measured = {measure: _figures(measure, outcomes) for measure in _MEASURES}
    lines = [_shown(measure, figures, gpus) for measure, figures in measured.items() if figures]
    if not lines:
        return
    tflops = tuple(float(f"{figure:.3g}") for figure in measured[_MEASURES[0]].values())
    finding = Finding("speed", "pass", "The speed was measured.", found="\n".join(lines))
    finding = finding._replace(figures=tflops, only_warns=True)
    losses = [loss for measure in _MEASURES for loss in _losses(measure, measured[measure], gpus)]
    if worst := min(losses, key=lambda loss: (not loss.is_poor, loss.share), default=None):
        finding = finding._replace(status="warn", message=worst.message, fix=PREFER_ANOTHER)
        finding = finding._replace(blame="host", is_poor=worst.is_poor, share_of_speed=worst.share)
    yield finding


def tflops_in(findings: Sequence[Finding]) -> list[float]:
    """Return the figures that `judge_speed` has put into a report."""
    return next(([*finding.figures] for finding in findings if finding.check == "speed"), [])


def _figures(measure: _Measure, outcomes: Sequence[StepOutcome]) -> dict[int, float]:
    own = (each for each in outcomes if each.step.name == measure.step)
    return {o.step.gpu: o.figures[measure.figure] for o in own if measure.figure in o.figures}


def _published(measure: _Measure, gpu: Gpu) -> float:
    return 0 if gpu.mig else float(getattr(table.figures_of(gpu.name), measure.published))


def _shown(measure: _Measure, figures: dict[int, float], gpus: Sequence[Gpu]) -> str:
    published = dict.fromkeys(_published(measure, gpus[index]) for index in figures)
    beside = ", ".join(_rounded(each) if each else "none" for each in published)
    shown = ", ".join(map(_rounded, figures.values()))
    return f"{measure.title}: {shown} {measure.unit} (published: {beside})"


def _rounded(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"


def _losses(measure: _Measure, figures: dict[int, float], gpus: Sequence[Gpu]) -> Iterator[_Loss]:
    if not measure.is_judged:
        return
    for index, figure in figures.items():
        gpu, published = gpus[index], _published(measure, gpus[index])
        start = f"GPU {index}, the {gpu}, has"
        share = figure / published if published else 1
        capped = is_capped(gpu.health)
        if share < (_SURELY_SLOWER if capped else _SLOW):
            message = f"{start} {share:.0%} of the {measure.title} speed of a good one"
            message += ", under its power cap." if capped else "."
            yield _Loss(share, message, capped or share < _POOR)
        alike = (other for other in figures if gpus[other].name == gpu.name)
        fastest = max(alike, key=figures.__getitem__)
        if (share := figure / figures[fastest]) < _SURELY_SLOWER:
            message = (
                f"{start} {share:.0%} of the {measure.title} speed of GPU {fastest}, "
                "and the others may have to wait for it."
            )
            yield _Loss(share, message, share < _POOR)
