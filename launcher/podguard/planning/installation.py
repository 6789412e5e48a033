"""The order with which a pod installs what was judged."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from importlib import metadata

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from podguard_entrypoint import versions
from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.gate.tables import torch_builds
from podguard_entrypoint.protocol.messages import Install

from .. import data
from ..images.facts import ImageFacts
from ..job.assembly import Job
from ..job.resolution.compilation import index_options
from ..job.resolution.solution import Resolution
from ..model.attempt import Attempt
from ..model.plan import ExpectedSoftware
from ..model.run import Run
from ..system.trace import passing_over
from . import swaps
from .software import taken_from_the_image


def planned(
    job: Job, image: ImageFacts, resolution: Resolution, software: ExpectedSoftware
) -> Install | None:
    """Return the order for the job's default setup, or nothing if it has none."""
    setup = job.setup
    if setup is None:
        return None
    lock = setup.lock
    is_open = resolution.torch_is_open and not lock
    judged = {
        name: package.version
        for name, package in resolution.planned.items()
        if package.version and package.is_from_an_index and not package.is_preinstalled
        if not (is_open and torch_builds.comes_with_torch(name))
    }
    listed = {*resolution.planned, *(line.name or "" for line in setup.step.requirements)}
    with_wheels = {name for name, package in resolution.planned.items() if package.wheel}
    spare = resolution.spare_python
    if software.is_unresolved and not job.task.python:
        spare = spare or setup.preferred_python
    return Install(
        arguments=[*setup.arguments, *(index_options(setup.step) if setup.arguments else ())],
        uv=_uv_for(job),
        without_uv=setup.command,
        has_own_index=setup.step.index_url is not None,
        has_own_sources="sources" in setup.step.uv,
        without_the_project=setup.without_the_project,
        lock=[
            "--frozen",
            "--project",
            os.path.relpath(lock.folder, job.task.workdir),
            *lock.arguments,
        ]
        if lock
        else None,
        python=resolution.python or None,
        spare_python=spare or None,
        inherited_packages=taken_from_the_image(job),
        judged=judged,
        lines_with_urls=setup.step.lines_with_urls,
        keeps_torch=has_same_torch(software.build, image.build),
        built_with_torch=sorted(
            (listed - with_wheels) & {*data.load("packages")["built_with_torch"]}
        ),
        imported=sorted(
            {imported.name for imported in job.code.source.imports if not imported.is_local}
        ),
        is_optional=setup.is_optional,
    )


def for_attempt(run: Run, earlier: Iterable[Attempt], swap: Build | None) -> Install | None:
    """Return the planned order, with the versions of the first attempt and this pod's torch."""
    order = run.plan.task.install
    first = next((each for each in earlier if each.installed), None)
    if order and first:
        is_same_torch = first.swapped_torch == (swap and swap.torch)
        installed = first.installed or {}
        order = order._replace(earlier=installed if is_same_torch else _without_torch(installed))
    if swap is None:
        return order
    public, _, variant = str(swap.torch).partition("+")
    is_on_the_index = swaps.is_on_the_index(swap, run.plan.software.torch_choice)
    family = torch_builds.family_of(public if is_on_the_index else str(swap.torch))
    torch, *companions = (f"{name}=={version}" for name, version in family.items())
    links = (
        [] if is_on_the_index else [f"{torch_builds.INDEX}/{variant}/{name}/" for name in family]
    )
    order = order or Install()
    if order.lock is None:
        order = order._replace(judged=_without_torch(order.judged))
    return order._replace(
        torch=[torch], companions=companions, torch_links=links, keeps_torch=False
    )


def _uv_for(job: Job) -> str:
    """Return the requirement for the uv that has made the plan, unless the project forbids it."""
    ours = metadata.version("uv")
    required = str(job.steps[0].uv.get("required-version", ""))
    with passing_over(InvalidSpecifier):
        allowed = SpecifierSet(f"=={required}" if required[:1].isdigit() else required)
        if ours not in allowed:
            return f"uv{allowed}"
    return f"uv=={ours}"


def _without_torch(versions: Mapping[str, str]) -> dict[str, str]:
    return {n: v for n, v in versions.items() if not torch_builds.comes_with_torch(n)}


def has_same_torch(locked: Build, own: Build) -> bool:
    is_same_release = versions.public(locked.torch) == versions.public(own.torch)
    return bool(locked.torch) and is_same_release and locked.cuda == own.cuda
