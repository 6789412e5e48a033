"""The agent's answer to each of the launcher's calls."""

from __future__ import annotations

import os
import threading
from functools import singledispatchmethod
from typing import Callable

from ..files.local import PathInfo, digest_of_piece
from ..files.manifests import Listing, digest_of
from ..files.tree import Entry
from ..protocol import calls
from ..protocol.messages import (
    MAX_WAIT,
    PROJECT,
    RESTORED,
    CommandOutput,
    Digested,
    FileContents,
    Kept,
    Page,
    Received,
    Sent,
    Sizes,
    Status,
    Taken,
    Written,
    stored_name,
)
from . import baseline, clock, environment, restore, reuse, trees
from .buckets.delivery import Delivery
from .output import Output
from .places import below
from .sessions import LateWrites, Session
from .snapshots import JobFiles, Snapshots
from .state import AgentState
from .tunnels import Tunnels
from .workflow import Workflow


class Handlers:
    def __init__(self, state: AgentState, output: Output, workflow: Workflow) -> None:
        self._state = state
        self._output = output
        self._workflow = workflow
        self._listings = trees.Listings()
        self._trees = trees.Trees(state)
        self._snapshots = Snapshots(state, lambda: workflow.files, "launcher")
        self._taking = threading.Lock()
        self._tunnels = Tunnels()
        self._sessions: dict[str, Session] = {}
        self._late_writes = LateWrites(state, self._sessions)
        self._last_final: tuple[int | None, str | None] = (self._late_writes.mark(), None)
        self._delivery: Delivery | None = None

    @singledispatchmethod
    def answer(self, call: object) -> object:
        raise LookupError(f"the agent does not know {type(call).__name__}")

    @answer.register
    def _get_status(self, call: calls.GetStatus) -> Status:
        state, output, offset = self._state, self._output, call.offset

        def has_news() -> bool:
            return state.revision != call.revision or (offset is not None and output.size > offset)

        with state.changed:
            state.changed.wait_for(has_news, min(call.wait, MAX_WAIT))
            status = self._status().without_what_is_known(call.revision)
        return status if offset is None else status._replace(output=output.read(offset))

    @answer.register
    def _configure(self, call: calls.Configure) -> None:
        self._workflow.configure(call.job, call.settings, call.downloads, call.fingerprints)

    @answer.register
    def _prepare(self, call: calls.Prepare) -> None:
        self._workflow.prepare(call.install)

    @answer.register
    def _go(self, _: calls.Go) -> None:
        self._workflow.go()

    @answer.register
    def _set_lifetime(self, call: calls.SetLifetime) -> None:
        self._state.update(expires=None if call.lifetime is None else clock.now() + call.lifetime)

    @answer.register
    def _check_again(self, _: calls.CheckAgain) -> None:
        self._workflow.check_again()

    @answer.register
    def _cancel(self, call: calls.Cancel) -> None:
        self._workflow.end_early(call.ending, call.signal)

    @answer.register
    def _use_buckets(self, call: calls.UseBuckets) -> None:
        run = call.order.output
        with self._state.changed:
            self._workflow.transfers.accept(call.order)
            if run and not self._delivery:
                self._delivery = Delivery(
                    self._state, self._workflow, self._output, self._late_writes, self._status, run
                )

    @answer.register
    def _deliver(self, _: calls.Deliver) -> None:
        if self._delivery:
            self._delivery.request()

    @answer.register
    def _mark_collected(self, _: calls.MarkCollected) -> None:
        mark, digest = self._last_final
        self._state.update(holds_results=self._late_writes.since(mark), collected=digest)

    @answer.register
    def _keep(self, call: calls.Keep) -> Kept:
        if not self._state.delivered:
            self._mark_collected(calls.MarkCollected())
        obstacle = reuse.keep(self._state, call.seconds)
        return Kept(obstacle, is_entered=self._state.holds_results)

    @answer.register
    def _take(self, call: calls.Take) -> Taken:
        state, workflow = self._state, self._workflow
        with self._taking:
            if not reuse.hand_over(state, self._output, call.run):
                return Taken(is_taken=False)
            if self._delivery:
                self._delivery.close()
            self._delivery = None
            workflow.transfers.forget()
            workflow.files.forget()
            workflow.files = JobFiles(state)
            self._set_lifetime(calls.SetLifetime(call.lifetime))
            cleared = reuse.clear(state, call.setup, call.cache)
        commands = sum(each.is_running for each in self._sessions.values())
        return Taken(True, cleared, has_setup=bool(state.last_setup), commands=commands)

    @answer.register
    def _dismiss(self, _: calls.Dismiss) -> None:
        self._state.update(dismissed=True)

    @answer.register
    def _list_files(self, call: calls.ListFiles) -> Page:
        makers: dict[str, Callable[[], Listing]] = {
            "tree": lambda: self._list_a_tree(call.path),
            "path": lambda: trees.contents_of(call.path, as_is=call.as_is),
            "results-so-far": self._snapshots.take,
            "results": lambda: self._list_the_results(call.any_size, call.as_is),
            "moved-to-volume": self._move_to_volume,
        }
        is_of_the_job = call.what not in ("tree", "path")
        make = makers[call.what]
        return self._listings.page(call.token, call.start, make, is_of_the_job=is_of_the_job)

    @answer.register
    def _describe(self, call: calls.Describe) -> PathInfo:
        self._late_writes.prepare()
        return PathInfo.of(call.path, self._state.job_folder)

    @answer.register
    def _read(self, call: calls.Read) -> FileContents:
        return trees.read(call.pieces)

    @answer.register
    def _digest(self, call: calls.Digest) -> Digested:
        return Digested(digest_of_piece(*call.piece))

    @answer.register
    def _arrived(self, call: calls.Arrived) -> Sizes:
        return Sizes([*map(self._trees[call.tree].arrived, call.entries)])

    @answer.register
    def _write(self, call: calls.Write) -> Written:
        is_taken = self._trees.write(call.tree, call.pieces, call.data, is_packed=call.is_packed)
        if call.tree.startswith("/"):
            self._late_writes.expect()  # as for a command, only after the write
        return Written(is_taken)

    @answer.register
    def _remove(self, call: calls.Remove) -> None:
        self._trees[call.tree].remove(call.names)

    @answer.register
    def _exec_start(self, call: calls.ExecStart) -> None:
        state, wanted = self._state, call.job
        if call.session in self._sessions:
            return
        self._late_writes.prepare()
        if state.kept_until:
            wanted = wanted._replace(env={**self._workflow.variables, **wanted.env})
        self._sessions[call.session] = Session(
            wanted.command,
            environment.for_job(wanted, state),
            next(filter(os.path.isdir, (state.working_folder, state.job_folder)), state.run_folder),
            os.path.join(state.folder, f"exec-{len(self._sessions)}"),
            interactive=call.interactive,
            terminal=call.terminal,
        )
        self._late_writes.expect()  # only now, or a listing in between would pass for the last

    @answer.register
    def _exec_read(self, call: calls.ExecRead) -> CommandOutput:
        return self._sessions[call.session].read(call.offset)

    @answer.register
    def _exec_write(self, call: calls.ExecWrite) -> None:
        self._sessions[call.session].write(call.offset, call.data)

    @answer.register
    def _exec_signal(self, call: calls.ExecSignal) -> None:
        self._sessions[call.session].process.signal(call.signal)

    @answer.register
    def _exec_resize(self, call: calls.ExecResize) -> None:
        self._sessions[call.session].process.resize(call.terminal)

    @answer.register
    def _tunnel_open(self, call: calls.TunnelOpen) -> None:
        self._tunnels.open(call.tunnel, call.port)

    @answer.register
    def _tunnel_read(self, call: calls.TunnelRead) -> Received:
        data, has_ended = self._tunnels[call.tunnel].read(call.offset)
        return Received(has_ended, data)

    @answer.register
    def _tunnel_write(self, call: calls.TunnelWrite) -> Sent:
        return Sent(self._tunnels[call.tunnel].write(call.offset, call.data))

    @answer.register
    def _tunnel_close(self, call: calls.TunnelClose) -> None:
        self._tunnels.close(call.tunnel)

    def _list_a_tree(self, tree: str) -> Listing:
        """Return the versions that a tree has, with those that it has no need of."""
        state, opened = self._state, self._trees.renew(tree)
        versions = {name: entry.version for name, entry in opened.list().items()}
        if tree == PROJECT:  # what a setup that still holds has made of a file stays
            versions = {**dict.fromkeys(opened.names(), ""), **versions}
            names = (below(path, state.job_folder) for path in reuse.written_by_setup(state))
            versions.update((n, opened.version_given(n)) for n in names if n in versions)
        elif tree == RESTORED and (manifest := restore.manifest_of(state)):
            lacking = {entry.version for entry in restore.wanted(state, manifest)}
            there = {entry.version for entry in manifest.entries} - lacking
            versions.update((stored_name(version), version) for version in there)
        return Listing([Entry(name, version=version) for name, version in versions.items()])

    def _list_the_results(self, any_size: bool, as_is: bool) -> Listing:
        mark = self._late_writes.mark()
        listing = self._workflow.files.final(any_size=any_size, as_is=as_is)
        self._last_final = (mark, digest_of(listing))
        return listing

    def _move_to_volume(self) -> Listing:
        if baseline.exists(self._state):
            self._workflow.files.move_to_volume()
        return Listing()

    def _status(self) -> Status:
        state, transfers = self._state, self._workflow.transfers
        state.count_traffic()
        return Status(
            revision=state.revision,
            phase=state.phase,
            boots=state.boots,
            ending=state.ending,
            exit_code=state.exit_code,
            holds_results=state.holds_results,
            has_run_here=baseline.exists(state),
            sessions=sum(each.is_open for each in list(self._sessions.values())),
            output_size=self._output.size,
            clock=clock.now(),
            job_age=_age(state.job_started),
            stop_age=_age(state.stopped),
            downloaded=state.downloaded,
            uploaded=state.uploaded,
            first_gate=state.first_gate,
            second_gate=state.second_gate,
            recheck=state.recheck,
            is_rechecking=state.is_rechecking,
            failure=state.failure,
            disk_full=state.disk_full,
            out_of_memory=state.out_of_memory,
            left_running=state.left_running,
            installed=state.installed,
            usage=state.usage,
            transfer=transfers.status() if transfers.order else None,
            delivered=state.delivered,
        )


def _age(moment: float | None) -> float | None:
    return clock.now() - moment if moment else None
