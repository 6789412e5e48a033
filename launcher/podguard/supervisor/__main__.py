"""The detached process that drives one run or batch, whatever becomes of the terminal."""

from __future__ import annotations

import resource
import sys

from podguard_entrypoint.errors import PodguardError

from ..model.store import Store
from ..system import documents, home, processes, trace
from ..system.clock import Clock, Timeouts
from ..system.trace import passing_over
from .loop import supervise

_OPEN_FILES = 4096


def main() -> None:
    name = sys.argv[1]
    if "--standby" in sys.argv:
        _get_ready()
        sys.stdin.read()
    has, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS begins with too few for a batch
    with passing_over(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(has, _OPEN_FILES), most))
    with trace.recording(home.folder("runs", name) / trace.FILE):
        try:
            with processes.kept_awake():
                supervise(name, Clock(), Timeouts())
        except Exception as error:
            trace.note_crash(error)
            sys.exit(error.exit_code if isinstance(error, PodguardError) else 1)


def _get_ready() -> None:
    """Do what takes long only the first time, while the plan is still being made."""
    for run in Store().with_a_kept_pod():
        documents.dumps(run)


if __name__ == "__main__":
    main()
