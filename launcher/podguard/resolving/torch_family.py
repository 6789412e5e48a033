"""torch and the packages that are released with it, as an installer sees them."""

from __future__ import annotations

import re

from podguard_entrypoint import versions
from podguard_entrypoint.tables import torch_builds

_LAST_TORCHAUDIO = "2.11.0"  # it works with every later torch
_COMES_WITH_TORCH = re.compile(r"torch(vision|audio)?|(pytorch-)?triton|nvidia-.*|cuda-.*|sympy")


def of(torch: str) -> dict[str, str]:
    """Return the versions that go with one of torch, in the same variant."""
    public, plus, variant = torch.partition("+")
    vision = next(filter(None, (r.torchvision.get(public) for r in torch_builds.releases())), None)
    if vision is None:
        return {"torch": torch}
    audio = min(public, _LAST_TORCHAUDIO, key=versions.parse)
    if versions.parse(public) < (2, 1):  # their numbers differed until then
        return {"torch": torch, "torchvision": vision + plus + variant}
    pairs = zip(torch_builds.FAMILY, (public, vision, audio), strict=True)
    return {name: version + plus + variant for name, version in pairs}


def comes_with_torch(name: str) -> bool:
    """Whether a package's version follows from that of torch."""
    return bool(_COMES_WITH_TORCH.fullmatch(name))
