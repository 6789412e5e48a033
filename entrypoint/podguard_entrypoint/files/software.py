"""The paths that hold a system or installed packages, and so are neither project nor results."""

from __future__ import annotations

import os
import re
from typing import Collection

from ..gate.tables import load

_IN_A_VENV = frozenset(
    {"pyvenv.cfg", "CACHEDIR.TAG", "bin", "etc", "include", "lib", "lib64", "man", "share"}
)


def is_of_the_system(path: str) -> bool:
    return bool(re.match(f"({'|'.join(load('files')['system'])})(/|$)", path))


def is_environment(folder: str, names: Collection[str] | None = None) -> bool:
    """Whether a folder holds only installed packages. After `python -m venv .` it has more."""
    if names is None:
        names = os.listdir(folder) if os.access(folder, os.R_OK) else ()
    if "pyvenv.cfg" in names:
        return all(each in _IN_A_VENV or each[0] == "." for each in names)
    parent, name = os.path.split(folder)
    return "conda-meta" in names or (name in _IN_A_VENV and os.path.exists(f"{parent}/pyvenv.cfg"))
