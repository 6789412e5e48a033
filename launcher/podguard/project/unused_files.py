"""Files that say what a project needs, and from which nothing is installed."""

from __future__ import annotations

import os
import posixpath
import shlex
from pathlib import PurePosixPath

from .selection import Selection

_NOT_READ = (
    *("pixi.toml", "Pipfile", "conda-lock.yml", "requirements*.txt", "requirements/*.txt"),
    *("Dockerfile", "setup.sh", "install.sh", "environment*.y*ml"),
)


def ignored(selection: Selection, workdir: str) -> str | None:
    """Return a warning if a dependency file would be installed, but stays at home."""
    for name in ("requirements.txt", "pyproject.toml", "environment.yml"):
        name = posixpath.normpath(f"{workdir}/{name}")
        if (selection.root / name).is_file() and not selection.has(name):
            return f"{name} is ignored, so it is not installed. Add --include {name}."
    return None


def unread(selection: Selection, workdir: str) -> str | None:
    """Return a warning if the project says what it needs, in files that are not read."""
    patterns = (f"{'*/' * depth}{pattern}" for depth in range(3) for pattern in _NOT_READ)
    found = (
        str(p.relative_to(selection.root)) for each in patterns for p in selection.root.glob(each)
    )
    if not (names := list(dict.fromkeys(filter(selection.has_file, found)))[:3]):
        return None
    first = shlex.quote(os.path.relpath(names[0], workdir))
    cures = {".sh": f"--setup 'bash {first}'", ".txt": f"--setup 'pip install -r {first}'"}
    cure = cures.get(PurePosixPath(names[0]).suffix, "--setup to install what the job needs")
    if names[0].endswith("Dockerfile"):
        cure = f"--image with an image built from it, or {cure}"
    return (
        f"Nothing is installed: podguard does not read {', '.join(names)} by itself. Use {cure}; "
        "--setup '' says that the job needs nothing."
    )
