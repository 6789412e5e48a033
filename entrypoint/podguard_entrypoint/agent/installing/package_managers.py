"""uv and pip, as the installer runs them."""

from __future__ import annotations

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from typing import Mapping, Sequence

from ...pip_settings import settings_in
from ..guest import own_folder

_PIP_SETTING = re.compile(r"^(global|install)\.([\w-]+)=(.*)$", re.M)


class InstallError(Exception):
    def __init__(self, exit_code: int, output: str = "") -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code
        of_a_build = re.search(r"No solution found when resolving: (.*)", output)
        self.build_requirements: list[str] = re.findall(
            "`(.+?)`", of_a_build[1] if of_a_build else ""
        )
        """What a build asks for, if that cannot be had."""
        self.is_unsolvable = "No solution found" in output and not of_a_build
        built = re.search(r"Failed to (?:download and )?build\s+`([^`]*)`", output)
        self.unbuilt: str = built[1] if built else ""
        """The requirement whose build has failed, if uv says which."""
        lacking = re.findall(r"No module named '(\w+)'", output)
        self.lacking_module: str = lacking[-1] if lacking else ""


class UvInThePod:
    def __init__(self, path: str, env: dict[str, str]) -> None:
        self.path = path
        self.env = env

    def run(self, *arguments: str) -> None:
        """Run uv, and pass on what it prints."""
        telling = []
        with subprocess.Popen([self.path, *arguments], env=self.env, stderr=subprocess.PIPE) as uv:
            for line in uv.stderr or ():
                if b"No solution" in line or b"Failed to" in line or b"No module" in line:
                    telling.append(line)
                sys.stderr.buffer.write(line)
                sys.stderr.buffer.flush()
        if uv.returncode:
            raise InstallError(uv.returncode, b"".join(telling).decode(errors="replace"))

    def quietly(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [self.path, *arguments, "--color=never"]
        return subprocess.run(command, env=self.env, capture_output=True, errors="replace")


def find_uv(wanted: str) -> str | None:
    """Return the uv that made the plan or, if that cannot be had, any other.

    An image's own may be a year old, and pass over the settings that it does not know.
    """
    name = re.sub(r"[^\w.]+", "-", wanted)
    own, on_path = os.path.join(own_folder(), "uv", name), shutil.which("uv")
    program = os.path.join(own, "bin", "uv")
    if os.path.exists(program):
        return program
    if on_path and f"uv=={_version_of(on_path)}" == wanted:
        return on_path
    os.makedirs(os.path.dirname(own), exist_ok=True)
    for requirement in (wanted, "uv"):
        with tempfile.TemporaryDirectory(dir=os.path.dirname(own)) as new:
            options = ("--only-binary=:all:", "--no-compile", "--retries=1", "--timeout=15")
            _pip("install", *options, "--no-user", f"--target={new}/all", requirement)
            if os.path.exists(f"{new}/all/bin/uv"):
                os.rename(f"{new}/all", own)
                return program
    return on_path


def pip_settings() -> Mapping[str, str]:
    listed = sorted(_PIP_SETTING.findall(_pip("config", "list")))  # `install` wins over `global`
    in_files = {name: ast.literal_eval(value) for _, name, value in listed}
    return {**in_files, **settings_in(os.environ)}


def say(text: str) -> None:
    print(f"podguard: {text}.", file=sys.stderr, flush=True)


def lines_as_a_file(folder: str, lines: Sequence[str]) -> str:
    descriptor, path = tempfile.mkstemp(".txt", dir=folder)
    with open(descriptor, "w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


def _version_of(uv: str) -> str:
    printed = subprocess.run([uv, "--version"], capture_output=True, errors="replace").stdout
    return "".join(printed.split()[1:2])


def _pip(*arguments: str) -> str:
    """Return what pip prints. It runs outside the project, whose modules might hide Python's."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, cwd="/", capture_output=True, errors="replace").stdout
