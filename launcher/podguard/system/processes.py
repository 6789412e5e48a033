"""Processes that outlive their terminal, and keeping this machine awake for them."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from . import trace

PYTHON_MODULE = (sys.executable, "-P", "-m")


def spawn(
    module: str, *arguments: str, log: Path, stdin: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*PYTHON_MODULE, module, *arguments],
            stdin=stdin,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()  # or a notebook gathers zombies
    return process


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    """Run whichever inhibitor the system has. Each ends with this process, even after a SIGKILL."""
    commands = {
        "caffeinate": ["-i", "-w", str(os.getpid())],
        "systemd-inhibit": ["--what=idle:sleep", "--who=podguard", "--why=A run is active", "cat"],
    }
    with contextlib.ExitStack() as stack:
        for name, arguments in commands.items():
            if program := shutil.which(name):
                try:
                    process = subprocess.Popen(
                        [program, *arguments], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
                    )
                except OSError as error:
                    trace.note_error(error)
                    continue
                stack.enter_context(process)
                stack.callback(process.kill)
        yield
