"""Sends a job's work to a bucket while it runs and once it has ended, whoever watches."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any, Callable

from .. import clock, results
from ..checkpoints import state_files
from ..late_writes import LateWrites
from ..listing import Entry, walk
from ..output import Output
from ..protocol import BUCKET_FAILS_MARKER, BUCKET_WORKS_MARKER, AgentPhase, Ending, Status
from ..result_lists import ResultLists
from ..state import AgentState
from ..system_log import tell_provider
from . import documents, layout
from .sending import Sender, without_links
from .transfers import Transfers, UnwantedError

_TICK = 0.1
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_PAUSE_FOR_RESULTS = 10.0
_LARGEST_LOG_MEANWHILE = 16 << 20


class Delivery:
    """Works in the background until it is closed. Whatever fails is tried again."""

    def __init__(
        self,
        state: AgentState,
        transfers: Transfers,
        output: Output,
        late_writes: LateWrites,
        status: Callable[[], Status],
        run: str,
    ) -> None:
        self._state = state
        self._transfers = transfers
        self._output = output
        self._late_writes = late_writes
        self._status = status
        self._run = run
        self._attempt = state.attempt or 0
        self._lists = ResultLists(state, "snapshot-for-the-bucket")
        self._sender = Sender(transfers, run, self._attempt, self._is_wanted)
        self._is_closed = self._is_failing = False
        self._requests = 0
        self._checkpoint_due = self._results_due = 0.0
        threading.Thread(target=self._work, daemon=True).start()

    def request(self) -> None:
        """Deliver what there is now, even if the job cannot be killed or `exec` still runs."""
        with self._state.changed:
            self._requests += 1
            if self._state.holds_results:
                self._state.update(delivered=None)

    def close(self) -> None:
        self._is_closed = True

    def _is_wanted(self) -> bool:
        return self._state.holds_results and not self._is_closed

    def _work(self) -> None:
        state = self._state
        while not self._is_closed:
            time.sleep(_TICK)
            is_over = state.phase == AgentPhase.ENDED or self._requests
            if not self._is_wanted():
                continue
            if is_over and not (state.delivered and self._late_writes.are_under_way):
                self._try("results", self._deliver)
            elif not is_over and clock.now() >= self._checkpoint_due:
                self._try("results so far", self._keep_up)

    def _try(self, what: str, work: Callable[[], None]) -> None:
        self._transfers.begin(what)
        try:
            with contextlib.suppress(UnwantedError):
                work()
            self._transfers.settle()
        except Exception as error:  # the launcher shows it, and has the results come home
            self._transfers.pause_after(error)
        has_a_problem = self._transfers.status().problem is not None
        is_failing = has_a_problem and (self._is_failing or self._transfers.has_stalled)
        if is_failing != self._is_failing and not self._is_closed:
            self._is_failing = is_failing
            tell_provider(BUCKET_FAILS_MARKER if is_failing else BUCKET_WORKS_MARKER)

    def _keep_up(self) -> None:
        """Send the checkpoint often while the job is young, and later once a minute."""
        age = clock.now() - (self._state.job_started or 0)
        pause = min(max(age / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._send_checkpoint()
        if clock.now() >= self._results_due and age >= _PAUSE_FOR_RESULTS:
            files, notes = self._lists.so_far()
            logs = self._logs()[:1] if self._output.size <= _LARGEST_LOG_MEANWHILE else []
            self._sender.send_results([*(files or ()), *logs], unlisted=notes.unsettled or ())
            self._results_due = clock.now() + max(pause, _PAUSE_FOR_RESULTS)
        self._checkpoint_due = clock.now() + pause

    def _send_checkpoint(self) -> None:
        snapshot, notes = self._lists.checkpoint()
        self._transfers.show(obstacle=notes.obstacle)
        if snapshot:
            self._sender.send_checkpoint(
                snapshot, self._next_number, lambda: self._is_wanted() and not self._has_succeeded()
            )

    def _deliver(self) -> None:
        """Send the checkpoint, the results, the output and the report, and last the receipt."""
        state, requests, mark = self._state, self._requests, self._late_writes.mark()
        if not self._has_succeeded():
            self._send_checkpoint()
        files, notes = self._lists.final(any_size=False)
        if notes.only_results_left:
            files, notes = self._lists.final(any_size=True)
        files = files or []
        objects = without_links(files)
        delivered = {
            "files": len(objects),
            "bytes": sum(entry.size for entry in objects),
            "links": sorted({entry.name for entry in files} - {entry.name for entry in objects}),
            "renamed": [layout.key_of(e.name) for e in objects if layout.key_of(e.name) != e.name],
            "hints": documents.hints(state, objects),
            "notes": notes._asdict(),
        }
        status = self._status()._replace(holds_results=mark is None, delivered=delivered)
        texts = [
            (layout.report(self._run), documents.report(self._transfers.order, status)),
            (layout.receipt(self._run, self._attempt), documents.receipt(status)),
        ]
        changed = self._sender.send_results(
            [*files, *self._logs()],
            unlisted=None,
            manifest=self._last_manifest(files),
            documents=[(url, json.dumps(each, indent=2) + "\n") for url, each in texts],
        )
        for path in changed:
            self._lists.note_change(path)
        with state.changed:
            may_have_more = self._late_writes.since(mark)
            if not (changed or (may_have_more and requests != self._requests)):
                state.update(delivered=delivered, holds_results=may_have_more)

    def _last_manifest(self, files: list[Entry]) -> dict[str, Any] | None:
        """Return a manifest of the checkpoint among the results, if the job has succeeded."""
        folder = results.checkpoint_folder(self._state)
        if not (folder and self._has_succeeded() and state_files(checkpoint := walk(folder))):
            return None
        return self._sender.manifest_among(files, checkpoint, self._next_number())

    def _has_succeeded(self) -> bool:
        return self._state.ending == Ending.FINISHED and not self._state.exit_code

    def _next_number(self) -> int:
        self._state.update(checkpoints_sent=self._state.checkpoints_sent + 1)
        return self._state.checkpoints_sent

    def _logs(self) -> list[Entry]:
        """Return the output as text and as frames, from copies that the job cannot outgrow."""
        folder, size = os.path.expanduser("~/.podguard-agent"), self._output.size
        urls = (layout.log(self._run, self._attempt), layout.frames(self._run, self._attempt))
        paths = documents.write_output(self._output, size, folder)
        return [
            Entry(url[len(self._run) + 1 :], path, os.path.getsize(path), str(size), 0, expected="")
            for url, path in zip(urls, paths)
        ]
