"""The compiled libraries with GPU code that stand beside torch, and whose they are."""

from __future__ import annotations

import os
import re
from typing import Iterable, Iterator

from ..binaries import read_library
from ..facts import Library
from ..tables import load
from .files import entries, read_text

_BINARY = re.compile(r"\.(so(\.\d+)*|pyd|dll)$")
_WITHOUT_BINARIES = ("__pycache__", "include", "site-packages", "dist-packages", "lib-dynload")


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def is_worth_reading(relative: str) -> bool:
    """Whether a file under site-packages is a library that its containers can speak for."""
    parts = relative.split("/")
    return bool(_BINARY.search(relative)) and not (
        _chooses_for_itself("packages", parts[0]) or is_vendor_library(parts[-1])
    )


def is_vendor_library(name: str) -> bool:
    return _chooses_for_itself("libraries", name)


def attributed(library: Library, relative: str) -> Library:
    """Name a library's package after its place under site-packages."""
    package = relative.split("/")[0].partition(".")[0]
    return library._replace(package=package, names=(normalised(package),))


def scan(folders: Iterable[str]) -> tuple[Library, ...]:
    """Read each package once, in the first folder that has it, as `import` would."""
    found = []
    shadowed: set[str] = set()
    for folder in folders:
        tops = entries(folder)
        if any(top.name == "os.py" for top in tops) or folder.endswith("lib-dynload"):
            continue  # the standard library
        libraries = [lib for top in tops if top.name not in shadowed for lib in _read(folder, top)]
        shadowed.update(top.name for top in tops)
        owners = _import_names(tops) if libraries else []
        for library in libraries:
            siblings = (names for names in owners if library.names[0] in names)
            found.append(library._replace(names=tuple(sorted(set(library.names).union(*siblings)))))
    return tuple(found)


def scan_folder(folder: str) -> tuple[Library, ...]:
    """Read every library and program under a folder as one package."""
    name = os.path.basename(os.path.abspath(folder))
    paths = (p for p in _walk(folder, programs=True) if not is_vendor_library(os.path.basename(p)))
    return tuple(attributed(library, name) for library in map(read_library, paths) if library)


def is_installed(package: str, folders: Iterable[str]) -> bool:
    wanted = normalised(package)
    return any(
        normalised(re.split(r"-\d|\.(?:py|so|cpython|abi3|egg)", entry.name)[0]) == wanted
        for folder in folders
        for entry in entries(folder)
    )


def _chooses_for_itself(kind: str, name: str) -> bool:
    return bool(re.fullmatch("|".join(load("dispatchers")[kind]), name))


def _read(folder: str, top: os.DirEntry[str]) -> Iterator[Library]:
    if top.name.endswith("-info") or top.name.startswith(".") or top.name in _WITHOUT_BINARIES:
        return
    if _chooses_for_itself("packages", top.name):
        return
    for path in _walk(top.path) if top.is_dir() else [top.path]:
        relative = os.path.relpath(path, folder).replace(os.sep, "/")
        library = read_library(path) if is_worth_reading(relative) else None
        if library:
            yield attributed(library, relative)


def _walk(folder: str, *, programs: bool = False) -> Iterator[str]:
    for entry in sorted(entries(folder), key=lambda entry: entry.name):
        if entry.is_dir(follow_symlinks=False):
            if entry.name not in _WITHOUT_BINARIES and not entry.name.startswith("."):
                yield from _walk(entry.path, programs=programs)
        elif entry.is_file(follow_symlinks=False) and (
            _BINARY.search(entry.name) or (programs and os.access(entry.path, os.X_OK))
        ):
            yield entry.path


def _import_names(tops: list[os.DirEntry[str]]) -> list[set[str]]:
    """Group names by distribution, which ties `flash_attn_2_cuda.so` to `import flash_attn`."""
    groups = []
    for top in tops:
        if top.name.endswith((".dist-info", ".egg-info")):
            declared = read_text(os.path.join(top.path, "top_level.txt")).split()
            names = declared or _top_names(read_text(os.path.join(top.path, "RECORD")))
            groups.append({normalised(name) for name in {*names, top.name.partition("-")[0]}})
    return groups


def _top_names(record: str) -> list[str]:
    return re.findall(r"^\w+(?=[./])", record, re.M)
