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
    CHANGES,
    MAX_WAIT,
    PROJECT,
    RESTORED,
    Accepted,
    AgentPhase,
    CommandOutput,
    Digested,
    Ending,
    FileContents,
    JobOrder,
    Kept,
    Merged,
    Page,
    Received,
    Sent,
    Sizes,
    SshHost,
    Status,
    Taken,
    Tried,
    Written,
    stored_name,
)
from . import baseline, changes, clock, content, environment, restore, reuse, trees
from .buckets.delivery import Delivery
from .output import Output
from .places import below
from .sessions import ExecSession, LateWrites
from .snapshots import JobFiles, Snapshots
from .ssh.server import SshServer
from .state import AgentState
from .tunnels import Tunnel, Tunnels, to_port
from .workflow import Workflow


class Handlers:
    def __init__(self, state: AgentState, output: Output, workflow: Workflow) -> None:
        self._state = state
        self._output = output
        self._workflow = workflow
        self._listings = trees.Listings()
        self._trees = trees.Trees(state)
        self._snapshots = Snapshots(state, lambda: workflow.files, "launcher")
        self._taking, self._starting = threading.Lock(), threading.Lock()
        self._tunnels = Tunnels()
        self._ssh = SshServer(state)
        self._sessions = workflow.sessions
        self._commands: dict[str, ExecSession] = {}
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
    def _try_the_gate(self, call: calls.TryTheGate) -> Tried:
        return Tried(self._workflow.try_the_gate(call.job))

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
    def _set_limits(self, call: calls.SetLimits) -> Accepted:
        state = self._state
        with state.changed:
            if state.phase != AgentPhase.ENDED and state.ending:
                return Accepted(is_in_time=False)
            state.set_lifetime(call.lifetime)
            if state.settings:
                settings = state.settings._replace(timeout=call.timeout)
                state.update(settings=settings._replace(keep_on_failure=call.keep_on_failure))
            return Accepted(is_in_time=state.ending not in (Ending.TIMEOUT, Ending.BUDGET))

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
    def _keep_longer(self, call: calls.KeepLonger) -> Accepted:
        return Accepted(reuse.keep_longer(self._state, call.seconds, call.lifetime))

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
            state.set_lifetime(call.lifetime)
            cleared = reuse.clear(state, call.setup, call.cache, wants_results=call.wants_results)
        return Taken(True, cleared, bool(state.last_setup), commands=self._sessions.running)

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
            "supplied": self._supply,
            "stored": lambda: Listing(missing=content.store(self._state)),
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
        self._sessions.note_use()
        if call.tree.startswith("/"):
            self._late_writes.expect()  # as for a command, only after the write
        return Written(is_taken)

    @answer.register
    def _remove(self, call: calls.Remove) -> None:
        self._trees[call.tree].remove(call.names)

    @answer.register
    def _merge_changes(self, call: calls.MergeChanges) -> Merged:
        self._sessions.note_use()
        with self._taking:
            if self._state.phase != AgentPhase.RUNNING or self._state.ending:
                raise LookupError("the pod is not open")
            return Merged(changes.merge(self._state, call.removed))

    @answer.register
    def _exec_start(self, call: calls.ExecStart) -> None:
        with self._starting:  # a call that is repeated may overtake the first
            if call.session not in self._commands:
                self._start_command(call)

    def _start_command(self, call: calls.ExecStart) -> None:
        state = self._state
        self._late_writes.prepare()
        self._commands[call.session] = command = ExecSession(
            call.job.command,
            self._variables_of_a_session(call.job),
            state.folder_for_sessions,
            os.path.join(state.folder, f"exec-{len(self._commands)}"),
            interactive=call.interactive,
            terminal=call.terminal,
            mark=self._sessions.mark,
        )
        self._sessions.add(command)
        self._late_writes.expect()  # only now, or a listing in between would pass for the last

    @answer.register
    def _exec_read(self, call: calls.ExecRead) -> CommandOutput:
        return self._commands[call.session].read(call.offset)

    @answer.register
    def _exec_write(self, call: calls.ExecWrite) -> None:
        self._commands[call.session].write(call.offset, call.data)

    @answer.register
    def _exec_signal(self, call: calls.ExecSignal) -> None:
        self._commands[call.session].process.signal(call.signal)

    @answer.register
    def _exec_resize(self, call: calls.ExecResize) -> None:
        self._commands[call.session].process.resize(call.terminal)

    @answer.register
    def _ssh_prepare(self, call: calls.SshPrepare) -> SshHost:
        return self._ssh.prepare(call.public_key)

    @answer.register
    def _ssh_open(self, call: calls.SshOpen) -> None:
        def connect() -> Tunnel:
            self._late_writes.prepare()
            self._sessions.add(session := self._ssh.connect(self._variables_of_a_session(call.job)))
            self._late_writes.expect()
            return session

        self._tunnels.open(call.tunnel, connect)

    @answer.register
    def _tunnel_open(self, call: calls.TunnelOpen) -> None:
        self._tunnels.open(call.tunnel, lambda: to_port(call.port))

    @answer.register
    def _tunnel_read(self, call: calls.TunnelRead) -> Received:
        return self._tunnels[call.tunnel].read(call.number, call.confirmed)

    @answer.register
    def _tunnel_write(self, call: calls.TunnelWrite) -> Sent:
        return Sent(self._tunnels[call.tunnel].write(call.offset, call.data))

    @answer.register
    def _tunnel_close(self, call: calls.TunnelClose) -> None:
        self._tunnels.close(call.tunnel)

    def _variables_of_a_session(self, job: JobOrder) -> dict[str, str]:
        state = self._state
        own = self._workflow.variables if state.kept_until else {}
        cures = state.second_gate.variables if state.second_gate else {}
        job = job._replace(env={**own, **job.env, **cures, **self._sessions.mark.variables})
        return environment.for_job(job, state)

    def _list_a_tree(self, tree: str) -> Listing:
        """Return the versions that a tree has, with those that it has no need of."""
        state, opened = self._state, self._trees.renew(tree)
        versions = {name: entry.version for name, entry in opened.list().items()}
        if tree == PROJECT:  # what a setup that still holds has made of a file stays
            versions = {**dict.fromkeys(opened.names(), ""), **versions}
            names = (below(path, state.job_folder) for path in reuse.written_by_setup(state))
            versions.update((n, opened.version_given(n)) for n in names if n in versions)
        elif tree == CHANGES:
            versions = changes.versions_from_home(state)
        elif tree == RESTORED and (manifest := restore.manifest_of(state)):
            lacking = {entry.version for entry in restore.wanted(state, manifest)}
            there = {entry.version for entry in manifest.entries} - lacking
            versions.update((stored_name(version), version) for version in there)
        return Listing([Entry(name, version=version) for name, version in versions.items()])

    def _supply(self) -> Listing:
        have = self._list_a_tree(PROJECT).entries
        content.supply(self._state, {entry.name: entry.version for entry in have})
        return Listing()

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
            sessions=sum(each.is_open for each in list(self._commands.values())),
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
            failed_node=state.failed_node,
            installed=state.installed,
            software=state.software,
            usage=state.usage,
            transfer=transfers.status() if transfers.order else None,
            delivered=state.delivered,
        )


def _age(moment: float | None) -> float | None:
    return clock.now() - moment if moment else None
