"""The nodes that run some images, in the labels of NVIDIA's GPU Feature Discovery."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from podguard_entrypoint.facts import Gpu
from podguard_entrypoint.rules.compatibility import judge_build
from podguard_entrypoint.rules.machine import Machine
from podguard_entrypoint.tables import cuda, gpus
from podguard_entrypoint.targets import capability

from ..images.facts import ImageFacts

_COMPUTE = "nvidia.com/gpu.compute"
_DRIVER = "nvidia.com/cuda.runtime-version"  # despite its name, the driver's CUDA level

Expression = dict[str, Any]


def alternatives(images: Sequence[ImageFacts]) -> list[list[Expression]]:
    """Return lists of conditions, any one of which will do; none if no GPU fits."""
    return [[*card, *driver] for card in _cards(images) for driver in _drivers(images)]


def _cards(images: Sequence[ImageFacts]) -> list[list[Expression]]:
    builds = [image.build for image in images if image.build.torch]
    if not builds:
        return [[]]
    majors_by_minors: dict[tuple[int, ...], list[int]] = {}
    for major in sorted({capability(model.arch)[0] for model in gpus.models()} - {0}):
        machines = (Machine(Gpu("", f"sm_{major}{minor}")) for minor in range(10))
        minors = tuple(
            minor
            for minor, machine in enumerate(machines)
            if all(f.status != "fail" for build in builds for f in judge_build(build, machine))
        )
        if minors:
            majors_by_minors.setdefault(minors, []).append(major)
    return [
        [_condition(f"{_COMPUTE}.major", "In", majors)]
        + [_condition(f"{_COMPUTE}.minor", "In", minors)] * (len(minors) < 10)
        for minors, majors in majors_by_minors.items()
    ]


def _drivers(images: Sequence[ImageFacts]) -> list[list[Expression]]:
    floor = max(max(cuda.floor_level(i.build.cuda), i.required_cuda) for i in images)
    if not floor:
        return [[]]
    major, minor = (*floor, 0)[:2]
    if not minor:
        return [[_condition(f"{_DRIVER}.major", "Gt", [major - 1])]]
    return [
        [_condition(f"{_DRIVER}.major", "Gt", [major])],
        [
            _condition(f"{_DRIVER}.major", "In", [major]),
            _condition(f"{_DRIVER}.minor", "Gt", [minor - 1]),
        ],
    ]


def _condition(key: str, operator: str, values: Iterable[int]) -> Expression:
    return {"key": key, "operator": operator, "values": [str(value) for value in values]}
