"""What a job has written on the container's disk, and saving that on the pod's volume."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import stat
import time

USUAL_VOLUMES = ("/workspace", "/runpod-volume")


def volumes() -> list[str]:
    """Return the folders that outlast a stop. An image's own /workspace does not."""
    named = os.environ.get("PODGUARD_VOLUME_PATH", "")
    found = (named, *filter(os.path.ismount, USUAL_VOLUMES))
    return [os.path.realpath(path) for path in found if os.path.isdir(path)]


class ContainerDisk:
    def __init__(self, pod: str) -> None:
        self._pod = pod
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._folder = "/"
        with contextlib.suppress(OSError):
            self._folder = os.getcwd()
        # Its age survives a restart for just as long as the job's files do.
        self._stamp = os.path.join(self._home, f".podguard-started-{pod}")
        self._since: float | None = None
        with contextlib.suppress(OSError):
            self._since = os.path.getmtime(self._stamp)

    def note_start(self) -> None:
        self._since = self._since or time.time() - 0.01  # files are dated by a coarser clock
        with contextlib.suppress(OSError):
            os.close(os.open(self._stamp, os.O_CREAT))
            self._since = os.path.getmtime(self._stamp)

    def results(self) -> list[str]:
        """Return the files written since the job's start, but for caches, software and logins."""
        if self._since is None:
            return []
        from ..agent import caches, places, results
        from ..files.tree import is_within

        temporary = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
        roots = [self._folder, self._home, temporary]
        if self._is_container_disk():
            roots.append("/")
        lasting = volumes()
        found = places.search(
            [root for root in roots if not any(is_within(root, each) for each in lasting)],
            apart={self._stamp, *lasting},
            caches=places.caches_among(caches.named_by(dict(os.environ)), roots),
            must_read=None,
            is_internal=lambda _, name: name == ".podguard",
        )
        return sorted(
            path
            for path, status in found.files.items()
            if status.st_ctime >= self._since
            and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode))
            and not results.is_a_login(path, self._home)
        )

    def _is_container_disk(self) -> bool:
        """Whether the first process is the pod's too. If not, other people's files may be here."""
        with contextlib.suppress(OSError), open("/proc/1/environ", "rb") as file:
            return os.getpid() == 1 or f"_ID={self._pod}\0".encode() in file.read()
        return os.getpid() == 1


def copy(paths: list[str], folder: str) -> None:
    """Give each file a verified copy, under its whole path in the folder. Raises OSError."""
    for path in paths:
        target = os.path.join(folder, path.lstrip("/"))
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.islink(target) or (os.path.islink(path) and os.path.lexists(target)):
            os.unlink(target)
        if os.path.islink(path):
            os.symlink(os.readlink(path), target)
        elif os.path.exists(path) and not _is_copied(path, target):
            _copy_file(path, target)


def _copy_file(path: str, target: str) -> None:
    with open(path, "rb") as source, open(target, "wb") as file:
        shutil.copyfileobj(source, file, 1 << 20)
        file.flush()
        os.fsync(file.fileno())
    with contextlib.suppress(OSError):  # some network volumes refuse chmod
        shutil.copystat(path, target)
    if not _is_copied(path, target):
        raise OSError(f"{path} is still being written")


def _is_copied(path: str, target: str) -> bool:
    return os.path.exists(target) and filecmp.cmp(path, target, shallow=False)
