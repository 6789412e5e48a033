"""Real file systems that are small enough to fill."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from . import parts


@contextlib.contextmanager
def small_disk(folder, megabytes):
    Path(folder).mkdir(parents=True, exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "podguard-test", folder]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs root, to mount a small disk")
    try:
        yield Path(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    """Take all the room that there is now, as another program might, and return the file."""
    path = Path(folder, "filler")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    with contextlib.suppress(OSError):
        while os.write(descriptor, bytes(1 << 20)):
            pass
    os.close(descriptor)
    return path


@contextlib.contextmanager
def memory_stick(folder):
    """A real exFAT: it ignores case, refuses `:` and `?` in names, and has no links or modes."""
    tools = [parts.program(name) for name in ("mkfs.exfat", "losetup", "mount.exfat-fuse")]
    if os.geteuid():
        pytest.skip("needs root, to mount a disk")
    Path(folder).mkdir(parents=True)
    with open(image := f"{folder}.image", "wb") as file:
        file.truncate(64 << 20)
    subprocess.run([tools[0], image], check=True, capture_output=True)
    device = subprocess.check_output([tools[1], "--find", "--show", image], text=True).strip()
    try:
        subprocess.run([tools[2], device, folder], check=True, capture_output=True)
        yield Path(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=False)
        subprocess.run([tools[1], "--detach", device], check=True)
