"""The transfer library in the pod, in a folder that the job's Python does not search."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from typing import Any

from ...child import Send
from ...protocol.buckets import BucketOrder
from ...protocol.messages import LIBRARY
from ..guest import own_folder
from ..state import AgentState

ACCESS = "PODGUARD_POD_ACCESS"
"""The variable that gives the child its keys. Its arguments would show in a list of processes."""
_FROM_AN_INDEX = "s3transfer>=0.11.2"
_PIP_TIMEOUT = 600


class NoLibraryError(Exception):
    pass


def provide(order: BucketOrder, state: AgentState) -> str:
    """Return the folder that holds the library.

    That is the launcher's own copy, which needs neither pip nor an index. Only a Python that is
    too old for it gets an earlier release, from pip.
    """
    folder = os.path.join(own_folder(), order.library)
    if not os.path.isdir(folder):
        partial = f"{folder}.new"
        shutil.rmtree(partial, ignore_errors=True)
        if sys.version_info >= tuple(order.oldest_python):
            shutil.unpack_archive(state.tree(LIBRARY).path_of(order.library), partial, "gztar")
        else:
            _install(partial)
        os.rename(partial, folder)
    return folder


def work(order: dict[str, Any], send: Send) -> None:
    """Be the child: put the library before the image's packages, and do a task."""
    sys.path.insert(0, order.pop("library"))
    from . import tasks

    tasks.run(**order, access=os.environ.pop(ACCESS), send=send)


def _install(folder: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "-q", "--target", folder, _FROM_AN_INDEX]
    try:
        subprocess.run(command, cwd="/", capture_output=True, check=True, timeout=_PIP_TIMEOUT)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        last = (error.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
        raise NoLibraryError(f"pip cannot install s3transfer for this Python: {last}") from None
