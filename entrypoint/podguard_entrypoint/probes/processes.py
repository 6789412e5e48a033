"""The other processes in this container, as far as /proc shows them."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable, Iterator

from .files import entries, read_text

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")


def running() -> list[int]:
    return [int(entry.name) for entry in entries("/proc") if entry.name.isdigit()]


def variables_of(pid: int) -> list[str]:
    """Return the NAME=VALUE words that a process started with. One that has ended has none."""
    return read_text(f"/proc/{pid}/environ").split("\0")


def command_of(pid: int) -> str:
    return " ".join(read_text(f"/proc/{pid}/cmdline", 1000).replace("\0", " ").split())


def being_written() -> dict[str, bool]:
    """Return the files that some process has open for writing, and whether only to append."""
    paths: dict[str, bool] = {}
    for path, details in open_files(running()):
        if path.startswith("/") and not path.startswith("/dev/"):
            with contextlib.suppress(IndexError, ValueError):
                flags = int(read_text(details).split("flags:")[1].split()[0], 8)
                if flags & os.O_ACCMODE:
                    paths[path] = paths.get(path, True) and bool(flags & os.O_APPEND)
    return paths


def any_uses_a_gpu(pids: Iterable[int]) -> bool:
    return any(path.startswith(_GPU_DEVICES) for path, _ in open_files(pids))


def open_files(pids: Iterable[int]) -> Iterator[tuple[str, str]]:
    """Yield each open file, and the file that tells how it was opened."""
    for pid in pids:
        for descriptor in entries(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(descriptor.path), f"/proc/{pid}/fdinfo/{descriptor.name}"
