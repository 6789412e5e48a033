"""Runs every check, and refuses a job that is certain to fail."""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.tables import packages

from .. import data
from ..images.contents import Contents
from ..project.job import Job
from ..requirements.steps import Problem
from ..resolving.packages import Resolution
from . import imports, models, syntax, tokens


def check(job: Job, image: Contents, resolution: Resolution, *, force: bool) -> list[str]:
    """Return warnings. Raise UsageError for what is certain, unless `force` is set."""
    problems = list(dict.fromkeys(_problems(job, image, resolution)))
    certain = [problem.message for problem in problems if problem.is_certain]
    if certain and not force:
        raise UsageError("\n".join([*certain, "Nothing was rented; --force goes on all the same."]))
    return [problem.message for problem in problems]


def _problems(job: Job, image: Contents, resolution: Resolution) -> Iterator[Problem]:
    pod_env = image.env | job.task.env
    python = "" if job.task.python else resolution.python or image.python
    for each in job.with_each_script():
        yield from syntax.missing_script(each)
        yield from syntax.missing_module(each)
        yield from syntax.syntax_errors(each, python)
    of_packages = list(_of_packages(job, resolution))
    yield from of_packages
    yield from imports.left_at_home(job)
    yield from imports.not_on_the_path(job, pod_env)
    is_open = of_packages or resolution.gaps or job.task.python or job.command_may_install
    if (image.is_plain or job.lock) and not is_open:
        is_over_the_image = not (resolution.python or image.lacks_torch or job.lock)
        stock = data.load("packages")["in_pytorch_images"] if is_over_the_image else ()
        own = (name for step in job.steps for name in step.local_packages)
        yield from imports.unprovided(job, {*resolution.packages, *stock, *own})
    if image.is_plain and job.unread_files:
        yield Problem(job.unread_files)
    if image.is_plain and not job.needs.torch:
        yield from _cpu_builds(job, resolution)
    yield from models.gated(job, pod_env)
    yield from tokens.left_at_home(job, pod_env)


def _of_packages(job: Job, resolution: Resolution) -> Iterator[Problem]:
    is_optional = job.setup is not None and job.setup.is_optional
    for step in job.steps:
        for problem in step.problems:
            yield Problem(problem.message) if is_optional or step.may_work_anyway else problem
    for problem in resolution.problems:
        yield Problem(problem.message) if is_optional else problem
    may_work = is_optional or any(step.may_work_anyway for step in job.steps)
    for name, (specifier, instead) in data.load("packages")["placeholders"].items():
        package = resolution.packages.get(name)
        if package and package.version and Version(package.version) in SpecifierSet(specifier):
            asker = next(iter(package.asked_by), "The job's setup")
            message = f"{asker}: {name} {package.version} only fails to install; ask for {instead}."
            yield Problem(message, not (may_work or any("SKLEARN" in n for n in job.task.env)))


def _cpu_builds(job: Job, resolution: Resolution) -> Iterator[Problem]:
    for name, gpu_build in data.load("packages")["cpu_builds"].items():
        known = packages.named(name)
        is_alone = not any(re.fullmatch(gpu_build, other) for other in resolution.packages)
        if name in resolution.packages and is_alone and known.name in job.needs.packages:
            yield Problem(
                f"The requirements install {known.label} without GPU code, so the gate may "
                f"refuse the job. Ask for {known.gpu_build}."
            )
