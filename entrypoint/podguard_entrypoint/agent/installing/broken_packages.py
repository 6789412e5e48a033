"""Replaces or hides those of the image's packages whose requirements an install has broken."""

from __future__ import annotations

import re
from typing import Callable, Collection

from ...gate.tables import torch_builds
from .overlay import Overlay, Packages, normal_name, top_names
from .package_managers import UvInThePod, say

_COMPLAINT = re.compile(r"The package `([\w.-]+)` requires `([\w.-]+)")


def mend(
    uv: UvInThePod,
    made: Overlay,
    image: Packages,
    imported: Collection[str],
    add: Callable[[str], bool],
) -> set[str]:
    """Return the names of the packages to hide. The image's must all have their stand-ins.

    `add` tries to install a requirement without changing any other package. What the job imports
    and cannot be replaced stays, as it would with pip, since it may well work.
    """
    hidden: set[str] = set()
    seen: set[str] = set()
    while broken := {
        n: why for n, why in _broken(uv, made, image, hidden).items() if n not in seen
    }:
        seen.update(broken)
        used = _needed_for(imported, image)
        for name, cause in sorted(broken.items()):
            other = _in_place_of(name, made) if name in (*used, *torch_builds.FAMILY) else None
            made.drop_stand_ins([name])
            if other and add(other):
                say(f"the image's {name} does not suit the job's {cause}, so it is replaced")
            elif name == "torch" or (name in used and name not in torch_builds.FAMILY):
                made.stand_in_for({name: image[name]})
                say(f"the image's {name} asks for another {cause}, and may not work")
            else:
                hidden.add(name)
    if hidden:
        say(f"hidden, since the job's packages do not suit them: {', '.join(sorted(hidden))}")
    return hidden


def _broken(uv: UvInThePod, made: Overlay, image: Packages, hidden: set[str]) -> dict[str, str]:
    """Return the image's packages that a new or hidden one does not suit, each with that one."""
    own = made.own_packages()
    if not own.keys() & image.keys():
        return {}
    said = uv.quietly("pip", "check", "--python", made.python).stderr
    pairs = [(normal_name(name), normal_name(other)) for name, other in _COMPLAINT.findall(said)]
    if "torch" in own and "torch" in image:  # its metadata does not say for which CUDA each is
        pairs += [(name, "torch") for name in torch_builds.FAMILY]
    changed = {*own, *hidden}
    return {n: other for n, other in pairs if other in changed and n in image and n not in changed}


def _in_place_of(name: str, made: Overlay) -> str | None:
    """Return the requirement to try. torch stays the one that the plan has judged."""
    if name not in torch_builds.FAMILY:
        return name
    torch = made.own_packages().get("torch")
    if name == "torch" or torch is None:
        return None
    version = torch_builds.family_of(torch.version).get(name)
    return f"{name}=={version}" if version else f"{name}>=0.3"  # older ones allow any torch


def _needed_for(imported: Collection[str], image: Packages) -> set[str]:
    pending = [name for name, each in image.items() if not top_names(each).isdisjoint(imported)]
    needed = set()
    while pending:
        if (name := pending.pop()) in image and name not in needed:
            needed.add(name)
            always = (
                requirement
                for requirement in image[name].requires or ()
                if "extra" not in requirement
            )
            pending += (normal_name(re.split(r"[^\w.-]", requirement)[0]) for requirement in always)
    return needed
