"""Results and checkpoints, copied home while the job runs and once more when it has ended."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

from ..records.run import Attempt, Run
from .channel import AgentError, Channel, Progress, UnreachableError
from .checkpoints import last_checkpoint
from .mirror import Mirror, Synced

EARLIER = ".before-attempt-"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_FINAL_TRIES = 3


class _StoppedError(Exception):
    pass


class Copies:
    def __init__(self, run: Run, attempt: Attempt) -> None:
        channel = self._channel = Channel(run, attempt)
        self._run = run
        journal = run.folder / f"have-{attempt.number}"
        earlier = run.results_folder / f"{EARLIER}{attempt.number}"
        self._results = Mirror(channel, run.results_folder, journal, earlier)
        self._incoming = run.folder / "checkpoints" / f"incoming-{attempt.number}"
        journal = run.folder / f"have-checkpoint-{attempt.number}"
        self._checkpoint = Mirror(channel, self._incoming, journal)
        self._unsaved = True
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def keep_up(self) -> None:
        """Copy in the background: often while the job is young, later once a minute."""
        if self._thread is None:
            self._stop.clear()
            self._thread = threading.Thread(target=self._copy_until_stopped, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()
            self._thread = None

    def finish(self, progress: Progress, *, with_checkpoint: bool) -> Synced:
        self.stop()
        if with_checkpoint:
            self._copy_checkpoint(progress)
        # A restart may have wiped files from the pod of which we hold the only copy.
        undisturbed = self._channel.call("status")[0]["boots"] == 1
        for _ in range(_FINAL_TRIES):
            synced = self._results.sync("results", progress, prune=undisturbed)
            if synced and synced.whole:
                return synced
        raise AgentError("the results keep changing")

    def _copy_until_stopped(self) -> None:
        def check_stop(_done: int, _total: int) -> None:
            if self._stop.is_set():
                raise _StoppedError

        began, pause = time.monotonic(), _SHORTEST_PAUSE
        while not self._stop.wait(pause):
            # The final copy tries again, and reports what goes wrong.
            with contextlib.suppress(_StoppedError, UnreachableError, AgentError, OSError):
                self._copy_checkpoint(check_stop)
                self._results.sync("results-so-far", check_stop, prune=False)
            pause = min(max((time.monotonic() - began) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _copy_checkpoint(self, progress: Progress) -> None:
        """Only a snapshot that has arrived whole takes the place of the last, in one rename."""
        if not self._run.spec.results.checkpoint_dir:
            return
        was_unsaved, self._unsaved = self._unsaved, True
        synced = self._checkpoint.sync("checkpoint", progress, prune=True)
        if not (synced and synced.whole):
            return
        if synced.fetched or was_unsaved:
            folder, previous = self._incoming.parent, last_checkpoint(self._run)
            whole = Path(tempfile.mkdtemp(prefix="whole-", dir=folder))
            shutil.copytree(self._incoming, whole, True, copy_function=_link, dirs_exist_ok=True)
            (whole.with_suffix(".link")).symlink_to(whole.name)
            whole.with_suffix(".link").replace(folder / "last")
            if previous:
                shutil.rmtree(previous)
        self._unsaved = False


def _link(source: str, target: str) -> None:
    """The mirror replaces files and never rewrites them, so a hard link is as good as a copy."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
