"""Installs a job's packages, in a process that runs in the image's Python with the job's variables.

The agent and that process share one file, which holds first the order and then the result.
"""

from __future__ import annotations

import os

from ... import storage
from ...files.local import remove_path
from ...protocol.messages import Install

OVERLAY = "~/.podguard-agent/environment"
_FILE = "install.json"
_START = """\
import sys
sys.path[:] = [sys.argv[1]] + [p for p in sys.path if p]
from podguard_entrypoint.agent.installing.installer import main
del sys.path[0]
sys.exit(main(sys.argv[2]))"""


def command(python: str, order: Install, folder: str) -> list[str]:
    """Store an order in the folder, and return the command that carries it out."""
    path = os.path.join(folder, _FILE)
    storage.save(path, order._asdict())
    root = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
    return [python, "-c", _START, root, path]


def result(folder: str) -> tuple[str, dict[str, str]]:
    """Return the Python that the job is to use, and what was installed."""
    saved = storage.load(os.path.join(folder, _FILE))
    return saved["python"], saved["installed"]


def remove_environments(working_folder: str) -> None:
    remove_overlay()
    remove_path(os.path.join(working_folder, ".venv"))


def remove_overlay() -> None:
    remove_path(os.path.expanduser(OVERLAY))
