"""Where the job's files will lie, and how much room and memory it has."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from typing import Mapping

from ..facts import Place, Workspace
from . import resources
from .files import hugging_face_home, read_text

_DIES_WITH_CONTAINER = ("overlay", "overlayfs", "fuse-overlayfs", "aufs", "tmpfs")
_ABSURD_FREE_SPACE = 100 << 40
_TRIAL_WRITE = 1 << 20


def read_workspace(env: Mapping[str, str], root: str = "/") -> Workspace:
    home = hugging_face_home(env)
    mounts = _mounts(root)
    shared = space_of(os.path.join(root, "dev/shm"))
    return Workspace(
        outputs=_place(os.path.abspath("."), mounts),
        cache=_place(env.get("HF_HUB_CACHE") or home, mounts),
        shared_memory=shared[0] if shared else None,
        memory=resources.host_memory(root),
        memory_limit=resources.memory_limit(root),
        accelerate=_accelerate(os.path.join(home, "accelerate", "default_config.yaml")),
    )


def space_of(folder: str) -> tuple[int, int] | None:
    """Return the size of a folder's file system, and the bytes that are free on it."""
    try:
        status = os.statvfs(folder)
    except (OSError, AttributeError):  # Windows has no statvfs
        return None
    return status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize


def try_a_write(folder: str) -> str | None:
    """Return why a write fails. A network volume over its quota still reports petabytes free."""
    path = os.path.join(folder, f".podguard-write-test-{os.getpid()}")
    try:
        with open(path, "xb") as file:
            file.write(bytes(_TRIAL_WRITE))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.strerror if error.errno not in (errno.EROFS, errno.EACCES) else None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
    return None


def _mounts(root: str) -> dict[str, str]:
    rows = (line.split() for line in read_text(os.path.join(root, "proc/mounts")).splitlines())
    return {row[1].replace("\\040", " "): row[2] for row in rows if len(row) > 2}


def _place(path: str, mounts: Mapping[str, str]) -> Place:
    folder = os.path.realpath(path)
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    holders = (point for point in mounts if f"{folder}/".startswith(point.rstrip("/") + "/"))
    kind = mounts.get(max(holders, key=len, default=""))
    space = space_of(folder)
    free = space[1] if space and space[1] < _ABSURD_FREE_SPACE else None
    return Place(path, kind in _DIES_WITH_CONTAINER, free, None if free else try_a_write(folder))


def _accelerate(path: str) -> tuple[str, int] | None:
    text = read_text(path)
    values = dict(re.findall(r"""^[\s"']*(num_\w+)["']?\s*:\s*["']?(\d+)""", text, re.M))
    if "num_processes" not in values:
        return None
    return path, int(values["num_processes"]) // max(int(values.get("num_machines", 1)), 1)
