"""A job's files, copied home while it runs and once more at its end, and what is said of them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterator, Mapping

from podguard_entrypoint import durations
from podguard_entrypoint.files.manifests import Listing, digest_of, pause_between_copies
from podguard_entrypoint.files.result_store import EARLIER, DamagedCopyError, Update
from podguard_entrypoint.files.tree import BadPathError, Progress
from podguard_entrypoint.protocol.messages import (
    ELSEWHERE,
    MOST_FROM_ELSEWHERE,
    Collected,
    summary_of,
)

from ..model.attempt import Attempt, Reason
from ..model.run import Run
from ..pods.channel import AgentError, Channel, UnreachableError
from ..pods.pod_tree import PodTree, listing_of
from ..system import trace
from ..system.clock import Timeouts
from ..system.safeguards import safeguard
from ..system.trace import passing_over
from ..system.units import counted, first_few, size
from . import checkpoints
from .context import AttemptContext, RunContext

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
            self._thread = threading.Thread(
                target=trace.carried(self._copy_until_stopped), daemon=True
            )
            self._thread.start()

    def note_checkpoint(self, obstacle: str | None, *, has_copy: bool, started_over: bool) -> None:
        """Learn how the checkpoint fared in the last copy, at home or in the bucket."""
        now, name = time.monotonic(), self._run.plan.results.checkpoint_dir
        self._blocked_since = (self._blocked_since or now) if obstacle else None
        if obstacle and now - (self._blocked_since or now) >= self._warn_after:
            fate = "goes back to the last whole copy" if has_copy else "starts over"
            text = f"After {durations.show(self._warn_after)}, --checkpoint-dir {name} still"
            text += f" {obstacle}. If the pod is lost now, the job {fate}."
            self._warn("checkpoint", text)
        if started_over:
            self._warn("started-over", _started_over(self._run))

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

    @safeguard("a copy mirrors the pod")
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
                with passing_over(_StoppedError, UnreachableError):  # the supervisor tells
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
    largest = with_sizes(listing.too_large)
    limit = f"the {size(MOST_FROM_ELSEWHERE)} that come home unasked"
    return f"more outside its folder than {limit}: {largest}"


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror} ({error.filename})" if error.filename else error.strerror
    return str(error)


_MOST_NAMED = 5


def record(context: AttemptContext, collected: Collected) -> None:
    """Note what belongs in the closing lines, with the next save."""
    run, name = context.run, context.plan.results.checkpoint_dir
    run.left_behind |= collected.left
    run.caches = dict(collected.caches)
    for text in _warnings(run, collected):
        context.warn_at_the_end(text)
    if name and context.attempt.reason is Reason.FINISHED and not collected.has_checkpoint:
        context.warn_at_the_end(f"The job left nothing in --checkpoint-dir {name}.")


def announce(context: RunContext, collected: Collected, place: str) -> None:
    for pattern in collected.missing:
        text = (
            f"--collect {pattern} matched nothing that the job wrote, so everything is collected."
        )
        context.say("unmatched", text, "warning")
    text = f"Collected {counted(collected.files, 'file')} ({size(collected.size)}) into {place}."
    if collected.is_from_elsewhere:
        text += f" What the job wrote outside its folder is in {ELSEWHERE}."
    context.say("collected", text if collected.files else "The job left no files in its folder.")
    if collected.set_aside:
        text = f"Files that a later pod began anew are kept among the results, in {EARLIER}*."
        context.say("earlier", text)
    if collected.caches:
        context.say("caches", f"Caches are not collected: {with_sizes(collected.caches)}.")


def _started_over(run: Run) -> str:
    advice = "If it resumes only when told to, name its option with --resume-args."
    if run.plan.task.resume_args:
        advice = "Check that --resume-args is what it needs to resume."
    return (
        "The job has replaced the checkpoint that it was given, without reading it. "
        f"That is kept among the results, in {EARLIER}*. {advice}"
    )


def with_sizes(sizes: Mapping[str, int]) -> str:
    named = [f"{path} ({size(count)})" for path, count in sizes.items()]
    return ", ".join(named[:_MOST_NAMED]) + (" and more" if named[_MOST_NAMED:] else "")


def _warnings(run: Run, collected: Collected) -> Iterator[str]:
    if collected.started_over:
        yield _started_over(run)
    for name in collected.changing:
        yield f"{name} was still being written after the job's end, and is copied as it then was."
    if renamed := [f"{name!r} is {held!r}" for name, held in collected.renamed]:
        yield f"Some names cannot be held there, so {first_few(renamed)}."
