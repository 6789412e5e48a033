"""The GPU code beside torch: in packages' libraries, native programs, and what these link to."""

from __future__ import annotations

import os
import re
from typing import Callable, Iterable, Iterator, Sequence, TypeVar

from ...errors import UnreadableBinaryError
from ..binaries import cuda_among, read_library
from ..binaries.bounds import Source
from ..binaries.executables import read_links
from ..facts import Library
from ..tables import load
from ..tables.packages import normalised
from .distributions import Distributions
from .files import entries

_BINARY = re.compile(r"\.(so(\.\d+)*|pyd|dll)$")
_WITHOUT_BINARIES = ("__pycache__", "include", "site-packages", "dist-packages", "lib-dynload")
T = TypeVar("T")

OF_TORCH = ("libtorch", "libc10")
_MAX_FILES = 256


def is_worth_reading(relative: str) -> bool:
    """Whether a file under site-packages is a library that its containers can speak for."""
    parts = relative.split("/")
    return bool(_BINARY.search(relative)) and not (
        _chooses_for_itself(parts[0]) or is_vendor_library(parts[-1])
    )


def attributed(library: Library, relative: str) -> Library:
    """Name a library's package after its place under site-packages."""
    top, _, place = relative.partition("/")
    package = top.partition(".")[0]
    return library._replace(package=package, names=(normalised(package),), place=place)


def scan(folders: Sequence[str], installed: Distributions) -> tuple[Library, ...]:
    """Read each package once, in the first folder that has it, as `import` would."""
    found: list[Library] = []
    shadowed: set[str] = set()
    for folder in folders:
        tops = entries(folder)
        if any(top.name == "os.py" for top in tops) or folder.endswith("lib-dynload"):
            continue  # the standard library
        found += (lib for top in tops if top.name not in shadowed for lib in _read(folder, top))
        shadowed.update(top.name for top in tops)
    return tuple(_of_its_distribution(library, installed) for library in found)


def scan_folder(folder: str) -> tuple[Library, ...]:
    """Read every library and program under a folder as one package."""
    name = os.path.basename(os.path.abspath(folder))
    paths = (p for p in _walk(folder, programs=True) if not is_vendor_library(os.path.basename(p)))
    libraries = filter(None, map(read_library, paths))
    return tuple(attributed(lib, f"{name}/{_place(lib.path, folder)}") for lib in libraries)


def is_installed(package: str, folders: Iterable[str]) -> bool:
    wanted = normalised(package)
    return any(
        normalised(re.split(r"-\d|\.(?:py|so|cpython|abi3|egg)", entry.name)[0]) == wanted
        for folder in folders
        for entry in entries(folder)
    )


def is_vendor_library(name: str) -> bool:
    return bool(re.fullmatch("|".join(load("dispatchers")["libraries"]), name))


def read_program(program: str) -> tuple[Library, ...]:
    paths = linked_from([program])
    cuda = cuda_among(name for path in paths for name in links_of(path)[0])
    libraries = (library for library in map(read_library, paths) if library)
    name = os.path.basename(program)
    return tuple(lib._replace(package=name, names=(program,), cuda=cuda) for lib in libraries)


def linked_from(paths: Iterable[str]) -> list[str]:
    """Return some binaries and all that they load, but for torch's and the GPU vendors' own."""
    queue = list(dict.fromkeys(map(os.path.realpath, paths)))
    for path in queue:
        if len(queue) < _MAX_FILES:
            queue += [linked for linked in _locate(path) if linked not in queue]
    return queue


def links_of(path: str) -> tuple[list[str], list[str]]:
    """Return the shared libraries that a binary asks for, and the folders that it names."""
    needed, folders = read_binary(path, read_links, None) or ([], [])
    here = os.path.dirname(path)
    return needed, [
        *(re.sub(r"\$\{?ORIGIN\}?", lambda _: here, folder) for folder in folders),
        here,
    ]


def read_binary(path: str, read: Callable[[Source], T], otherwise: T) -> T:
    try:
        with open(path, "rb") as file:
            return read(Source(file, file.seek(0, 2)))
    except (OSError, UnreadableBinaryError):
        return otherwise


def _chooses_for_itself(package: str) -> bool:
    return bool(re.fullmatch("|".join(load("dispatchers")["packages"]), package))


def _read(folder: str, top: os.DirEntry[str]) -> Iterator[Library]:
    if top.name.endswith("-info") or top.name.startswith(".") or top.name in _WITHOUT_BINARIES:
        return
    if _chooses_for_itself(top.name):
        return
    found = _walk(top.path) if top.is_dir() else [top.path]
    paths = [path for path in found if is_worth_reading(f"{top.name}/{os.path.basename(path)}")]
    for library in map(read_library, [*paths, *_in_condas_lib(folder, top.name, paths)]):
        if library:
            yield attributed(library, f"{top.name}/{_place(library.path, top.path)}")


def _place(path: str, folder: str) -> str:
    """Return a path as a wheel would spell it within a folder, or nothing if it lies elsewhere."""
    prefix = os.path.join(folder, "")
    return path[len(prefix) :].replace(os.sep, "/") if path.startswith(prefix) else ""


def _in_condas_lib(folder: str, package: str, binaries: list[str]) -> list[str]:
    """Return the libraries that conda keeps apart from the package that uses them."""
    shared = os.path.dirname(os.path.dirname(folder))
    if not os.path.isdir(os.path.join(os.path.dirname(shared), "conda-meta")):
        return []
    opened = os.path.join(shared, f"lib{package}.so")  # as xgboost does, without linking to it
    reached = linked_from([*binaries, *filter(os.path.isfile, [opened])])
    return [path for path in reached if os.path.dirname(path) == os.path.realpath(shared)]


def _of_its_distribution(library: Library, installed: Distributions) -> Library:
    """Tie `flash_attn_2_cuda.so` to `import flash_attn`."""
    owners = installed.owners_of(library.names[0])
    names = set(library.names).union(*map(installed.modules_of, owners))
    package = owners[0] if len(owners) == 1 else library.package
    return library._replace(package=package, names=tuple(sorted(names)))


def _walk(folder: str, *, programs: bool = False) -> Iterator[str]:
    for entry in sorted(entries(folder), key=lambda entry: entry.name):
        if entry.is_dir(follow_symlinks=False):
            if entry.name not in _WITHOUT_BINARIES and not entry.name.startswith("."):
                yield from _walk(entry.path, programs=programs)
        elif entry.is_file(follow_symlinks=False) and (
            _BINARY.search(entry.name) or (programs and os.access(entry.path, os.X_OK))
        ):
            yield entry.path


def _locate(path: str) -> list[str]:
    needed, folders = links_of(path)
    folders += [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/local/lib"]
    found = []
    for name in needed:
        if not is_vendor_library(name) and not name.startswith(OF_TORCH):
            places = (os.path.join(folder, name) for folder in folders if folder)
            found += [os.path.realpath(place) for place in places if os.path.isfile(place)][:1]
    return found
