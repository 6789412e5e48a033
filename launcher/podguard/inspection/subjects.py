"""Whatever `podguard inspect` is pointed at, as a build."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from podguard_entrypoint import targets
from podguard_entrypoint.command_line import is_python
from podguard_entrypoint.errors import UnreadableBinaryError, UsageError
from podguard_entrypoint.facts import Build, Needs
from podguard_entrypoint.probes import extensions, programs, pythons, torch_build
from podguard_entrypoint.probes.distributions import Distributions
from podguard_entrypoint.tables import torch_builds
from podguard_entrypoint.versions import Version

FROM_ITS_FILES = "its files"
_LOOKS_LIKE_A_PATH = re.compile(r"^([./~]|[A-Za-z]:\\)|\.(whl|so|dll|pyd|exe)$")


@dataclass(frozen=True)
class Subject:
    build: Build
    basis: str
    source: str | None
    """Where the knowledge came from; None if there is none."""
    warnings: tuple[str, ...] = ()
    required_cuda: Version = ()

    @property
    def needs(self) -> Needs:
        """Beside torch, an extension may go unused. Without it, the binaries are the subject."""
        libraries = () if self.build.torch else self.build.libraries
        return Needs(frozenset(name for library in libraries for name in library.names))

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets that torch declares, or that all of the binaries' containers have."""
        if self.build.torch or self.build.targets:
            return self.build.targets
        readable = (library for library in self.build.libraries if library.containers)
        return targets.common([library.common_targets for library in readable])


def resolve(target: str, platform: str, *, deep: bool = False) -> Subject:
    if os.path.exists(target):
        return Subject(_from_disk(target), "read", FROM_ITS_FILES)
    if release := re.fullmatch(r"torch ?==? ?(\S+)", target.strip()):
        build = torch_builds.lookup(release[1], platform)
        if build is None:
            warning = f"The table of official builds has no torch {release[1]} for {platform}."
            return Subject(Build(platform=platform), "guessed", None, (warning,))
        return Subject(build, "guessed", f"the table of official builds ({build.confidence})")
    if names := targets.parse_list(target):
        return Subject(Build(targets=names, platform=platform), "read", "the list given")
    if _LOOKS_LIKE_A_PATH.search(target):
        raise UsageError(f"{target}: no such file or folder")
    if re.match(r"(sm|compute)_|gfx\d|torch[<>~!]", target) or " " in target:
        raise UsageError(
            f"cannot read {target!r}; write it like 'sm_80 sm_90' or torch==2.4.1+cu124"
        )
    from ..images.facts import learn

    facts = learn(target, cpu=platform.partition("-")[2], deep=deep, try_engine=True)
    return Subject(facts.build, facts.basis, facts.source, facts.warnings, facts.required_cuda)


def _from_disk(path: str) -> Build:
    if path.endswith(".whl"):
        from .wheels import read_wheel

        return read_wheel(path)
    if is_python(os.path.basename(program := pythons.program_of(path))) and os.path.isfile(program):
        python = pythons.named(os.path.abspath(path))
        return _with_packages(torch_build.read_build(python), python.paths)
    if os.path.isfile(os.path.join(path, "torch", "version.py")):
        return _with_packages(torch_build.read_folder(os.path.join(path, "torch")), [path])
    if os.path.isdir(path):
        return Build(libraries=extensions.scan_folder(path))
    libraries = programs.read_program(path)
    if libraries and libraries[0].problem and "decoder" not in libraries[0].problem:
        raise UnreadableBinaryError(f"{path}: {libraries[0].problem}")
    if libraries and re.fullmatch(r"(lib)?torch(_cuda|_hip)?\.(so|dll)", os.path.basename(path)):
        return Build(targets=libraries[0].containers[0][0] if libraries[0].containers else ())
    return Build(libraries=libraries)


def _with_packages(build: Build, folders: Sequence[str]) -> Build:
    installed = Distributions(folders)
    libraries = extensions.scan(folders, installed)
    return build._replace(libraries=libraries, packages=installed.noteworthy(libraries))
