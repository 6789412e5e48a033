"""Refuses a job that is certain to fail, and warns of arguments that mean otherwise in the pod."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.software import is_of_the_system
from podguard_entrypoint.files.tree import is_within
from podguard_entrypoint.gate import command_line
from podguard_entrypoint.gate.tables import packages

from ... import data
from ...images.guess import Contents
from ..assembly import Job
from ..requirements.steps import Problem
from ..resolution.solution import Resolution
from ..selection import Stays
from . import logins, models, source

_FOR_OUTPUT = re.compile(r"(?i)(?<![a-z])(o|out(put|dir|file)?|logs?|logdir|save|cache|results?)\b")
_SHOWN = 3


def check(job: Job, image: Contents, resolution: Resolution, *, force: bool) -> list[str]:
    """Return warnings. Raise UsageError for what is certain, unless `force` is set."""
    problems = list(dict.fromkeys(_problems(job, image, resolution)))
    certain = [problem.message for problem in problems if problem.is_certain]
    if certain and not force:
        raise UsageError("\n".join([*certain, "Nothing was rented; --force goes on all the same."]))
    return [problem.message for problem in problems]


def paths_left_at_home(job: Job, made_in_the_pod: Collection[str]) -> list[str]:
    """Point out files and folders that an argument names, which are here and are not uploaded."""
    problems: dict[str, str | None] = {}
    for command in (job.task.command, *job.other_commands):
        words = command_line.parse(command).arguments
        for before, word in zip(("", *words), words, strict=False):
            option, _, path = word.partition("=") if "=" in word else (before, "", word)
            is_an_option = option.startswith("-") or "=" in word
            is_for_output = is_an_option and _FOR_OUTPUT.search(option.replace("_", "-"))
            if path not in problems and not is_for_output:
                problems[path] = _problem_with(job, path, made_in_the_pod)
    return [*filter(None, problems.values()), *_credentials_in_the_source(job)][:_SHOWN]


def limits_after_the_dashes(
    job: Job, budget: float | None, max_price: float | None
) -> Iterator[str]:
    code = "\n".join(job.code.source.texts.values())
    given = {word.partition("=")[0] for word in job.task.command}
    for option, value in (("--budget", budget), ("--max-price", max_price)):
        if option in given and value is None and option not in code:
            yield f"{option} stands after --, so the job gets it and nothing is limited."


def _problems(job: Job, image: Contents, resolution: Resolution) -> Iterator[Problem]:
    pod_env = image.env | job.task.env
    python = "" if job.task.python else resolution.python or image.python
    for variant in job.with_each_script():
        yield from source.missing_script(variant)
        yield from source.missing_module(variant)
        yield from source.syntax_errors(variant, python)
    of_packages = list(_of_packages(job, resolution))
    yield from of_packages
    yield from source.left_at_home(job)
    yield from source.not_on_the_path(job, pod_env)
    is_open = of_packages or resolution.gaps or job.task.python or job.command_may_install
    if (image.is_plain or job.lock) and not is_open:
        is_over_the_image = not (resolution.python or image.lacks_torch or job.lock)
        stock = data.load("packages")["in_pytorch_images"] if is_over_the_image else ()
        own = (name for step in job.steps for name in step.local_packages)
        yield from source.unprovided(job, {*resolution.packages, *stock, *own})
    if image.is_plain and job.unread_files:
        yield Problem(job.unread_files)
    if image.is_plain and not job.needs.torch:
        yield from _cpu_builds(job, resolution)
    yield from models.gated(job, pod_env)
    yield from logins.left_at_home(job, pod_env)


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
                f"refuse the job. Ask for {known.replacement}."
            )


def _credentials_in_the_source(job: Job) -> Iterator[str]:
    """These are uploaded by no rule that the user has written, so a job may well count on them."""
    withheld = (name for name, why in job.selection.left_out.items() if why is Stays.SECRET)
    lines = [(place, line) for place, line, _ in job.lines() if "open(" in line or "read" in line]
    for name in withheld:
        quoted = re.compile(rf"""["'/]{re.escape(os.path.basename(name))}["']""")
        if place := next((place for place, line in lines if quoted.search(line)), None):
            yield (
                f"{place} reads {name}, which stays at home since it looks like a credential. "
                f"To send it, add --include {shlex.quote(name)}."
            )


def _problem_with(job: Job, path: str, made_in_the_pod: Collection[str]) -> str | None:
    selection = job.selection
    here = os.path.normpath(os.path.join(selection.root, job.task.workdir, path))
    name = os.path.relpath(here, selection.root)
    if not (path and os.path.exists(here)) or name == job.code.script or job.setup_may_make(path):
        return None
    if any(is_within(name, made) or is_within(here, made) for made in made_in_the_pod):
        return None
    is_inside = is_within(here, str(selection.root))
    there = os.path.relpath(name if is_inside else os.path.basename(here), job.task.workdir)
    if os.path.isabs(path) or not is_inside:
        is_user_path = is_inside or os.path.isfile(here) or is_within(here, str(Path.home()))
        if is_of_the_system(here) or not is_user_path:
            return None
        is_uploaded = is_inside and selection.has(name)
        include = "" if is_uploaded else f"Add --include {shlex.quote(path)}. "
        return (
            f"The command names {path}, which is a path on this machine. {include}In the pod, it "
            f"is called {shlex.quote(there)}."
        )
    if selection.has(name):
        return None
    why = next((why for top, why in selection.left_out.items() if is_within(name, top)), None)
    return (
        f"The command names {path}, which stays at home ({why or Stays.IGNORED}). "
        f"Add --include {shlex.quote(name)}."
    )
