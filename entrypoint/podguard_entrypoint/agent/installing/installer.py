"""Carries out an `Install`: with uv where that works, and otherwise with pip."""

from __future__ import annotations

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Mapping, Sequence

from ... import storage, versions
from ...tables import torch_builds
from ..protocol import Install
from . import OVERLAY, indexes, overlay
from .overlay import Overlay, normal_name

_TORCHS_LIBRARIES = re.compile(r"nvidia-|cuda-|(pytorch-)?triton")
_BUILD_TOOLS = ("setuptools", "wheel", "packaging", "ninja", "psutil", "numpy")
_PIP_SETTING = re.compile(r"^(global|install)\.([\w-]+)=(.*)$", re.M)


class InstallError(Exception):
    def __init__(self, exit_code: int, output: bytes = b"") -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code
        self.is_unsolvable = b"No solution found" in output
        self.is_the_projects_build = bool(re.search(rb"Failed to build\s+`[^`]*file://", output))


def main(path: str) -> int:
    order = Install(**storage.load(path))
    _remove_overlay()  # a restart may have left one
    try:
        with tempfile.TemporaryDirectory() as scratch:
            python, installed = _Installer(order, scratch).install()
    except InstallError as error:
        if not order.is_optional:
            return error.exit_code
        _say("that did not install, so the job starts with the image's packages")
        python, installed = sys.executable, {}
    storage.save(path, {"python": python, "installed": installed})
    return 0


class _Installer:
    def __init__(self, order: Install, scratch: str) -> None:
        self._order = order
        self._scratch = scratch
        self._in_image = overlay.packages_in(sys.path)
        with ThreadPoolExecutor() as pool:  # each starts pip, which is slow to load
            settings = pool.submit(_pip_settings)
            self._uv = _find_uv() or ""
        self._pip_settings = settings.result()
        self._env = indexes.configure(self._pip_settings, os.environ, scratch, order.has_own_index)
        self._env.setdefault("UV_HTTP_TIMEOUT", "120")
        self._env.pop("UV_SYSTEM_PYTHON", None)

    def install(self) -> tuple[str, dict[str, str]]:
        """Return the Python that has the packages, and what was installed."""
        if not self._uv:
            _say("uv cannot be had here, so pip installs")
            return self._with_pip()
        try:
            made = self._with_or_without_the_project()
        except (InstallError, OSError) as error:
            if isinstance(error, InstallError) and not self._could_pip_do_it():
                raise
            _say(f"uv failed{f' ({error})' * isinstance(error, OSError)}, so pip tries")
            _remove_overlay()
            return self._with_pip()
        own = made.own_packages()
        return made.python, {name: overlay.version_or_commit(own[name]) for name in sorted(own)}

    def _could_pip_do_it(self) -> bool:
        """pip forgives some things that uv does not, but knows no lock and no other Python.

        Nor does it know uv's sources, and would take a stranger's package of the same name.
        """
        order = self._order
        return order.lock is None and not (order.python or order.has_own_sources)

    def _with_or_without_the_project(self) -> Overlay:
        """Install with uv. If the project itself does not build, install only its dependencies.

        Many a project says how to build it, and is only a folder of scripts.
        """
        try:
            return self._with_uv()
        except InstallError as error:
            alone = self._order.without_the_project
            if not error.is_the_projects_build or alone is None:
                raise
        _say("the project cannot be built as a package, so only its dependencies are installed")
        self._order = self._order._replace(arguments=alone)
        _remove_overlay()
        return self._with_uv()

    def _with_uv(self) -> Overlay:
        order = self._order
        if order.lock is not None:
            return self._from_the_lock()
        if order.python and order.python != versions.show(sys.version_info[:2]):
            if made := self._with_another_python(order.python):
                return made
            _say(f"Python {order.python} cannot be had here, so the image's is tried")
            return self._over_the_image()
        try:
            return self._over_the_image()
        except InstallError as error:
            spare = order.spare_python if error.is_unsolvable else None
            if spare and (made := self._with_another_python(spare)):
                return made
            raise

    def _with_another_python(self, version: str) -> Overlay | None:
        _say(f"the job gets Python {version}, without the image's packages")
        folder = os.path.expanduser(OVERLAY)
        _remove_overlay()
        try:
            self._run("venv", "--quiet", "--no-project", "--seed", "--python", version, folder)
        except InstallError:
            return None
        self._install(made := Overlay(folder), {}, *self._order.instead_of_the_images)
        return made

    def _over_the_image(self) -> Overlay:
        order, folder = self._order, os.path.expanduser(OVERLAY)
        self._run("venv", "--quiet", "--no-project", "--python", sys.executable, folder)
        made = Overlay(folder)
        replaced = torch_builds.FAMILY if order.torch or self._judged_another_torch() else ()
        inherited = {name: each for name, each in self._in_image.items() if name not in replaced}
        made.inherit()
        made.stand_in_for(inherited)
        self._install(made, inherited)
        made.drop_stand_ins()
        own = made.own_packages()
        made.link_shared_folders(each for name, each in inherited.items() if name not in own)
        made.show_to_the_image()
        return made

    def _judged_another_torch(self) -> bool:
        judged, there = self._order.judged.get("torch"), self._in_image.get("torch")
        return bool(judged and there and judged not in (there.version, _public(there.version)))

    def _from_the_lock(self) -> Overlay:
        order, folder = self._order, os.path.abspath(".venv")
        self._env["UV_PROJECT_ENVIRONMENT"] = folder
        sync = ["sync", *(order.lock or ()), *(["--python", order.python] if order.python else [])]
        kept = self._kept_for_the_lock()
        if kept:
            self._run("venv", "--quiet", "--clear", "--no-project", "-p", sys.executable, folder)
            Overlay(folder).link_whole(self._in_image[name] for name in kept)
            sync += ["--inexact", "--python", sys.executable]
        replaced = [n for n in order.judged if n in torch_builds.FAMILY] if order.torch else []
        self._run(*sync, *(f"--no-install-package={name}" for name in (*kept, *replaced)))
        made = Overlay(folder)
        if order.arguments or order.torch:
            companions = [line for line in order.companions if _name_in(line) in replaced]
            wanted = (*order.arguments, *self._torch(made), *companions)
            self._run("pip", "install", "--python", made.python, *wanted, *self._earlier())
        made.link_pip()
        return made

    def _kept_for_the_lock(self) -> list[str]:
        """Return the image's torch and its libraries, if they are what the lock file names."""
        judged = self._order.judged
        same = [
            name
            for name, package in self._in_image.items()
            if (name == "torch" or _TORCHS_LIBRARIES.match(name))
            and _public(package.version) == _public(judged.get(name, ""))
        ]
        return same if self._order.keeps_torch and "torch" in same else []

    def _install(self, made: Overlay, inherited: overlay.Packages, *more: str) -> None:
        order = self._order
        start = ["pip", "install", "--python", made.python, *self._pips_constraints()]
        unbuilt = [name for name in order.built_with_torch if name not in inherited]
        wanted = [*order.arguments, *self._torch(made), *self._companions(), *more]
        wanted += [f"--no-build-isolation-package={name}" for name in unbuilt]
        if not (order.arguments or order.torch or more):
            return
        limits = [*self._judged(inherited), *self._earlier()]
        try:
            if unbuilt:  # they must be built against the torch that they will run with
                self._run(*start, *self._before_builds(wanted), *limits)
            self._run(*start, *wanted, *limits)
        except InstallError as error:
            if not (error.is_unsolvable and limits):
                raise
            _say("the planned versions do not fit this pod, so they are resolved anew")
            self._run(*start, *wanted)

    def _before_builds(self, wanted: Sequence[str]) -> list[str]:
        """Return the arguments that install all but the packages which need torch to be built."""
        later = self._file("later", self._order.built_with_torch)
        return [*wanted, "torch", *_BUILD_TOOLS, "--excludes", later]

    def _torch(self, made: Overlay) -> list[str]:
        """Return the arguments for another torch. A mirror that has it spares the links."""
        wanted = [*self._order.torch]
        trial = [self._uv, "pip", "install", "--python", made.python, "--dry-run", "--no-deps"]
        if (
            self._links()
            and subprocess.run([*trial, *wanted], env=self._env, capture_output=True).returncode
        ):
            return [*wanted, *self._links()]
        return wanted

    def _links(self) -> list[str]:
        return [f"--find-links={link}" for link in self._order.torch_links]

    def _companions(self) -> list[str]:
        return [line for line in self._order.companions if _name_in(line) in self._in_image]

    def _judged(self, inherited: overlay.Packages) -> list[str]:
        """Return the arguments that hold packages to the plan's versions.

        One that the image has may stay as it is, as it would with pip.
        """
        lines = []
        for name, version in self._order.judged.items():
            public = _public(version)
            there = _public(inherited[name].version) if name in inherited else None
            if name in self._order.earlier:
                continue
            if there is None:
                lines.append(f"{name}=={public}")
            elif there == public or versions.parse(there) != versions.parse(public):
                lines.append(f"{name}<={max(there, public, key=versions.parse)}")
        return ["--constraint", self._file("judged", lines)] if lines else []

    def _earlier(self) -> list[str]:
        earlier = self._order.earlier.items()
        pins = [f"{name}==={version}" for name, version in earlier if "://" not in version]
        commits = [f"{name} @ {commit}" for name, commit in earlier if "://" in commit]
        return [
            *(["--constraint", self._file("earlier", pins)] if pins else []),
            *(["--override", self._file("commits", commits)] if commits else []),
        ]

    def _pips_constraints(self) -> list[str]:
        files = self._pip_settings.get("constraint", "").split()
        return [f"--constraint={file}" for file in files]

    def _with_pip(self) -> tuple[str, dict[str, str]]:
        order = self._order
        before = {name: package.version for name, package in self._in_image.items()}
        swap = shlex.join(["pip", "install", *order.torch, *self._links(), *self._companions()])
        for command in filter(None, (order.torch and swap, order.without_uv)):
            if exit_code := subprocess.call(["/bin/sh", "-c", str(command)]):
                raise InstallError(exit_code)
        after = sorted(overlay.packages_in(sys.path).items())
        added = {n: overlay.version_or_commit(p) for n, p in after if before.get(n) != p.version}
        return sys.executable, added

    def _file(self, name: str, lines: Sequence[str]) -> str:
        path = os.path.join(self._scratch, f"{name}.txt")
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
        return path

    def _run(self, *arguments: str) -> None:
        """Run uv, and pass on what it prints."""
        errors = b""
        with subprocess.Popen([self._uv, *arguments], env=self._env, stderr=subprocess.PIPE) as uv:
            for line in uv.stderr or ():
                errors += line if b"No solution" in line or b"Failed to build" in line else b""
                sys.stderr.buffer.write(line)
                sys.stderr.buffer.flush()
        if uv.returncode:
            raise InstallError(uv.returncode, errors)


def _find_uv() -> str | None:
    folders = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not shutil.which("uv", path=folders):
        _pip("install", "--only-binary=:all:", "--retries=1", "--timeout=15", "uv")
    return shutil.which("uv", path=folders)


def _pip_settings() -> Mapping[str, str]:
    listed = sorted(_PIP_SETTING.findall(_pip("config", "list")))  # `install` wins over `global`
    in_files = {name: ast.literal_eval(value) for _, name, value in listed}
    return {**in_files, **indexes.settings_in(os.environ)}


def _pip(*arguments: str) -> str:
    """Return what pip prints. It runs outside the project, whose modules might hide Python's."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, cwd="/", capture_output=True, errors="replace").stdout


def _public(version: str) -> str:
    return version.partition("+")[0]


def _name_in(requirement: str) -> str:
    return normal_name(requirement.partition("=")[0])


def _remove_overlay() -> None:
    shutil.rmtree(os.path.expanduser(OVERLAY), ignore_errors=True)


def _say(text: str) -> None:
    print(f"podguard: {text}.", file=sys.stderr, flush=True)
