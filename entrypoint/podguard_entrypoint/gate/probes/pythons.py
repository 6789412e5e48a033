"""Finds the Python that has torch. In many images it is not the one called `python3`."""

from __future__ import annotations

import glob
import os
import re
import sys
from typing import Iterator, NamedTuple

from ...child import Child
from ...errors import UsageError
from ...versions import Version
from ..command_line import is_python
from .files import entries

_QUESTION = """\
import sys
sys.path[:] = [p for p in sys.path if p]  # the current folder may have a json.py of its own
import importlib.util, json, sysconfig
torch = importlib.util.find_spec("torch")
print("\\n" + json.dumps({
    "executable": sys.executable,
    "version": sys.version_info[:2],
    "platform": sysconfig.get_platform(),
    "paths": sys.path,
    "torch": torch and torch.origin,
}))"""
_DEADLINE = 60

_USUAL_PLACES = (
    "/opt/conda/bin/python",
    "/opt/conda/envs/*/bin/python",
    "/opt/*venv*/bin/python",
    "/venv/bin/python",
    "/venv/*/bin/python",
    "/root/miniconda3/bin/python",
    "/root/miniconda3/envs/*/bin/python",
    *(f"~/{name}/bin/python" for name in ("miniconda3", "miniforge3", "anaconda3")),
)
_TOOL_MARKERS = ("pipx_metadata.json", "uv-receipt.toml")


class Python(NamedTuple):
    executable: str
    version: Version
    platform: str
    paths: tuple[str, ...]
    torch: str | None
    """The folder of the torch that it would import."""


def named(name: str) -> Python:
    """Return the Python that the user named by its program or by its environment's folder."""
    python = ask(program_of(name))
    if python is None:
        raise UsageError(f"{name!r} is not a Python 3 that can be run")
    return python


def program_of(name: str) -> str:
    inside = (os.path.join(name, *tail) for tail in (("bin", "python"), ("Scripts", "python.exe")))
    return next((path for path in inside if os.path.isfile(path)), name)


def search() -> Python | None:
    """Return the first Python that has torch or, failing that, the first that runs."""
    first = None
    for python in installed():
        if python.torch:
            return python
        first = first or python
    return first


def installed() -> Iterator[Python]:
    """Yield the machine's Pythons, the likeliest to be meant first."""
    tried = set()
    for candidate in _candidates():
        key = (os.path.dirname(candidate), os.path.realpath(candidate))
        if key in tried or not os.access(candidate, os.X_OK):
            continue
        tried.add(key)
        python = ask(candidate)
        if python:
            yield python


def ask(program: str) -> Python | None:
    """Let a Python describe itself, which imports none of its packages."""
    try:
        with Child([program, "-c", _QUESTION]) as child:
            answer = child.receive(_DEADLINE)
    except OSError:  # TimeoutError is one
        return None
    if not answer or "executable" not in answer:
        return None
    origin = answer["torch"]
    return Python(
        executable=answer["executable"],
        version=tuple(answer["version"]),
        platform=platform_name(answer["platform"]),
        paths=tuple(answer["paths"]),
        torch=os.path.dirname(origin) if origin and os.path.isabs(origin) else None,
    )


def platform_name(tag: str) -> str:
    """Turn a platform as sysconfig, a wheel or an image spells it into ours."""
    system = "macos" if "macos" in tag else "windows" if re.search(r"\bwin", tag) else "linux"
    return f"{system}-{'aarch64' if re.search('aarch64|arm64', tag) else 'x86_64'}"


def _candidates() -> Iterator[str]:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if os.environ.get(variable):
            yield os.path.join(os.environ[variable], "bin", "python")
    if not any(os.path.exists(os.path.join(sys.prefix, name)) for name in _TOOL_MARKERS):
        yield sys.executable
    folders = os.get_exec_path()
    for name in ("python.exe",) if sys.platform == "win32" else ("python", "python3"):
        yield from (os.path.join(folder, name) for folder in folders)
    for folder in folders:
        yield from sorted((e.path for e in entries(folder) if is_python(e.name)), reverse=True)
    for pattern in _USUAL_PLACES:
        yield from sorted(glob.glob(os.path.expanduser(pattern)))
    yield sys.executable
