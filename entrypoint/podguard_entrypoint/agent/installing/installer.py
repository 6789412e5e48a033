"""Carries out an `Install`: with uv where that works, and otherwise with pip."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Mapping, Sequence

from ... import pip_settings, storage, versions
from ...files.local import remove_path
from ...gate.tables import torch_builds
from ...protocol.messages import Install
from . import broken_packages, overlay, overlay_folder, package_managers, remove_overlay
from .builds import WITH_PKG_RESOURCES, Builds
from .overlay import Overlay, normal_name
from .package_managers import InstallError, UvInThePod, say

_WITH_A_LOGIN = re.compile(r"\w+://[^/@\s]+@[^/\s]+/")
_NAMES_AN_INDEX = re.compile(r"-[if]|--((extra-)?index-url|find-links)")
_TORCHS_LIBRARIES = re.compile(r"nvidia-|cuda-|(pytorch-)?triton")


def main(path: str) -> int:
    order = Install(**storage.load(path))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            python, installed = _install(order, scratch)
    except InstallError as error:
        if not order.is_optional:
            return error.exit_code
        say("that did not install, so the job starts with the image's packages")
        remove_overlay()
        python, installed = sys.executable, {}
    storage.save(path, {"python": python, "installed": installed})
    return 0


class _WithUv:
    def __init__(self, order: Install, uv: str, settings: Mapping[str, str], scratch: str) -> None:
        self._order = order
        self._scratch = scratch
        self._folder = overlay_folder()
        self._in_image = overlay.packages_in(sys.path)
        self._pips_constraints = settings.get("constraint", "").split()
        self._uv = UvInThePod(
            uv, pip_settings.configure(settings, os.environ, scratch, order.has_own_index)
        )
        self._uv.env.setdefault("UV_HTTP_TIMEOUT", "120")
        self._uv.env.pop("UV_SYSTEM_PYTHON", None)

    def install(self) -> Overlay:
        """If the project itself does not build, install only its dependencies.

        Many a project says how to build it, and is only a folder of scripts.
        """
        try:
            return self._for_the_right_python()
        except InstallError as error:
            alone = self._order.without_the_project
            if "file://" not in error.unbuilt or alone is None:
                raise
        say("the project cannot be built as a package, so only its dependencies are installed")
        self._order = self._order._replace(arguments=alone)
        remove_overlay()
        return self._for_the_right_python()

    def _for_the_right_python(self) -> Overlay:
        order = self._order
        if order.lock is not None:
            return self._from_the_lock()
        if order.python and order.python != versions.show(sys.version_info[:2]):
            if made := self._with_another_python(order.python):
                return made
            say(f"Python {order.python} cannot be had here, so the image's is tried")
            return self._over_the_image()
        try:
            return self._over_the_image()
        except InstallError as error:
            spare = order.spare_python if error.is_unsolvable else None
            if spare and (made := self._with_another_python(spare)):
                return made
            raise

    def _with_another_python(self, version: str) -> Overlay | None:
        say(f"the job gets Python {version}, without the image's packages")
        remove_overlay()
        try:
            made = self._new_environment("--seed", "--python", version)
        except InstallError:
            return None
        wanted = self._add_requirements(made, {}, *self._order.inherited_packages)
        # Packages of that age often import pkg_resources without saying so.
        self._uv.quietly(*self._start(made), *wanted, WITH_PKG_RESOURCES)
        return made

    def _over_the_image(self) -> Overlay:
        order, image = self._order, self._in_image
        made = self._new_environment("--python", sys.executable)
        replaced = torch_builds.FAMILY if order.torch or self._judged_another_torch() else ()
        inherited = {name: each for name, each in image.items() if name not in replaced}
        made.inherit()
        made.stand_in_for(inherited)
        wanted = self._add_requirements(made, inherited)
        own = made.own_packages()
        made.stand_in_for({n: image[n] for n in replaced if n in image and n not in own})

        def add(requirement: str) -> bool:
            same = [f"{name}==={each.version}" for name, each in made.all_packages().items()]
            limits = ["--constraint", self._file(same), *_links(order)]
            return not self._uv.quietly(
                *self._start(made), *wanted, requirement, *limits
            ).returncode

        hidden = broken_packages.mend(self._uv, made, image, order.imported, add)
        made.drop_stand_ins(image)
        gone = {*made.own_packages(), *hidden}
        made.link_shared_folders(each for name, each in image.items() if name not in gone)
        made.hide({name: image[name] for name in hidden}, image)
        made.show_to_the_image()
        return made

    def _judged_another_torch(self) -> bool:
        judged, there = self._order.judged.get("torch"), self._in_image.get("torch")
        return bool(
            judged and there and judged not in (there.version, versions.public(there.version))
        )

    def _from_the_lock(self) -> Overlay:
        """Install on the container's disk, as the volume may be slow. `.venv` leads there."""
        order, python = self._order, self._order.python
        self._uv.env["UV_PROJECT_ENVIRONMENT"] = self._folder
        if (
            python
            and self._uv.quietly("venv", "--no-project", "-p", python, self._folder).returncode
        ):
            say(f"Python {python} cannot be had here, so the image's is tried")
            python = sys.executable
        kept = self._kept_for_the_lock() if python in (None, sys.executable) else []
        if kept:
            made = self._new_environment("--python", sys.executable)
            made.link_whole(self._in_image[name] for name in kept)
            python = sys.executable
        sync = ["sync", *(order.lock or ()), *(["--python", python] if python else [])]
        if kept:
            sync.append("--inexact")
        replaced = [n for n in order.judged if n in torch_builds.FAMILY] if order.torch else []
        try:
            self._uv.run(*sync, *(f"--no-install-package={name}" for name in (*kept, *replaced)))
        except InstallError as error:
            if error.lacking_module == "pkg_resources":
                cure = f'build-constraint-dependencies = ["{WITH_PKG_RESOURCES}"]'
                say(f"put {cure} under [tool.uv] in pyproject.toml, and run `uv lock`")
            raise
        made = Overlay(self._folder)
        if order.arguments or order.torch:
            companions = [line for line in order.companions if _name_in(line) in replaced]
            wanted = (*order.arguments, *self._torch(made), *companions)
            self._uv.run("pip", "install", "--python", made.python, *wanted, *self._earlier())
        made.link_pip()
        remove_path(".venv")
        with contextlib.suppress(OSError):  # some volumes hold no links
            os.symlink(self._folder, ".venv")
        return made

    def _kept_for_the_lock(self) -> list[str]:
        """Return those of the image's torch, its family and its libraries that the lock names."""
        judged = self._order.judged
        same = [
            name
            for name, package in self._in_image.items()
            if (name in torch_builds.FAMILY or _TORCHS_LIBRARIES.match(name))
            and versions.public(package.version) == versions.public(judged.get(name, ""))
        ]
        return same if self._order.keeps_torch and "torch" in same else []

    def _new_environment(self, *options: str) -> Overlay:
        self._uv.run("venv", "--quiet", "--no-project", *options, self._folder)
        return Overlay(self._folder)

    def _start(self, made: Overlay) -> list[str]:
        constraints = (f"--constraint={file}" for file in self._pips_constraints)
        return ["pip", "install", "--python", made.python, *constraints]

    def _add_requirements(
        self, made: Overlay, inherited: overlay.Packages, *extras: str
    ) -> list[str]:
        """Install, with a cure for each way in which that is known to fail. Return uv's words."""
        order = self._order
        if not (order.arguments or order.torch or extras):
            return []
        companions = [line for line in order.companions if _name_in(line) in self._in_image]
        wanted = [*order.arguments, *self._torch(made), *companions, *extras]
        limits = [*self._judged(inherited), *self._earlier()]
        builds = Builds([name for name in order.built_with_torch if name not in inherited])
        while True:
            for_builds = [*builds.options, "--build-constraint", self._file(builds.constraints)]
            try:
                for alone in builds.in_isolation:
                    self._uv.run(*self._start(made), "--no-deps", alone)
                if builds.tools:
                    torch = [] if "torch" in inherited else self._only_torch(made)
                    self._uv.run(*self._start(made), *torch, *builds.tools, *limits)
                self._uv.run(*self._start(made), *wanted, *for_builds, *limits)
                return [*wanted, *for_builds]
            except InstallError as error:
                if error.is_unsolvable and limits:
                    say("the planned versions do not fit this pod, so they are resolved anew")
                    limits = []
                elif not builds.learn_from(error):
                    raise

    def _only_torch(self, made: Overlay) -> list[str]:
        """Return the arguments for the job's torch, from the indexes that its files name."""
        options = [*filter(_NAMES_AN_INDEX.match, self._order.lines_with_urls)]
        as_pip_does = ("--index-strategy", "unsafe-best-match")
        return ["-r", self._file([*options, "torch"]), *as_pip_does, *self._torch(made)]

    def _torch(self, made: Overlay) -> list[str]:
        """Return the arguments for another torch. A mirror that has it spares the links."""
        wanted, links = [*self._order.torch], _links(self._order)
        trial = ["pip", "install", "--python", made.python, "--dry-run", "--no-deps", *wanted]
        return [*wanted, *links] if links and self._uv.quietly(*trial).returncode else wanted

    def _judged(self, inherited: overlay.Packages) -> list[str]:
        """Return the arguments that hold packages to the plan's versions.

        One that the image has may stay as it is, as it would with pip.
        """
        lines = []
        for name, version in self._order.judged.items():
            public = versions.public(version)
            there = versions.public(inherited[name].version) if name in inherited else None
            if name in self._order.earlier:
                continue
            if there is None:
                lines.append(f"{name}=={public}")
            elif there == public or versions.parse(there) != versions.parse(public):
                lines.append(f"{name}<={max(there, public, key=versions.parse)}")
        return ["--constraint", self._file(lines)] if lines else []

    def _earlier(self) -> list[str]:
        earlier = self._order.earlier.items()
        pins = [f"{name}==={version}" for name, version in earlier if "://" not in version]
        commits = [f"{name} @ {commit}" for name, commit in earlier if "://" in commit]
        for start in _WITH_A_LOGIN.findall(" ".join(self._order.lines_with_urls)):
            commits = [each.replace(re.sub(r"//.*@", "//", start), start) for each in commits]
        return [
            *(["--constraint", self._file(pins)] if pins else []),
            *(["--override", self._file(commits)] if commits else []),
        ]

    def _file(self, lines: Sequence[str]) -> str:
        return package_managers.lines_as_a_file(self._scratch, lines)


def _install(order: Install, scratch: str) -> tuple[str, dict[str, str]]:
    """Return the Python that has the packages, and what was installed."""
    with ThreadPoolExecutor() as pool:  # each starts pip, which is slow to load
        settings = pool.submit(package_managers.pip_settings)
        uv = package_managers.find_uv(order.uv)
    if not uv:
        say("uv cannot be had here, so pip installs")
        return _with_pip(order)
    try:
        made = _WithUv(order, uv, settings.result(), scratch).install()
    except (InstallError, OSError) as error:
        # pip forgives some things that uv does not, but knows no lock and no other Python. Nor
        # does it know uv's sources, and would take a stranger's package of the same name.
        is_beyond_pip = order.lock is not None or order.python or order.has_own_sources
        if isinstance(error, InstallError) and is_beyond_pip:
            raise
        say(f"uv failed{f' ({error})' if isinstance(error, OSError) else ''}, so pip tries")
        remove_overlay()
        return _with_pip(order)
    made.link_command(uv)
    own = made.own_packages()
    return made.python, {name: overlay.version_or_commit(own[name]) for name in sorted(own)}


def _with_pip(order: Install) -> tuple[str, dict[str, str]]:
    before = {name: package.version for name, package in overlay.packages_in(sys.path).items()}
    companions = [line for line in order.companions if _name_in(line) in before]
    swap = shlex.join(["pip", "install", *order.torch, *_links(order), *companions])
    for command in filter(None, (order.torch and swap, order.without_uv)):
        if exit_code := subprocess.call(["/bin/sh", "-c", str(command)]):
            raise InstallError(exit_code)
    after = sorted(overlay.packages_in(sys.path).items())
    added = {n: overlay.version_or_commit(p) for n, p in after if before.get(n) != p.version}
    return sys.executable, added


def _links(order: Install) -> list[str]:
    return [f"--find-links={link}" for link in order.torch_links]


def _name_in(requirement: str) -> str:
    return normal_name(requirement.partition("=")[0])
