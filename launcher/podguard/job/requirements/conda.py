"""The part of a conda environment file that an index of Python packages can supply."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from podguard_entrypoint import versions
from podguard_entrypoint.gate.tables import torch_builds

from ... import data
from ...system import text
from .steps import Line, Origin, place_of

_SPEC = re.compile(r"(?:\S+::)?(?P<name>[\w.-]+)\s*(?P<sign>[<>=!~]*)\s*(?P<version>[^=\s]*).*")
_MAX_BYTES = 1_000_000


class Environment(NamedTuple):
    lines: list[Line]
    """Each is a line of a requirements file."""
    python: str
    left_out: list[str]


def read(name: str, path: Path, imported: Collection[str]) -> Environment:
    """Translate the file. Raise ValueError if it is none of conda's.

    A name on PyPI may belong to a stranger, so it is taken only if it is known to be the same
    package there, or the job imports it.
    """
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    content = text.read(path, lossy=True, limit=_MAX_BYTES)
    try:
        entries = list(YAML(typ="base").load(content)["dependencies"])
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"it is not valid YAML{f' at line {mark.line + 1}' if mark else ''}"
        ) from None
    except (TypeError, KeyError, RecursionError):
        raise ValueError("it has no list of dependencies") from None
    table = data.load("packages")
    known = {*table["same_on_conda"], *map(canonicalize_name, imported)}
    lines, python, left_out, cuda = [], "", [], ""
    for entry in entries:
        if isinstance(entry, dict):
            listed = (
                requirement
                for requirement in entry.get("pip") or ()
                if isinstance(requirement, str)
            )
            lines += [
                Line(requirement, place_of(requirement, name, content)) for requirement in listed
            ]
        elif isinstance(entry, str) and (spec := _SPEC.fullmatch(entry)):
            package: str = canonicalize_name(spec["name"])
            if package == "python":
                python = spec["version"]
            elif package in ("cudatoolkit", "pytorch-cuda"):
                cuda = spec["version"]
            elif package in known or package in table["renamed_on_conda"]:
                wanted = table["renamed_on_conda"].get(package, package) + _specifier(spec)
                lines.append(Line(wanted, place_of(entry, name, content)))
            elif not re.fullmatch(table["needless_outside_conda"], package):
                left_out.append(package)
    lines += [Line(f"--extra-index-url {url}", Origin(name)) for url in _index_for(lines, cuda)]
    return Environment(lines, ".".join(python.split(".")[:2]), left_out)


def _index_for(lines: list[Line], cuda: str) -> Iterator[str]:
    """Yield the index of the pinned torch's build for this CUDA, unless that is PyPI's."""
    variant = "cu" + "".join(cuda.split(".")[:2])
    for pin in filter(None, (re.fullmatch(r"torch==([\d.]+\d)(\.\*)?", n.text) for n in lines)):
        version = versions.show((*versions.parse(pin[1]), 0)[:3])
        wanted, on_pypi = (
            torch_builds.lookup(v, "linux-x86_64") for v in (f"{version}+{variant}", version)
        )
        if wanted and wanted != on_pypi:
            yield f"{torch_builds.INDEX}/{variant}"


def _specifier(spec: re.Match[str]) -> str:
    sign, version = spec["sign"], spec["version"]
    if not version or "|" in version or spec["name"] in ("opencv", "py-opencv"):
        return ""
    if sign in ("", "="):
        return f"=={version.rstrip('.*')}.*"
    clauses = re.sub(r"(?<=[<>=,])\s+|\s+(?=,)", "", spec[0][spec.start("sign") :])
    return clauses.split()[0] if "," in version else sign + version
