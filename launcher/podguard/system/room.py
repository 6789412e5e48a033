"""Room on the user's disks. Without a little of it, the store cannot record that a pod ended."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path

from .trace import passing_over
from .units import size

_LEFT_FREE = 4_000_000
_RESERVE = 2_000_000


def require(folder: Path, needed: int) -> None:
    """Raise OSError unless so many bytes can be written there, with a little to spare."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free - needed < _LEFT_FREE:
        problem = f"the disk is full: {size(needed + _LEFT_FREE)} needed, {size(free)} free"
        raise OSError(errno.ENOSPC, problem, str(folder))


def reserve(folder: Path) -> None:
    """Set room aside for the day that another program fills the disk."""
    path = folder / "reserve"
    if not path.exists() or path.stat().st_size < _RESERVE:
        require(folder, _RESERVE)
        path.write_bytes(os.urandom(_RESERVE))  # zeros might take no room


def release(folder: Path) -> bool:
    """Give the reserve up, and return whether there was one."""
    with passing_over(OSError):
        (folder / "reserve").unlink()
        return True
    return False
