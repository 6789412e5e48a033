"""Sends a job's work and its report to a bucket, during the job and after it, whoever watches."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from datetime import datetime, timezone
from typing import Any, Callable, cast

from ...files.manifests import Listing, digest_of, pause_between_copies
from ...files.result_store import Update
from ...files.tree import Entry
from ...protocol import buckets, wire
from ...protocol.buckets import BucketOrder, frames_url, log_url, patch_url, receipt_url, report_url
from ...protocol.messages import (
    BUCKET_FAILS_MARKER,
    BUCKET_WORKS_MARKER,
    AgentPhase,
    Ending,
    Status,
    summary_of,
)
from ...protocol.wire import checksum, frames
from .. import clock
from ..guest import own_folder
from ..output import Output, tell_provider
from ..sessions import LateWrites
from ..snapshots import Snapshots
from ..state import AgentState
from ..workflow import Workflow
from .transfers import UnwantedError

_ONLY_FOR_A_LIVE_POD = ("first_gate", "second_gate", "recheck", "is_rechecking", "transfer")
_TICK = 0.1
_PAUSE_FOR_THE_LOG = 10.0
_LARGEST_LOG_MEANWHILE = 16 << 20


def write_output(output: Output, size: int, folder: str) -> tuple[str, str]:
    """Write so many bytes of the output as text and as frames, and return the two paths."""
    text, framed = os.path.join(folder, "output.log"), os.path.join(folder, "output.frames")
    with open(framed, "w+b") as copy, open(text, "wb") as plain:
        while block := output.read(copy.tell())[: size - copy.tell()]:
            copy.write(block)
        copy.seek(0)
        plain.writelines(data for _, data in frames(copy))
    return text, framed


def receipt(status: Status) -> dict[str, Any]:
    fields = {k: v for k, v in wire.encode(status).items() if k not in _ONLY_FOR_A_LIVE_POD}
    return {"format": buckets.FORMAT, "status": fields}


def report(order: BucketOrder | None, status: Status) -> dict[str, Any]:
    """Complete the launcher's report as far as a pod can. The launcher replaces it later."""
    draft, conclusions = (order.report, order.conclusions) if order else ({}, {})
    code, seconds = status.exit_code, status.job_age or 0
    conclusion = conclusions.get(status.ending or "", {})
    if status.ending == Ending.FINISHED:
        message = f"The job exited with code {code}." if code else "The job succeeded."
        outcome = "failed" if code else "succeeded"
        conclusion = {"outcome": outcome, "exit_code": code, "message": message}
    cost = seconds * order.price / 3600 + status.uploaded * order.upload_price / 1e9 if order else 0
    return {
        **draft,
        **conclusion,
        "job_exit_code": code,
        "ended": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "cost_usd": round(cast(float, draft.get("cost_usd", 0)) + cost, 6),
    }


class Delivery:
    """Works in the background until it is closed. Whatever fails is tried again."""

    def __init__(
        self,
        state: AgentState,
        workflow: Workflow,
        output: Output,
        late_writes: LateWrites,
        status: Callable[[], Status],
        run: str,
    ) -> None:
        self._state = state
        self._workflow = workflow
        self._transfers = workflow.transfers
        self._output = output
        self._late_writes = late_writes
        self._status = status
        self._run = run
        self._attempt = state.attempt or 0
        self._snapshots = Snapshots(state, lambda: workflow.files, "bucket")
        self._sent = ""
        self._changing: list[str] = []
        self._tries_with_changes = 0
        self._is_closed = self._is_failing = False
        self._requests = 0
        self._copy_due = self._log_due = 0.0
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
            elif not is_over and clock.now() >= self._copy_due:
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
        began, listing = clock.now(), self._snapshots.take()
        age, update = began - (self._state.job_started or 0), Update()
        has_a_log = age >= _PAUSE_FOR_THE_LOG and self._output.size <= _LARGEST_LOG_MEANWHILE
        is_log_due = has_a_log and began >= self._log_due
        is_news = digest_of(listing) != self._sent and (listing.entries or self._sent)
        if is_news or is_log_due:
            update = self._send(listing, self._logs()[:1] if is_log_due else [], is_last=False)
            self._sent = "changed" if update.changed else digest_of(listing)
            self._log_due = clock.now() + _PAUSE_FOR_THE_LOG if is_log_due else self._log_due
            if listing.is_whole and not update.changed:
                self._transfers.show(has_checkpoint=True)
        obstacle = listing.obstacle or update.obstacle()
        self._transfers.show(obstacle=obstacle, started_over=listing.started_over)
        self._copy_due = clock.now() + pause_between_copies(age, clock.now() - began)

    def _deliver(self) -> None:
        """Send the results, the output and the report, and last the receipt."""
        state, requests, mark = self._state, self._requests, self._late_writes.mark()
        as_is = self._tries_with_changes > 1
        listing = self._workflow.files.final(any_size=True, as_is=as_is)
        update = self._send(listing, self._logs(), is_last=True)
        if update.changed:
            self._changing, self._tries_with_changes = (
                [*update.changed],
                self._tries_with_changes + 1,
            )
            return
        delivered = summary_of(listing, update, self._changing if as_is else ())
        self._tries_with_changes = 0
        status = self._status()._replace(holds_results=mark is None, delivered=delivered)
        texts = [
            (report_url(self._run), report(self._transfers.order, status)),
            (receipt_url(self._run, self._attempt), receipt(status)),
        ]
        documents = [(url, json.dumps(each, indent=2) + "\n") for url, each in texts]
        if patch := self._transfers.order and self._transfers.order.patch:
            documents.insert(0, (patch_url(self._run), patch))
        self._transfers.run("write", {"documents": documents}, self._is_wanted)
        with state.changed:
            may_have_more = self._late_writes.since(mark)
            if not (may_have_more and requests != self._requests):
                digest = digest_of(listing)
                state.update(delivered=delivered, holds_results=may_have_more, collected=digest)

    def _send(self, listing: Listing, logs: list[Entry], *, is_last: bool) -> Update:
        journal = os.path.join(own_folder(), f"sent-{checksum(self._run.encode())[:16]}")
        arguments: dict[str, Any] = {"run": self._run, "attempt": self._attempt, "journal": journal}
        arguments.update(listing=listing._asdict(), logs=logs, is_last=is_last)

        def is_wanted() -> bool:  # the last copy of a job that has succeeded needs no earlier one
            has_succeeded = self._state.phase == AgentPhase.ENDED and self._state.exit_code == 0
            return self._is_wanted() and (is_last or not has_succeeded)

        return Update(*self._transfers.run("send", arguments, is_wanted))

    def _logs(self) -> list[Entry]:
        """Return the output as text and as frames, from copies that the job cannot outgrow."""
        size = self._output.size
        urls = (log_url(self._run, self._attempt), frames_url(self._run, self._attempt))
        paths = write_output(self._output, size, own_folder())
        return [
            Entry(url[len(self._run) + 1 :], os.path.getsize(path), version=str(size), path=path)
            for url, path in zip(urls, paths)
        ]
