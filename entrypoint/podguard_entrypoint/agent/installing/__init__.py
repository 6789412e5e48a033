"""Installs a job's packages, in a process that runs in the image's Python with the job's variables.

The agent and that process share one file, which holds first the order and then the result.
"""

from __future__ import annotations

import os

from ... import storage
from ...child import python_calling
from ...files.local import remove_path
from ...protocol.messages import Install
from .. import guest

_FILE = "install.json"


def command(python: str, order: Install, folder: str) -> list[str]:
    """Store an order in the folder, and return the command that carries it out."""
    path = os.path.join(folder, _FILE)
    storage.save(path, order._asdict())
    return python_calling("agent.installing.installer", "main", path, python=python)


def result(folder: str) -> tuple[str, dict[str, str]]:
    """Return the Python that the job is to use, and what was installed."""
    saved = storage.load(os.path.join(folder, _FILE))
    return saved["python"], saved["installed"]


def remove_environments(working_folder: str) -> None:
    remove_overlay()
    remove_path(guest.environments())
    remove_path(os.path.join(working_folder, ".venv"))


def remove_overlay() -> None:
    remove_path(overlay_folder())


def overlay_folder() -> str:
    return os.path.join(guest.own_folder(), "environment")
