"""What a project's folder or a script declares about itself."""

from __future__ import annotations

import email
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.utils import canonicalize_name

from ...system import text
from . import poetry, setuptools_files
from .steps import Line
from .toml_tables import Document

_INLINE = re.compile(r"(?m)^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$")
_PDM_GROUPS = ("tool", "pdm", "dev-dependencies")
_VERSIONED_BY_GIT = re.compile(
    r"setuptools[-_]scm|use_scm_version|hatch[-_]vcs|flit[-_]scm|\bpbr\b"
)


@dataclass
class Declared:
    name: str = ""
    requirements: list[Line] | None = None
    """None if only running the project's build code would tell."""
    extras: dict[str, list[Line]] = field(default_factory=dict)
    groups: dict[str, list[Line]] = field(default_factory=dict)
    pythons: str = ""
    is_package: bool = False
    """Whether its pyproject.toml says how to build it."""
    uv: dict[str, Any] = field(default_factory=dict)
    takes_version_from_git: bool = False


def of_folder(path: Path, shown: str = ".") -> Declared:
    """Read pyproject.toml, setup.cfg and setup.py. `shown` is the folder's name in messages."""
    document = Document.read(str(PurePosixPath(shown, "pyproject.toml")), path / "pyproject.toml")
    project = document.table("project")
    is_poetry = document.table("tool", "poetry") is not None
    dynamic = document.list_of(str, "project", "dynamic")
    found = Declared(
        name=document.text("project", "name") or document.text("tool", "poetry", "name"),
        groups={canonicalize_name(n): list(_group(document, n)) for n in _groups(document)},
        pythons=document.text("project", "requires-python"),
        uv=document.table("tool", "uv") or {},
    )
    can_be_built = document.table("build-system") is not None
    found.is_package = can_be_built and bool(project or is_poetry) and poetry.is_package(document)
    if is_poetry and not document.lines("project", "dependencies"):
        found.requirements, found.extras = poetry.requirements(document)
        found.pythons = found.pythons or poetry.pythons(document)
    elif project is not None and "dependencies" not in dynamic:
        found.requirements = document.lines("project", "dependencies")
    else:
        older = setuptools_files.read(path, shown, document)
        found.requirements, found.extras = older.requirements, older.extras
        found.name, found.pythons = found.name or older.name, found.pythons or older.pythons
    found.groups |= poetry.groups(document)
    for name in document.table(*_PDM_GROUPS) or ():
        found.groups[canonicalize_name(name)] = document.lines(*_PDM_GROUPS, name)
    for name in document.table("project", "optional-dependencies") or ():
        found.extras[name] = document.lines("project", "optional-dependencies", name)
    found.extras = {canonicalize_name(name): lines for name, lines in found.extras.items()}
    files = (path / name for name in ("pyproject.toml", "setup.py", "setup.cfg"))
    contents = (text.read(file, lossy=True) for file in files if file.is_file())
    found.takes_version_from_git = any(map(_VERSIONED_BY_GIT.search, contents))
    return found


def of_script(name: str, content: str) -> Declared | None:
    """Read a script's inline metadata, as PEP 723 has it."""
    if not (block := _INLINE.search(content)):
        return None
    document = Document(name, re.sub(r"(?m)^# ?", "", block[1]), inside=content)
    return Declared(
        requirements=document.lines("dependencies"),
        pythons=document.text("requires-python"),
        uv=document.table("tool", "uv") or {},
    )


def of_source_release(path: Path) -> list[str] | None:
    """Return the requirements that an unpacked source release had on its maintainer's machine."""
    if (path / "PKG-INFO").is_file():
        fields = email.message_from_string(text.read(path / "PKG-INFO", lossy=True))
        if listed := fields.get_all("Requires-Dist"):
            return listed
    for folder in (*path.glob("*.egg-info"), *path.glob("*/*.egg-info")):
        from importlib.metadata import PathDistribution

        return PathDistribution(folder).requires or []
    lines = of_folder(path).requirements
    return None if lines is None else [line.text for line in lines]


def _groups(document: Document) -> list[str]:
    return list(document.table("dependency-groups") or ())


def _group(document: Document, name: str, within: tuple[str, ...] = ()) -> Iterator[Line]:
    for item in document.list_of(object, "dependency-groups", name):
        if isinstance(item, str):
            yield document.line(item)
        elif isinstance(item, dict) and (other := str(item.get("include-group"))) not in within:
            yield from _group(document, other, (*within, name))
