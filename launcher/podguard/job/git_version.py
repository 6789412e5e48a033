"""Gives a package that takes its version from git what it needs, since `.git` stays at home."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from ..system import trace
from . import git
from .requirements.declared import Declared
from .selection import Selection

_DESCRIBED = re.compile(r"(?:.*?[-/])??v?(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?).*-(\d+)-(g[0-9a-f]+)")


def provide(projects: Mapping[str, Declared], selection: Selection) -> None:
    """Add the file from which setuptools-scm and its like read a source release's version."""
    for folder, project in projects.items():
        name = posixpath.normpath(f"{folder}/PKG-INFO")
        is_uploaded = not name.startswith(("..", "/"))
        if project.takes_version_from_git and is_uploaded and name not in selection.files:
            version = _version(selection.root / folder)
            fields = f"Metadata-Version: 1.1\nName: {project.name}\nVersion: {version}\n"
            selection.generated[name] = fields


def _version(folder: Path) -> str:
    try:
        described = "".join(git.names(folder, "describe", "--tags", "--long", "--match", "*[0-9]*"))
    except (OSError, git.GitError) as error:
        trace.note_error(error)
        described = ""
    if not (found := _DESCRIBED.fullmatch(described.strip())):
        return "0.1.dev0"
    release, commits_since, commit = found.groups()
    return release if commits_since == "0" else f"{release}.post{commits_since}+{commit}"
