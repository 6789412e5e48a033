"""Which toolkit, driver and PTX version go together, and which of them know an architecture."""

from __future__ import annotations

import re
from typing import NamedTuple

from ... import versions
from ...errors import UsageError
from ...versions import Version
from ..facts import Driver
from ..targets import capability
from . import load


class Support(NamedTuple):
    """When NVIDIA's software began and ceased to know an architecture. Empty means no bound."""

    first_cuda: Version = ()
    last_cuda: Version = ()
    last_driver: Version = ()
    first_triton: Version = ()
    first_cudnn: Version = ()
    dropped_by_cudnn: Version = ()


def support(arch: str) -> Support:
    """Return the row of `arch`, or of the nearest earlier member of its generation."""
    major, minor = capability(arch)
    rows = [
        row
        for row in load("cuda")["architectures"]
        if (major, 0) <= capability(row["arch"]) <= (major, minor)
    ]
    if not rows:
        return Support()
    return Support(*(versions.parse(str(rows[-1].get(key, ""))) for key in Support._fields))


def levels() -> list[Version]:
    return [versions.parse(row["cuda"]) for row in load("cuda")["releases"]]


def floor_level(cuda: Version) -> Version:
    """Return the lowest driver level that runs cubins of this toolkit."""
    return (cuda[0], 0) if cuda >= (11,) else cuda[:2]


def floor_driver(cuda: Version, platform: str) -> str | None:
    """Return the oldest driver that runs cubins of this toolkit."""
    for row in load("cuda")["floors"]:
        if row["major"] == cuda[0]:
            return str(row[_system(platform)])
    return matching_driver(cuda, platform)


def matching_driver(cuda: Version, platform: str) -> str | None:
    """Return the driver that was released with this toolkit."""
    for row in load("cuda")["releases"]:
        if versions.parse(row["cuda"]) == cuda[:2]:
            return str(row[_system(platform)])
    return None


def level_for_ptx(isa: Version) -> Version:
    """Return the lowest driver level that compiles this PTX version."""
    for row in load("cuda")["releases"]:
        if versions.parse(row["ptx_isa"]) >= isa:
            return versions.parse(row["cuda"])
    return max(levels())  # PTX that is newer than the table needs at least its newest driver


def parse_driver(text: str, platform: str = "linux") -> Driver:
    """Read a driver as people give it: `570.124.06`, `R570`, or its CUDA level, `12.8`."""
    match = re.fullmatch(r"(?:r|cuda ?)?(\d+(\.\d+){0,2})", text.strip().lower())
    number = versions.parse(match[1]) if match else ()
    if not match or not (8 <= number[0] < 30 or 300 <= number[0] < 2000):
        raise UsageError(f"cannot read driver {text!r}; give it as 570.124.06, 570 or 12.8")
    if number[0] < 30:
        return Driver(cuda=(*number, 0)[:2])
    reached = [
        versions.parse(row["cuda"])
        for row in load("cuda")["releases"]
        if versions.parse(row[_system(platform)])[: len(number)] <= number
    ]
    return Driver(cuda=max(reached, default=(9, 0)), version=match[1])


def _system(platform: str) -> str:
    return "windows" if platform.startswith("windows") else "linux"
