"""Lists files with a version each, so that both sides can tell what has changed."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
from typing import Iterator, NamedTuple

from ..probes.files import read_text

CACHES = frozenset(
    {"__pycache__", ".cache", ".git", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".triton"}
    | {".ipynb_checkpoints", "node_modules"}
)


class Entry(NamedTuple):
    name: str
    """Where the launcher puts it, relative to its folder."""
    path: str
    size: int
    version: str
    mode: int
    link: str | None = None

    @property
    def modified(self) -> float:
        return int(self.version.split("-", 1)[1]) / 1e9


def is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def version_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def walk(path: str, name: str = "", *, skip_caches: bool = False) -> Iterator[Entry]:
    """Yield the files at or under `path`, which is followed even if it is a link."""
    top = os.path.realpath(path)
    seen = {top}

    def visit(path: str, name: str) -> Iterator[Entry]:
        real = os.path.realpath(path) if os.path.islink(path) else path
        if real != path and real.startswith(top + os.sep):
            yield Entry(name, path, 0, real, 0, os.path.relpath(real, os.path.dirname(path)))
        elif os.path.isdir(real) and (real == path or real not in seen):
            seen.add(real)
            if real != path and skip_caches:
                return  # it may lead to a whole data set; --collect can name it
            for child in _children(real):
                may_be_folder = child.is_symlink() or child.is_dir()
                is_cache = child.name in CACHES or (may_be_folder and is_environment(child.path))
                if not (skip_caches and is_cache):
                    yield from visit(child.path, f"{name}/{child.name}" if name else child.name)
        else:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(real)  # a loop of links resolves to a link
                if stat.S_ISREG(status.st_mode):
                    yield Entry(name, real, status.st_size, version_of(status), status.st_mode)

    return visit(top, name)


def _children(folder: str) -> list[os.DirEntry[str]]:
    """A folder that cannot be read must not pass for an empty one."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as found:
        return list(found)
    return []


def being_written() -> set[str]:
    """Return the files that some process has open for writing, as far as /proc shows."""
    paths = set()
    for descriptor in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError, IndexError, ValueError):
            path = os.readlink(descriptor)
            if path.startswith("/") and not path.startswith("/dev/"):
                info = read_text(descriptor.replace("/fd/", "/fdinfo/"))
                if int(info.split("flags:")[1].split()[0], 8) & os.O_ACCMODE:
                    paths.add(path)
    return paths
