"""The distributions in a Python's folders: their versions, modules and dependencies."""

from __future__ import annotations

import os
import re
from functools import cached_property
from typing import Iterable

from ..facts import Installed, Library
from ..tables import packages
from ..tables.packages import normalised
from .files import entries, read_text

_METADATA_FOLDER = re.compile(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info")
_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(?:\[.*?\])?([^;\n]*)(.*)", re.M)
_IMPORTS_TORCH = re.compile(r"(?m)^(import|from) torch\b")
_HEADER_BYTES = 1 << 16


class Distributions:
    """Names are normalised. A file is read only once an answer needs it."""

    def __init__(self, folders: Iterable[str]) -> None:
        self.versions: dict[str, str] = {}
        self._folders: dict[str, str] = {}
        self._requirements: dict[str, dict[str, str]] = {}
        for entry in (entry for folder in folders for entry in entries(folder)):
            named = entry.name.endswith("-info") and _METADATA_FOLDER.fullmatch(entry.name)
            if named and normalised(named[1]) not in self.versions:
                self.versions[normalised(named[1])] = named[2] or ""
                self._folders[normalised(named[1])] = entry.path

    def requirements(self, name: str) -> dict[str, str]:
        """Return what a distribution needs without any extra, each with its specifier."""
        if name not in self._requirements:
            header = read_text(os.path.join(self._folders[name], "METADATA"), _HEADER_BYTES)
            self._requirements[name] = {
                normalised(needed): specifier.strip(" ()")
                for needed, specifier, marker in _REQUIREMENT.findall(header)
                if "extra" not in marker
                if "!=" in marker or not re.search("win32|Windows|[dD]arwin", marker)
            }
        return self._requirements[name]

    def reached_from(self, module: str) -> list[str]:
        """Return the distribution of a module, and all the installed ones that it depends on."""
        name = normalised(module)
        reached = [name] if name in self.versions else self.owners_of(name)
        for each in reached:
            needed = self.requirements(each) if each != "torch" else ()
            reached += [n for n in needed if n in self.versions and n not in reached]
        return [*reached, "torch"] if self._imports_torch(module) else reached

    def noteworthy(self, libraries: Iterable[Library]) -> tuple[Installed, ...]:
        """Return the known packages, and those that these libraries belong to."""
        others = {library.package for library in libraries}
        others.update(pair.beside[0] for pair in packages.bad_pairs() if pair.beside)
        noted: dict[str, Installed] = {}
        for name, version in sorted(self.versions.items()):
            if name in others or packages.is_known(name):
                known, pin = packages.named(name).name, self.requirements(name).get("torch", "")
                noted.setdefault(known, Installed(known, version, pin))
        return tuple(noted.values())

    def owners_of(self, module: str) -> list[str]:
        """Return the distributions that have files in a top-level module or folder."""
        return [name for name, modules in self._modules.items() if module in modules]

    def has_module(self, name: str) -> bool:
        return any(map(os.path.isfile, self._init_files(name)))

    def modules_of(self, name: str) -> set[str]:
        return self._modules[name]

    def _imports_torch(self, module: str) -> bool:
        """Whether a module's `__init__.py` imports torch.

        Many libraries leave torch out of their requirements, so that users choose its build.
        """
        return any(_IMPORTS_TORCH.search(read_text(path)) for path in self._init_files(module))

    def _init_files(self, module: str) -> list[str]:
        places = set(map(os.path.dirname, self._folders.values()))
        return [os.path.join(place, module, "__init__.py") for place in places]

    @cached_property
    def _modules(self) -> dict[str, set[str]]:
        return {name: _top_names(folder) for name, folder in self._folders.items()}


def _top_names(folder: str) -> set[str]:
    declared = read_text(os.path.join(folder, "top_level.txt")).split()
    listed = declared or re.findall(r"(?m)^\w+(?=[./])", read_text(os.path.join(folder, "RECORD")))
    own = os.path.basename(folder).partition("-")[0]
    return {normalised(name) for name in {*listed, own}}
