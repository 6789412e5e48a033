"""The detached process that drives one run or batch, whatever becomes of the terminal."""

from __future__ import annotations

import contextlib
import logging
import resource
import sys
import threading

from podguard_entrypoint.errors import PodguardError

from . import sim
from .plumbing import awake, documents
from .plumbing.clock import Clock, Timeouts
from .records.run import RunState
from .records.store import Store
from .runs.supervisor import supervise

_OPEN_FILES = 4096


def main() -> None:
    logging.raiseExceptions = False  # the log's disk may be full
    logging.basicConfig(format="%(asctime)s %(threadName)s %(message)s")
    logging.getLogger("podguard").setLevel(logging.INFO)  # a library's lines may hold keys
    threading.main_thread().name = sys.argv[1]
    sim.plug_in()
    if "--standby" in sys.argv:
        for run in Store().with_a_kept_pod():  # converting takes longest the first time
            documents.dumps(run)
        sys.stdin.read()
    try:
        with awake.held():
            _supervise(sys.argv[1])
    except PodguardError as error:
        logging.error("ended %s", error)
        sys.exit(error.exit_code)


def _supervise(name: str) -> None:
    """Drive a run, or the whole batch that is named or that it belongs to."""
    store = Store()
    run = store.get(name)
    batch = store.batch(run.batch if run else name)
    if batch is None or (run and batch.state is RunState.ENDED):
        return supervise(name, Clock(), Timeouts())
    from .batches.supervisor import supervise_batch  # which most runs do not need

    has, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS begins with 256
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(has, _OPEN_FILES), most))
    return supervise_batch(batch.id, Clock(), Timeouts())


if __name__ == "__main__":
    main()
