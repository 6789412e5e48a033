"""File locks, which the kernel releases however their holder dies."""

from __future__ import annotations

import contextlib
import fcntl
import time
import weakref
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Wait for the lock."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def held_if_free(path: Path) -> Iterator[bool]:
    """Yield whether the lock was had. A few tries outlast anyone who is only in `is_held`."""
    with path.open("a") as file:
        for _ in range(10):
            if mine := _try(file.fileno(), fcntl.LOCK_EX):
                break
            time.sleep(0.02)
        yield mine


def is_held(path: Path) -> bool:
    with path.open("a") as file:
        return not _try(file.fileno(), fcntl.LOCK_SH)


def share_with(owner: object, path: Path) -> None:
    """Hold the lock, beside any others who share it, for as long as an object lives."""
    file = path.open("a")
    weakref.finalize(owner, file.close)
    fcntl.flock(file, fcntl.LOCK_SH)


def is_shared(path: Path) -> bool:
    with path.open("a") as file:
        return not _try(file.fileno(), fcntl.LOCK_EX)


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
