"""Official PyTorch builds, for when the files themselves cannot be read."""

from __future__ import annotations

import re
from typing import Any, Mapping, NamedTuple

from ... import versions
from ..facts import Build
from . import load

INDEX = "https://download.pytorch.org/whl"
FAMILY = ("torch", "torchvision", "torchaudio")
"""The packages that are released together, and have to be replaced together."""
_LAST_TORCHAUDIO = "2.11.0"  # it works with every later torch
_COMES_WITH_TORCH = re.compile(r"torch(vision|audio)?|(pytorch-)?triton|nvidia-.*|cuda-.*|sympy")
PLATFORMS = ("linux-x86_64", "linux-aarch64", "windows-x86_64")


class Release(NamedTuple):
    series: str
    torchvision: Mapping[str, str]
    """The torchvision that goes with each patch release, oldest first."""
    pythons: tuple[str, ...]
    pypi: Mapping[str, str]
    """The variant that a plain `pip install` takes on each platform."""

    @property
    def latest(self) -> str:
        return list(self.torchvision)[-1]


def releases() -> list[Release]:
    """Return every known release, newest first."""
    return [
        Release(row["torch"], row["torchvision"], tuple(row["python"]), row["pypi"])
        for row in reversed(load("torch_builds")["releases"])
    ]


def wheels(release: Release, platform: str) -> dict[str, Build]:
    """Return the GPU wheels of a release's latest patch, by variant."""
    return {
        row["variant"]: _build(row, release.latest)
        for row in _rows(release.series, platform)
        if not row.get("conda")
    }


def lookup(version: str, platform: str, *, conda: bool = False) -> Build | None:
    """Return the build of `2.4.1+cu124`, or PyPI's for `2.4.1`; None if the table lacks it."""
    public, _, variant = version.partition("+")
    number = versions.parse(public)
    if versions.show(number) != public:  # a nightly or a vendor's build, with targets of its own
        return None
    series = versions.show(number[:2])
    release = next((release for release in releases() if release.series == series), None)
    if release is None or public not in release.torchvision:
        return None
    variant = variant or release.pypi.get(platform, "")
    if variant == "cpu":
        return Build(f"{public}+cpu", platform=platform, confidence="documented", cpu_only=True)
    rows = [row for row in _rows(series, platform) if row["variant"] == variant]
    from_conda = [row for row in rows if conda and row.get("conda")]
    rows = from_conda or [row for row in rows if not row.get("conda")]
    return _build(rows[0], public) if rows else None


def family_of(torch: str) -> dict[str, str]:
    """Return the versions that go with one of torch, in the same variant."""
    public, plus, variant = torch.partition("+")
    vision = next(filter(None, (release.torchvision.get(public) for release in releases())), None)
    if vision is None:
        return {"torch": torch}
    audio = min(public, _LAST_TORCHAUDIO, key=versions.parse)
    if versions.parse(public) < (2, 1):  # their numbers differed until then
        return {"torch": torch, "torchvision": vision + plus + variant}
    return {name: each + plus + variant for name, each in zip(FAMILY, (public, vision, audio))}


def torch_required_by(name: str, version: str) -> str | None:
    """Return the one version of torch that a release of torchvision or torchaudio allows."""
    public = versions.public(version)
    if name not in FAMILY[1:] or (name, public) == ("torchaudio", _LAST_TORCHAUDIO):
        return None
    torches = (torch for release in releases() for torch in release.torchvision)
    return next((torch for torch in torches if family_of(torch).get(name) == public), None)


def comes_with_torch(name: str) -> bool:
    """Whether a package's version follows from that of torch."""
    return bool(_COMES_WITH_TORCH.fullmatch(name))


def _rows(series: str, platform: str) -> list[Any]:
    rows = load("torch_builds")["builds"]
    return [row for row in rows if row["torch"] == series and row["platform"] == platform]


def _build(row: Mapping[str, Any], version: str) -> Build:
    variant = row["variant"]
    return Build(
        torch=f"{version}+{variant}",
        cuda=(int(variant[2:-1]), int(variant[-1])) if variant.startswith("cu") else (),
        rocm=versions.parse(variant[4:]) if variant.startswith("rocm") else (),
        targets=tuple(row["targets"].split()),
        platform=row["platform"],
        confidence=row["confidence"],
    )
