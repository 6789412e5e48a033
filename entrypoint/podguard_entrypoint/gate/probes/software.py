"""Everything that a job will run on the GPU: its frameworks, their extensions, its programs."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING, Sequence

from ...errors import UsageError
from ..facts import Build, Library, Needs, Unresolved
from ..rules import usage
from ..tables import packages
from . import pythons
from .command import Command
from .distributions import Distributions
from .torch_build import read_build

if TYPE_CHECKING:
    from .sources import JobSource


class SoftwareProbe:
    """Reads what is quick to read at once, and the extensions on request."""

    def __init__(self, command: Command, python: str | None, require: Sequence[str]) -> None:
        self._command = command
        self._required = [name for name in require if not _is_path(name)]
        self._python = _choose_python(command, python)
        self._paths = self._python.paths if self._python else ()
        self._installed = Distributions(self._paths)
        self._is_scanned = False
        self._source, needs = _read_job(command)
        program = _read_binaries([command.program] if command.program else [])
        binaries = program + _read_binaries([name for name in require if _is_path(name)])
        names = {name for library in binaries for name in library.names}
        names.update(map(packages.normalised, filter(None, [*self._required, command.tool])))
        needs = needs._replace(
            packages=needs.packages | names,
            features=needs.features | ({"torch"} & names),
            torch=needs.torch and not program,
        )
        self.needs = usage.with_known_packages(needs)
        self.build = read_build(self._python) if self._python else Build()
        self.build = self.build._replace(libraries=binaries)
        self._note_packages()
        if not (self.needs.torch or program) and self._has_a_library_on_torch():
            self.needs = usage.with_torch(self.needs)
        self._is_named = bool(python or command.python or program or not command.given)
        if self._may_not_use_torch():
            self.scan_extensions()

    @cached_property
    def certain(self) -> bool:
        """Whether this is beyond doubt the software that the command will use."""
        if self._is_named or self._command.may_switch:
            return self._is_named and not self._command.may_switch_driver
        return len({python.torch for python in pythons.installed() if python.torch}) <= 1

    @cached_property
    def missing(self) -> dict[str, bool]:
        """The packages that the job needs and that are not installed, and whether that is sure."""
        imports_torch = any(name.partition(".")[0] == "torch" for name in self.needs.imports)
        absent = {"torch": True} if imports_torch and not self.build.torch else {}
        if self._required:
            from .native_code import is_installed

            absent.update((n, True) for n in self._required if not is_installed(n, self._paths))
        if self._source and self._python:
            from . import imports
            from .sources import Chance

            folders = [os.path.dirname(self._command.script or "") or ".", ".", "src"]
            for imported in imports.absent(self._source, self._python, folders):
                absent.setdefault(imported.name, imported.chance is Chance.SURE)
        return absent

    def scan_extensions(self) -> None:
        """Read every package's GPU code, and settle which of them the job needs."""
        from .native_code import scan, scan_folder

        if self._is_scanned:
            return
        self._is_scanned = True
        libraries = self.build.libraries + scan(self._paths, self._installed)
        beside_script = os.path.dirname(self._command.script or "")
        for name in sorted(self.needs.packages):
            if os.path.isfile(os.path.join(beside_script, name, "__init__.py")):
                libraries += scan_folder(os.path.join(beside_script, name))
        self.build = self.build._replace(libraries=libraries)
        self.needs = usage.with_dependencies(self.needs, self._reached, self.build)
        if not self.needs.packages:
            self.needs = usage.for_an_unknown_job(self.needs, self.build)
        self._note_packages()

    def unresolved(self, libraries: Sequence[tuple[Library, Sequence[str]]]) -> list[Unresolved]:
        """Look for what some libraries link to, and for those named beside each."""
        if not (libraries and self._python):
            return []
        from .links import Links

        links = Links(self._python)
        return list(filter(None, (links.unresolved(*each) for each in libraries)))

    def imports_with_gpu_code(self) -> list[str]:
        """Return the job's imports and required packages that lead to GPU code besides torch's."""
        with_code = {name for library in self.build.libraries for name in library.names}

        def leads_there(top: str) -> bool:
            reached = {packages.normalised(top), *self._reached.get(top, ())} - {"torchvision"}
            return top not in self.missing and bool(packages.is_known(top) or with_code & reached)

        named = (packages.named(packages.normalised(name)).name for name in self._required)
        modules = [name for name in named if self._installed.has_module(name)]
        return [n for n in (*self.needs.imports, *modules) if leads_there(n.partition(".")[0])]

    @cached_property
    def _reached(self) -> dict[str, list[str]]:
        tops = dict.fromkeys(name.partition(".")[0] for name in self.needs.imports)
        return {top: self._installed.reached_from(top) for top in [*tops, *self._required]}

    def _has_a_library_on_torch(self) -> bool:
        """Whether the job, beside its other framework, imports a library that is built on torch."""
        from .needs import may_compute

        tops = {name.partition(".")[0] for name in self.needs.imports if may_compute(name)}
        return self._has_gpu_torch() and any("torch" in self._reached[top] for top in tops)

    def _has_gpu_torch(self) -> bool:
        return bool(self.build.torch) and not self.build.cpu_only

    def _may_not_use_torch(self) -> bool:
        """Whether it takes the other packages to tell if torch matters."""
        names_others = (self.needs.imports or self._required) and "torch" not in self.needs.packages
        return self.needs.only_assumes_torch and bool(names_others or not self._has_gpu_torch())

    def _note_packages(self) -> None:
        self.build = self.build._replace(packages=self._installed.noteworthy(self.build.libraries))


def _is_path(name: str) -> bool:
    return "/" in name or os.sep in name


def _choose_python(command: Command, name: str | None) -> pythons.Python | None:
    if name:
        return pythons.named(name)
    return pythons.ask(command.python) if command.python else pythons.search()


def _read_job(command: Command) -> tuple[JobSource | None, Needs]:
    if not (command.script or command.module or command.code):
        return None, Needs()
    from .needs import needs_of
    from .sources import read_source

    source = read_source(command)
    return source, needs_of(source, has_tool=bool(command.tool))


def _read_binaries(paths: Sequence[str]) -> tuple[Library, ...]:
    found: tuple[Library, ...] = ()
    for path in paths:
        from .native_code import read_program, scan_folder

        if not os.path.exists(path):
            raise UsageError(f"--require {path}: no such file or folder")
        found += scan_folder(path) if os.path.isdir(path) else read_program(path)
    return found
