"""A job's files, copied home while it runs and once more when it has ended."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Iterator

from podguard_entrypoint import durations
from podguard_entrypoint.agent.protocol import MOST_FROM_ELSEWHERE, Collected, summary_of
from podguard_entrypoint.agent.snapshots import digest_of, pause_between_copies
from podguard_entrypoint.files.manifests import Listing
from podguard_entrypoint.files.result_store import DamagedCopyError, Update
from podguard_entrypoint.files.tree import BadPathError, Progress

from ..agent_client.channel import AgentError, Channel, UnreachableError
from ..agent_client.pod_tree import PodTree, listing_of
from ..plumbing.clock import Timeouts
from ..plumbing.units import size
from ..records.attempt import Attempt
from ..records.run import Run
from . import checkpoints, result_notes

FAILURES = (AgentError, OSError, BadPathError, DamagedCopyError)
TOO_LARGE = "results-too-large"
_TRIES_WHILE_FILES_CHANGE, _FINAL_TRIES = 2, 6


class _StoppedError(Exception):
    pass


class Copies:
    def __init__(self, run: Run, attempt: Attempt, timeouts: Timeouts) -> None:
        self._run = run
        self._attempt = attempt.number
        self._channel = Channel(attempt.lease, run.agent_path)
        self._store = checkpoints.store_of(run)
        self._warn_after = timeouts.checkpoint
        self._copied = ""
        self._has_checkpoint = False
        self._blocked_since: float | None = None
        self._warnings: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._warned_of: set[str] = set()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def keep_up(self) -> None:
        """Copy in the background."""
        if self._thread is None:
            self._stop.clear()
            self._thread = threading.Thread(target=self._copy_until_stopped, daemon=True)
            self._thread.start()

    def note_checkpoint(self, obstacle: str | None, *, has_copy: bool, started_over: bool) -> None:
        """Learn how the checkpoint fared in the last copy, at home or in the bucket."""
        now, name = time.monotonic(), self._run.spec.results.checkpoint_dir
        self._blocked_since = (self._blocked_since or now) if obstacle else None
        if obstacle and now - (self._blocked_since or now) >= self._warn_after:
            fate = "goes back to the last whole copy" if has_copy else "starts over"
            text = f"After {durations.show(self._warn_after)}, --checkpoint-dir {name} still"
            text += f" {obstacle}. If the pod is lost now, the job {fate}."
            self._warn(obstacle.partition(", because")[0], text)
        if started_over:
            self._warn("started-over", result_notes.started_over(self._run))

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Yield the subject and text of what has gone wrong since the last call."""
        while not self._warnings.empty():
            yield self._warnings.get()

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()
            self._thread = None

    def finish(self, progress: Progress, *, any_size: bool) -> tuple[Listing, Collected]:
        """Make the results at home equal to the pod's."""
        changing: list[str] = []
        for number in range(_FINAL_TRIES):
            as_is = number >= _TRIES_WHILE_FILES_CHANGE
            listing = listing_of(self._channel, "results", progress, any_size=any_size, as_is=as_is)
            update = self._update(listing, progress, is_last=True)
            if not update.changed:
                return listing, summary_of(listing, update, changing if as_is else ())
            changing = [*update.changed]
        raise AgentError("the results keep changing")

    def _update(self, listing: Listing, progress: Progress, *, is_last: bool) -> Update:
        if not (listing.entries or self._run.results_folder.exists()):
            return Update()
        pod = PodTree(self._channel)
        update = self._store.update(listing, self._attempt, progress, source=pod, is_last=is_last)
        self._store.tree.clear_scratch()
        return update

    def _copy_until_stopped(self) -> None:
        began, took = time.monotonic(), 0.0
        while not self._stop.wait(pause_between_copies(time.monotonic() - began, took)):
            try:
                with contextlib.suppress(_StoppedError, UnreachableError):  # the supervisor tells
                    took = self._copy()
            except FAILURES as error:
                text = f"The results cannot be copied home while the job runs: {describe(error)}."
                self._warn("results", f"{text} podguard keeps trying.")

    def _copy(self) -> float:
        """Copy the job's files as they are now, and return how long that took."""

        def check_stop(_done: int, _total: int) -> None:
            if self._stop.is_set():
                raise _StoppedError

        began = time.monotonic()
        listing, update = listing_of(self._channel, "results-so-far", check_stop), Update()
        if listing.too_large:
            text = f"The job has written {too_large(listing)}. When it ends, the pod is stopped"
            self._warn(TOO_LARGE, f"{text} with them; --collect or --cache avoids that.")
        if digest_of(listing) != self._copied:
            self._copied = ""
            if not (update := self._update(listing, check_stop, is_last=False)).changed:
                self._copied = digest_of(listing)
            self._has_checkpoint = any(each.is_whole for each in self._store.manifests())
        has_copy, started_over = self._has_checkpoint, listing.started_over
        self.note_checkpoint(
            listing.obstacle or update.obstacle(), has_copy=has_copy, started_over=started_over
        )
        return time.monotonic() - began

    def _warn(self, subject: str, text: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            self._warnings.put((subject, text))


def too_large(listing: Listing) -> str:
    largest = result_notes.with_sizes(listing.too_large)
    limit = f"the {size(MOST_FROM_ELSEWHERE)} that come home unasked"
    return f"more outside its folder than {limit}: {largest}"


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror} ({error.filename})" if error.filename else error.strerror
    return str(error)
