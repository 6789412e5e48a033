"""Resolves a job's steps in order, over what its image holds, with a Python that suits them."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from podguard_entrypoint import versions
from podguard_entrypoint.tables import torch_builds

from .. import data
from ..plumbing import cache, documents
from ..project.setup import Lock
from ..requirements.steps import InstallStep, Line, Problem
from . import locks, refusals
from .compiling import Compiler, Platform, Question, requirements_in
from .indexes import Indexes, without_logins
from .packages import Package, Packages, Resolution
from .program import NeedsBuildError, NoSolutionError, UnansweredError, Uv
from .torch_pins import TorchPins

_PYTHONS = ("3.14", "3.13", "3.12", "3.11", "3.10", "3.9", "3.8")


@dataclass(frozen=True)
class Situation:
    """All that a resolution depends on, besides the indexes' contents."""

    steps: Sequence[InstallStep]
    root: Path
    lock: Lock | None
    """If there is one, it comes before the first step's requirements."""
    platform: Platform
    may_change_python: bool
    preferred_python: str
    images_torch: str | None
    """Empty if the image has none, and None if that is unknown."""
    image_is_plain: bool
    python_is_known: bool
    indexes: Indexes
    for_another_python: Sequence[str] = ()
    """The packages that the job takes from the image, and that another Python must be given."""
    torches_to_try: Sequence[str] = ()


def resolve(situation: Situation) -> Resolution:
    """Return what the job installs. Whatever cannot be found out is named among the gaps."""
    key = json.dumps(asdict(situation), default=_as_text)
    may_change_unseen = situation.lock or situation.indexes.has_folders or "file:" in key
    is_lasting = (situation.steps or situation.torches_to_try) and not may_change_unseen
    if is_lasting and (known := cache.recall(key)):
        return documents.from_document(Resolution, known)
    with tempfile.TemporaryDirectory(prefix="podguard-") as scratch:
        resolver = _Resolver(situation, Uv(Path(scratch), situation.indexes))
        resolution = resolver.resolve()
    if is_lasting and resolver.was_answered and not resolution.problems:
        cache.remember(key, documents.to_document(resolution))
    return resolution


def _as_text(value: object) -> str:
    return str(sorted(value) if isinstance(value, set) else value)


class _Resolver:
    def __init__(self, situation: Situation, uv: Uv) -> None:
        self.was_answered = True
        self._situation = situation
        self._uv = uv
        self._compiler = Compiler(uv)
        self._platform = situation.platform
        self._result = Resolution()
        self._asked: list[tuple[Question, Packages]] = []
        torch = situation.images_torch
        family = torch_builds.family_of(torch) if torch else {}
        self._there = {name: Package(v, is_the_images=True) for name, v in family.items()}
        self._own_packages: set[str] = set()
        self._is_sure_of_the_python = situation.python_is_known or situation.lock is not None

    def resolve(self) -> Resolution:
        result = self._result
        try:
            for number, step in enumerate(self._situation.steps):
                self._take(self._without_unreadable_urls(step), is_first=not number)
            self._study_torch()
        except UnansweredError as error:
            self.was_answered = False
            result.gaps.append("the requirements could not be resolved")
            result.troubles.append(f"The requirements could not be resolved: {error}.")
        unreadable = self._compiler.unreadable
        result.gaps += [why for name, why in unreadable.items() if name in result.packages]
        return result

    def _take(self, step: InstallStep, *, is_first: bool) -> None:
        result = self._result
        try:
            found = (
                self._with_the_best_python(step)
                if is_first
                else self._install(step, self._platform)
            )
        except NoSolutionError as error:
            result.problems.append(self._problem(str(error), step, is_first=is_first))
            return
        result.packages.update(found)
        result.planned = dict(result.packages) if is_first else result.planned
        self._there |= {name: package for name, package in found.items() if package.version}
        self._own_packages |= step.local_packages

    def _problem(self, reasons: str, step: InstallStep, *, is_first: bool) -> Problem:
        situation = self._situation
        is_locked = is_first and situation.lock is not None
        elsewhere = not (is_locked or (situation.image_is_plain and situation.indexes.are_the_pods))
        place = "uv.lock" if is_locked else "The job's setup"
        problem = refusals.problem_of(reasons, step, place, may_be_elsewhere=elsewhere)
        knows_python = situation.python_is_known or (is_first and situation.may_change_python)
        is_doubtful = self._result.gaps or (refusals.is_about_python(reasons) and not knows_python)
        return Problem(problem.message) if is_doubtful else problem

    def _with_the_best_python(self, step: InstallStep) -> Packages:
        """Resolve for the image's Python or, if that has no wheels, for the nearest that has."""
        first_error, to_build = None, None
        hard_to_build = data.load("packages")["hard_to_build"]
        for python in self._pythons(step):
            try:
                found = self._first_step(step, replace(self._platform, python=python))
            except NoSolutionError as error:
                first_error = first_error or error
                if refusals.is_about_python(str(first_error)):
                    continue
                break
            to_build = to_build or (python, found)
            if not any(found[name].needs_a_build for name in found.keys() & hard_to_build):
                return self._settle_on(python, found)
        if to_build:
            return self._settle_on(*to_build)
        raise first_error or NoSolutionError(
            f"It needs Python {step.pythons}, which cannot be had."
        )

    def _pythons(self, step: InstallStep) -> list[str]:
        situation, own = self._situation, self._platform.python
        preferred = versions.show(versions.parse(situation.preferred_python)[:2])
        if not situation.may_change_python:
            return [own]
        if situation.lock and preferred:  # uv itself insists on it
            return [preferred]
        older = [each for each in _PYTHONS if versions.parse(each) < versions.parse(own)]
        choices = dict.fromkeys([own, *{preferred} & {*_PYTHONS}, *older, *reversed(_PYTHONS)])
        try:
            allowed = SpecifierSet(step.pythons)
        except InvalidSpecifier:
            return list(choices)
        return [each for each in choices if any(f"{each}.{n}" in allowed for n in (*range(25), 99))]

    def _settle_on(self, python: str, found: Packages) -> Packages:
        if python != self._platform.python and self._is_sure_of_the_python:
            self._result.python = python
        elif python != self._platform.python:
            self._result.spare_python = python
        if self._result.python or self._situation.lock:
            self._there = {}
        self._platform = replace(self._platform, python=python)
        self._asked = [each for each in self._asked if each[0].platform == self._platform]
        return found

    def _first_step(self, step: InstallStep, platform: Platform) -> Packages:
        situation = self._situation
        if situation.lock:
            return locks.locked_packages(self._uv, situation.root, situation.lock, platform)
        if platform == situation.platform or not self._is_sure_of_the_python:
            return self._install(step, platform)
        more = [Line(name, "the job's imports") for name in situation.for_another_python]
        return self._install(replace(step, requirements=[*step.requirements, *more]), platform, {})

    def _install(
        self, step: InstallStep, platform: Platform, there: Packages | None = None
    ) -> Packages:
        there = {} if "reinstall" in step.flags else self._there if there is None else there
        upgraded = {line.name for line in step.requirements if "upgrade" in step.flags}
        kept = {name: package.version for name, package in there.items() if name not in upgraded}
        if not step.requirements:
            return {}
        question = Question(step, platform, kept)
        try:
            found = self._compiler.packages(question)
        except NoSolutionError as error:  # pip takes a pre-release in more cases than uv does
            if "pre-release" not in str(error):
                raise
            question = replace(question, step=replace(step, flags={*step.flags, "pre"}))
            found = self._compiler.packages(question)
        for name, package in found.items():
            if kept.get(name) == package.version:
                asked_by = (*there[name].asked_by, *package.asked_by)
                found[name] = replace(there[name], asked_by=asked_by)
        self._asked.append((question, found))
        return found

    def _without_unreadable_urls(self, step: InstallStep) -> InstallStep:
        """Put its dependencies in the place of a URL that needs a build, or else note a gap."""
        lines = [line for line in step.requirements if line.name not in self._own_packages]
        return replace(step, requirements=[kept for line in lines for kept in self._readable(line)])

    def _readable(self, line: Line) -> Iterator[Line]:
        try:
            if "://" in line.text:
                self._compiler.check_url(line.text, self._platform)
        except NoSolutionError:
            pass  # the whole step fails in the same way
        except UnansweredError as error:
            needed = requirements_in(error.folder) if isinstance(error, NeedsBuildError) else None
            self.was_answered &= isinstance(error, NeedsBuildError)
            if needed is None:
                self._result.gaps.append(f"{line.place}: {error}")
            if not isinstance(error, NeedsBuildError):
                self._result.troubles.append(f"{line.place} could not be followed: {error}.")
            self._result.packages[_name_in(line)] = Package(
                "", (line.place,), is_from_an_index=False
            )
            yield from (Line(text, line.place) for text in needed or ())
            return
        yield line

    def _study_torch(self) -> None:
        result, situation = self._result, self._situation
        pins, torch = TorchPins(self._compiler, self._asked), result.packages.get("torch")
        own = [torch.version.partition("+")[0]] if torch and torch.version else []
        if torch and situation.lock:
            result.torch_pinned_by = torch.asked_by[:1]
        elif own and torch and not torch.is_the_images:
            images = "" if result.python else situation.images_torch
            if not pins.reinstall:
                result.torch_pinned_by = pins.against(images) if images else pins.insisting_on(*own)
                result.torch_is_open = images is None and not result.torch_pinned_by
        elif torch and torch.is_the_images and "triton" in result.packages:
            its_own = Package("", result.packages["triton"].asked_by, is_the_images=True)
            result.packages["triton"] = result.planned["triton"] = its_own
        if own and result.packages.keys() & data.load("packages")["compiled_against_torch"]:
            result.torch_held_by = tuple(n for n in pins.insisting_on(*own) if n in result.packages)
        if situation.torches_to_try:
            tried = dict.fromkeys(own if situation.lock else [*own, *situation.torches_to_try])
            result.other_torches = tuple(filter(pins.allow, tried))
            result.torches_on_the_index = pins.on_the_index(result.other_torches, self._platform)


def _name_in(line: Line) -> str:
    """Return the name of a requirement or, for a bare URL, the likeliest one."""
    url = without_logins(line.text)
    egg = re.search(r"#egg=([\w.-]+)|/([\w.]+)-\d[^/]*\.whl|://[^/]+/[^/]+/([\w-]+)", url)
    named = egg and next(filter(None, egg.groups()))
    return line.name or Line(named or "unnamed", "").name or "unnamed"
