"""Keeps this machine from falling asleep. A closed lid still puts it to sleep."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import subprocess
from collections.abc import Iterator

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Run whichever inhibitor the system has. Each ends with this process, even after a SIGKILL."""
    commands = {
        "caffeinate": ["-i", "-w", str(os.getpid())],
        "systemd-inhibit": ["--what=idle:sleep", "--who=podguard", "--why=A run is active", "cat"],
    }
    with contextlib.ExitStack() as stack:
        for name, arguments in commands.items():
            if program := shutil.which(name):
                try:
                    process = subprocess.Popen([program, *arguments], stdin=subprocess.PIPE)
                except OSError as error:
                    _log.info("may-sleep %s", error)
                    continue
                stack.enter_context(process)
                stack.callback(process.kill)
        yield
