"""How packages without a wheel are to be built, as far as their failures have shown.

A build in isolation would download a torch of its own, and compile against that one. So none may
have torch, and one that asks for it is built in the job's environment, after all else.
"""

from __future__ import annotations

import re
from typing import Iterable

from .overlay import normal_name
from .package_managers import InstallError, say

WITH_PKG_RESOURCES = "setuptools<81"
_NO_TORCH = "torch==0"
_USUAL_TOOLS = ("setuptools", "wheel", "packaging", "ninja", "psutil", "numpy")
_UNNAMED = ""


class Builds:
    def __init__(self, with_torch: Iterable[str]) -> None:
        self.constraints = [_NO_TORCH]
        self.in_isolation: list[str] = []
        """The releases to install first, if the others cannot be told apart by name."""
        self._with_torch = set(with_torch)
        self._asked_for: list[str] = []

    @property
    def tools(self) -> list[str]:
        """What the job's environment needs for the builds that run in it."""
        return [*_USUAL_TOOLS, *self._asked_for, *self.constraints[1:]] if self._with_torch else []

    @property
    def options(self) -> list[str]:
        if _UNNAMED in self._with_torch:
            return ["--no-build-isolation"]
        return [f"--no-build-isolation-package={name}" for name in sorted(self._with_torch)]

    def learn_from(self, error: InstallError) -> bool:
        """Return whether another try may go better."""
        named = re.match(r"[\w.-]+(?===| @)", error.unbuilt)
        name = normal_name(named[0]) if named else _UNNAMED
        others = [
            requirement
            for requirement in error.build_requirements
            if not re.match(r"torch(?![\w.-])", requirement)
        ]
        wants_torch = error.lacking_module == "torch" or others != error.build_requirements
        if error.lacking_module == "pkg_resources" and WITH_PKG_RESOURCES not in self.constraints:
            say(f"that build needs pkg_resources, so it gets {WITH_PKG_RESOURCES}")
            self.constraints.append(WITH_PKG_RESOURCES)
        elif wants_torch and self._with_torch.isdisjoint((name, _UNNAMED)):
            say("that build needs torch, so it is tried again with the job's")
            self._with_torch.add(name)
            self._asked_for += others
        elif named and _UNNAMED in self._with_torch and error.unbuilt not in self.in_isolation:
            self.in_isolation.append(error.unbuilt)
        else:
            return False
        return True
