"""Lets pip upgrade a package that Debian or Ubuntu installed into the image's Python.

Such a package has no list of its files, so pip cannot remove it and gives up. A list that names
only its metadata lets pip go on, and the new version lands in /usr/local, which comes first.
"""

from __future__ import annotations

import contextlib
import os

from ..probes.files import entries

_FOLDER = "/usr/lib/python3/dist-packages"


def allow_upgrades() -> None:
    for entry in entries(_FOLDER):
        with contextlib.suppress(OSError):
            if entry.name.endswith(".egg-info") and entry.is_file():
                os.rename(entry.path, f"{entry.path}.file")
                os.renames(f"{entry.path}.file", os.path.join(entry.path, "PKG-INFO"))
            if entry.name.endswith(".egg-info"):
                _list_files(entry.path, "installed-files.txt", "{name}\n")
            elif entry.name.endswith(".dist-info"):
                _list_files(entry.path, "RECORD", "{folder}/{name},,\n")


def _list_files(folder: str, listing: str, line: str) -> None:
    names = [entry.name for entry in entries(folder)]
    if listing not in names:
        lines = (line.format(folder=os.path.basename(folder), name=n) for n in (*names, listing))
        with open(os.path.join(folder, listing), "w") as file:
            file.writelines(lines)
