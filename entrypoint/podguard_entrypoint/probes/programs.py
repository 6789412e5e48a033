"""The GPU code of a native program, and of the shared libraries that it links to."""

from __future__ import annotations

import os
import re

from ..binaries import read_library
from ..binaries.sections import read_links
from ..binaries.source import Source
from ..errors import UnreadableBinaryError
from ..facts import Library
from .extensions import is_vendor_library

_MAX_FILES = 256


def read_program(program: str) -> tuple[Library, ...]:
    queue = [os.path.realpath(program)]
    majors = []
    for path in queue:
        needed, folders = _wanted_by(path)
        majors += re.findall(r"libcu(?:dart|blas)\.so\.(\d+)", " ".join(needed))
        if len(queue) < _MAX_FILES:
            queue += [linked for linked in _locate(path, needed, folders) if linked not in queue]
    cuda = (max(map(int, majors)), 0) if majors else ()
    libraries = (library for library in map(read_library, queue) if library)
    name = os.path.basename(program)
    return tuple(lib._replace(package=name, names=(program,), cuda=cuda) for lib in libraries)


def _wanted_by(path: str) -> tuple[list[str], list[str]]:
    try:
        with open(path, "rb") as file:
            return read_links(Source(file, file.seek(0, 2)))
    except (OSError, UnreadableBinaryError):
        return [], []


def _locate(path: str, needed: list[str], folders: list[str]) -> list[str]:
    here = os.path.dirname(path)
    folders = [folder.replace("${ORIGIN}", here).replace("$ORIGIN", here) for folder in folders]
    folders += [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), here, "/usr/local/lib"]
    found = []
    for name in needed:
        if not is_vendor_library(name) and not name.startswith(("libtorch", "libc10")):
            places = (os.path.join(folder, name) for folder in folders if folder)
            found += [os.path.realpath(place) for place in places if os.path.isfile(place)][:1]
    return found
