"""Arguments that will not mean in the pod what they mean here."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from podguard_entrypoint import command_line
from podguard_entrypoint.agent.places import is_of_the_system
from podguard_entrypoint.files.tree import is_within

from ..project.job import Job
from ..project.selection import Stays

_FOR_OUTPUT = re.compile(r"(?i)(?<![a-z])(o|out(put|dir|file)?|logs?|logdir|save|cache|results?)\b")
_SHOWN = 3


def left_at_home(job: Job, made_in_the_pod: Collection[str]) -> list[str]:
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
    source = "\n".join(job.code.source.texts.values())
    given = {word.partition("=")[0] for word in job.task.command}
    for option, value in (("--budget", budget), ("--max-price", max_price)):
        if option in given and value is None and option not in source:
            yield f"{option} stands after --, so the job gets it and nothing is limited."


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
    if any(is_within(name, each) or is_within(here, each) for each in made_in_the_pod):
        return None
    is_inside = is_within(here, str(selection.root))
    there = os.path.relpath(name if is_inside else os.path.basename(here), job.task.workdir)
    if os.path.isabs(path) or not is_inside:
        is_the_users = is_inside or os.path.isfile(here) or is_within(here, str(Path.home()))
        if is_of_the_system(here) or not is_the_users:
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
