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
from podguard_entrypoint.gate.tables import torch_builds

from ... import data
from ...system import cache, documents, trace
from ..requirements.steps import InstallStep, Line, Origin, Problem
from ..setup import Lock
from . import compilation, uv_lock
from .compilation import JOB, Compiler, Platform, Question, requirements_in
from .indexes import Indexes, without_logins
from .solution import Package, Packages, Resolution
from .uv import NeedsBuildError, NoSolutionError, UnansweredError, Uv

_PYTHONS = ("3.14", "3.13", "3.12", "3.11", "3.10", "3.9", "3.8")
_PIN = re.compile(r"([\w.-]+)\S* depends on (torch(?:vision|audio)?)([=<>!~]\S*\w)")


@dataclass(frozen=True)
class ResolveInput:
    """All that a resolution depends on, besides the indexes' contents."""

    steps: Sequence[InstallStep]
    root: Path
    lock: Lock | None
    """If there is one, it comes before the first step's requirements."""
    platform: Platform
    may_change_python: bool
    preferred_python: str
    image_torch: str | None
    """Empty if the image has none, and None if that is unknown."""
    image_is_plain: bool
    python_is_known: bool
    indexes: Indexes
    for_another_python: Sequence[str] = ()
    """The packages that the job takes from the image, and that another Python must be given."""
    torches_to_try: Sequence[str] = ()


def resolve(inputs: ResolveInput) -> Resolution:
    """Return what the job installs. Whatever cannot be found out is named among the gaps."""
    key = json.dumps(asdict(inputs), default=_as_text)
    may_change_unseen = inputs.lock or inputs.indexes.has_folders or "file:" in key
    is_lasting = (inputs.steps or inputs.torches_to_try) and not may_change_unseen
    if is_lasting and (known := cache.recall(key)):
        return documents.from_document(Resolution, known)
    with tempfile.TemporaryDirectory(prefix="podguard-") as scratch:
        resolver = _Resolver(inputs, Uv(Path(scratch), inputs.indexes))
        resolution = resolver.resolve()
    if is_lasting and resolver.was_answered and not resolution.problems:
        cache.remember(key, documents.to_document(resolution))
    return resolution


class _Resolver:
    def __init__(self, inputs: ResolveInput, uv: Uv) -> None:
        self.was_answered = True
        self._inputs = inputs
        self._uv = uv
        self._compiler = Compiler(uv)
        self._platform = inputs.platform
        self._result = Resolution()
        self._asked: list[tuple[Question, Packages]] = []
        torch = inputs.image_torch
        family = torch_builds.family_of(torch) if torch else {}
        self._there = {name: Package(v, is_preinstalled=True) for name, v in family.items()}
        self._own_packages: set[str] = set()
        self._is_sure_of_the_python = inputs.python_is_known or inputs.lock is not None

    def resolve(self) -> Resolution:
        result = self._result
        try:
            for number, step in enumerate(self._inputs.steps):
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
        if is_first:
            result.planned = dict(result.packages)
        self._there |= {name: package for name, package in found.items() if package.version}
        self._own_packages |= step.local_packages

    def _problem(self, reasons: str, step: InstallStep, *, is_first: bool) -> Problem:
        inputs = self._inputs
        is_locked = is_first and inputs.lock is not None
        elsewhere = not (is_locked or (inputs.image_is_plain and inputs.indexes.match_the_pod))
        place = "uv.lock" if is_locked else "The job's setup"
        problem = compilation.problem_of(reasons, step, place, may_be_elsewhere=elsewhere)
        knows_python = inputs.python_is_known or (is_first and inputs.may_change_python)
        is_doubtful = self._result.gaps or (
            compilation.is_about_python(reasons) and not knows_python
        )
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
                if compilation.is_about_python(str(first_error)):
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
        inputs, own = self._inputs, self._platform.python
        preferred = versions.show(versions.parse(inputs.preferred_python)[:2])
        if not inputs.may_change_python:
            return [own]
        if inputs.lock and preferred:  # uv itself insists on it
            return [preferred]
        older = [python for python in _PYTHONS if versions.parse(python) < versions.parse(own)]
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
        if self._result.python or self._inputs.lock:
            self._there = {}
        self._platform = replace(self._platform, python=python)
        self._asked = [each for each in self._asked if each[0].platform == self._platform]
        return found

    def _first_step(self, step: InstallStep, platform: Platform) -> Packages:
        inputs = self._inputs
        if inputs.lock:
            return uv_lock.locked_packages(self._uv, inputs.root, inputs.lock, platform)
        if platform == inputs.platform or not self._is_sure_of_the_python:
            return self._install(step, platform)
        inherited = [Line(name, Origin("the job's imports")) for name in inputs.for_another_python]
        return self._install(
            replace(step, requirements=[*step.requirements, *inherited]), platform, {}
        )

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
        result, inputs = self._result, self._inputs
        pins, torch = TorchPins(self._compiler, self._asked), result.packages.get("torch")
        own = [versions.public(torch.version)] if torch and torch.version else []
        if torch and inputs.lock:
            result.torch_pinned_by = tuple(map(str, torch.asked_by[:1]))
        elif own and torch and not torch.is_preinstalled:
            preinstalled = "" if result.python else inputs.image_torch
            if not pins.reinstall:
                result.torch_pinned_by = (
                    pins.against(preinstalled) if preinstalled else pins.insisting_on(*own)
                )
                result.torch_is_open = preinstalled is None and not result.torch_pinned_by
        elif torch and torch.is_preinstalled and "triton" in result.packages:
            bundled = Package("", result.packages["triton"].asked_by, is_preinstalled=True)
            result.packages["triton"] = result.planned["triton"] = bundled
        if own and result.packages.keys() & data.load("packages")["compiled_against_torch"]:
            result.torch_held_by = tuple(n for n in pins.insisting_on(*own) if n in result.packages)
        if inputs.torches_to_try:
            tried = dict.fromkeys(own if inputs.lock else [*own, *inputs.torches_to_try])
            result.other_torches = tuple(filter(pins.allow, tried))
            result.torches_on_the_index = pins.on_the_index(result.other_torches, self._platform)


class TorchPins:
    """Which torches a job's requirements allow, found by resolving them again with each."""

    def __init__(self, compiler: Compiler, resolved: Sequence[tuple[Question, Packages]]) -> None:
        self._compiler = compiler
        self._resolved = [(question, found) for question, found in resolved if "torch" in found]

    @property
    def reinstall(self) -> bool:
        """Whether torch is installed anew, whichever is there."""
        return any(
            "reinstall" in step.flags
            or ("upgrade" in step.flags and line.name in torch_builds.FAMILY)
            for step in (question.step for question, _ in self._resolved)
            for line in step.requirements
        )

    def allow(self, version: str) -> bool:
        """Whether this version would do in a variant that the job does not name."""
        return self._objectors(torch_builds.family_of(f"{version}+other")) is None

    def against(self, torch: str) -> tuple[str, ...]:
        """Return the packages and places that rule out a torch."""
        objectors = self._objectors(torch_builds.family_of(torch))
        return () if objectors is None else objectors or ("the job's requirements",)

    def insisting_on(self, version: str) -> tuple[str, ...]:
        """Return the packages and places that allow no other version."""
        return self._objectors({}, f"torch!={version}") or ()

    def on_the_index(self, versions: Sequence[str], platform: Platform) -> tuple[str, ...]:
        """Return those versions that the job's indexes have, or all if these do not answer."""
        options = [option for question, _ in self._resolved for option in question.step.options]

        def is_there(version: str) -> bool:
            step = InstallStep([Line(f"torch==={version}")], options=options, flags={"no-deps"})
            return self._compiler.objection(Question(step, platform)) is None

        try:
            return tuple(filter(is_there, versions))
        except UnansweredError as error:
            trace.note_error(error)
            return tuple(versions)

    def _objectors(self, family: dict[str, str], *extra_pins: str) -> tuple[str, ...] | None:
        """Return who objects to these versions while all else stays, or None if they would do."""
        ours = [*(f"{name}=={version}" for name, version in family.items()), *extra_pins]
        for question, found in self._resolved:
            others = [
                f"{name}=={package.version}"
                for name, package in found.items()
                if package.is_from_an_index and not torch_builds.comes_with_torch(name)
            ]
            installed = {**question.installed, **family}
            again = replace(question, installed=installed, limits=[*ours, *others])
            if reasons := self._compiler.objection(again):
                places = {line.name: str(line.place) for line in question.step.requirements}
                named = (
                    places.get(name, "a constraint") if who == JOB else who
                    for who, name, specifier in _PIN.findall(reasons)
                    if name + specifier not in ours and who not in family
                )
                return tuple(dict.fromkeys(named))
        return None


def _as_text(value: object) -> str:
    return str(sorted(value) if isinstance(value, set) else value)


def _name_in(line: Line) -> str:
    """Return the name of a requirement or, for a bare URL, the likeliest one."""
    url = without_logins(line.text)
    egg = re.search(r"#egg=([\w.-]+)|/([\w.]+)-\d[^/]*\.whl|://[^/]+/[^/]+/([\w-]+)", url)
    named = egg and next(filter(None, egg.groups()))
    return line.name or Line(named or "unnamed").name or "unnamed"
