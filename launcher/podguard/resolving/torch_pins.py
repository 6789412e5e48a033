"""Which torches a job's requirements allow, found by resolving them again with each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from podguard_entrypoint.tables import torch_builds

from ..requirements.steps import InstallStep, Line
from .compiling import JOB, Compiler, Platform, Question
from .packages import Packages
from .program import UnansweredError

_PIN = re.compile(r"([\w.-]+)\S* depends on (torch(?:vision|audio)?)([=<>!~]\S*\w)")


class TorchPins:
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
            step = InstallStep([Line(f"torch==={version}", "")], options=options, flags={"no-deps"})
            return self._compiler.objection(Question(step, platform)) is None

        try:
            return tuple(filter(is_there, versions))
        except UnansweredError:
            return tuple(versions)

    def _objectors(self, family: dict[str, str], *more: str) -> tuple[str, ...] | None:
        """Return who objects to these versions while all else stays, or None if they would do."""
        ours = [*(f"{name}=={version}" for name, version in family.items()), *more]
        for question, found in self._resolved:
            others = [
                f"{name}=={package.version}"
                for name, package in found.items()
                if package.is_from_an_index and not torch_builds.comes_with_torch(name)
            ]
            installed = {**question.installed, **family}
            again = replace(question, installed=installed, limits=[*ours, *others])
            if reasons := self._compiler.objection(again):
                places = {line.name: line.place for line in question.step.requirements}
                named = (
                    places.get(name, "a constraint") if who == JOB else who
                    for who, name, specifier in _PIN.findall(reasons)
                    if name + specifier not in ours and who not in family
                )
                return tuple(dict.fromkeys(named))
        return None
