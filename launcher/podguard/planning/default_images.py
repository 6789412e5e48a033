"""The image for a job that names none: the smallest of its provider's own that will do.

`data/images.json` has them from small to large, each with what it lacks of the usual image. All
have one Python and C library, and any torch is the same one, so a plan holds for each of them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from podguard_entrypoint.gate.probes.sources import Chance
from podguard_entrypoint.gate.tables import torch_builds

from .. import data
from ..images import facts as images
from ..images.image import NoSuchImageError
from ..job.assembly import Job
from ..job.resolution.solution import Resolution
from ..model.plan import ExpectedSoftware
from ..model.request import Request
from ..providers.provider import Provider
from . import installation, search
from .software import packages_of, taken_from_the_image, worth_naming

ALL = _TORCH, _TOOLKIT = "torch", "toolkit"
_USES_THE_TOOLKIT = re.compile(
    r"nvcc|cpp_extension|CUDA_(HOME|PATH)|/usr/local/cuda|trust_remote_code|\b(nsys|ncu)\b"
)


def usual() -> str:
    return str(data.load("images")["default"])


def smallest(
    provider: Provider,
    needs: Collection[str],
    warnings: list[str],
    in_use: Collection[str],
    known: images.ImageFacts | None = None,
) -> images.ImageFacts:
    """Return the first image that lacks nothing needed, and still exists.

    One that a kept pod has `in_use` goes before a smaller one.
    """
    smaller = data.load("images")["smaller"].get(provider.capabilities.own_images, {})
    fitting = [*(name for name, lacks in smaller.items() if not {*lacks} & {*needs}), usual()]
    for name in sorted(fitting, key=lambda name: name not in in_use):
        if known and name == known.name:  # registries count the requests
            return known
        if name == usual():
            break
        try:
            return images.learn(name, registry_url=provider.registry)
        except NoSuchImageError:
            warnings.append(f"The default image {name} is gone, so a larger one is used.")
    return search.learn_image(usual(), provider)


def needs_of(
    request: Request,
    job: Job,
    image: images.ImageFacts,
    resolution: Resolution,
    software: ExpectedSoftware,
) -> Iterator[str]:
    """Yield what a job would use of an image with torch and the toolkit. In doubt, that is all."""
    unlisted = {*taken_from_the_image(job)} - resolution.packages.keys()
    yield from unlisted
    if job.code.notebook:  # Vast.ai's images tie the kernel to a Python without the job's packages
        yield "notebooks"
    may_run_more = not job.code.source.texts or job.unknown_installer or job.command_may_install
    is_known = not (software.is_unresolved or may_run_more)
    has_its_own = (
        software.replaces_torch
        and software.build.torch
        and not installation.has_same_torch(software.build, image.build)
        and not any(each.is_preinstalled for each in resolution.packages.values())
    )
    if unlisted or request.may_swap_torch or request.python or not (is_known and has_its_own):
        yield _TORCH
    # On a pod that stays, more may be installed later.
    if request.is_dev or request.keep or not is_known or _may_use_the_toolkit(job, resolution):
        yield _TOOLKIT


def _may_use_the_toolkit(job: Job, resolution: Resolution) -> bool:
    """Any package may compile kernels or load the system's cuDNN, so only known ones pass."""
    packages = packages_of(job, resolution)
    known = {*data.load("images")["need_no_toolkit"], *data.load("packages")["in_pytorch_images"]}
    of_others = (p for p in packages.values() if p.asked_by)
    indirect = [p for p in of_others if all(asker.name in packages for asker in p.asked_by)]
    doubtful = {name for name, each in packages.items() if each not in indirect} - known
    doubtful |= worth_naming(packages).keys() - known
    return bool(
        not all(map(torch_builds.comes_with_torch, doubtful))
        or not all(each.is_from_an_index for each in packages.values())
        or any(name.endswith((".cu", ".cuh")) for name in job.selection.files)
        or any(_USES_THE_TOOLKIT.search(line) for _, line, _ in job.lines(Chance.MAYBE))
    )
