"""What the launcher can ask of the agent. Each public method is one verb of the protocol."""

from __future__ import annotations

import os
import threading
from typing import Any, Dict, Tuple

from ..files.manifests import Listing
from ..files.tree import Entry
from . import baseline, clock, environment, restoring, reuse, serving
from .buckets.delivery import Delivery
from .late_writes import LateWrites
from .output import Output
from .places import below
from .protocol import (
    MAX_WAIT,
    PROJECT,
    RESTORED,
    Fingerprints,
    Install,
    JobOrder,
    PodSettings,
    Status,
    stored_name,
)
from .sessions import Session
from .snapshots import JobFiles, Snapshots, digest_of
from .state import AgentState
from .tunnels import Tunnels
from .workflow import Workflow

Answer = Tuple[Dict[str, Any], bytes]
_DONE: Answer = ({}, b"")
_REPORTS = ("first_gate", "second_gate", "last_gate", "installed")


class Verbs:
    def __init__(self, state: AgentState, output: Output, workflow: Workflow) -> None:
        self._state = state
        self._output = output
        self._workflow = workflow
        self._listings = serving.Listings()
        self._trees = serving.Trees(state)
        self._snapshots = Snapshots(state, lambda: workflow.files, "launcher")
        self._taking = threading.Lock()
        self._tunnels = Tunnels()
        self._sessions: dict[str, Session] = {}
        self._late_writes = LateWrites(state, self._sessions)
        self._last_final: tuple[int | None, str | None] = (self._late_writes.mark(), None)
        self._delivery: Delivery | None = None

    def status(self, revision: int, offset: int | None, wait: float) -> Answer:
        """Wait for news, then return the state and the output from `offset` on."""
        state, output = self._state, self._output

        def has_news() -> bool:
            return state.revision != revision or (offset is not None and output.size > offset)

        with state.changed:
            state.changed.wait_for(has_news, min(wait, MAX_WAIT))
            fields = self._status()._asdict()
        if fields["revision"] == revision:
            fields = {key: value for key, value in fields.items() if key not in _REPORTS}
        return fields, b"" if offset is None else output.read(offset)

    def configure(
        self,
        job: dict[str, Any],
        plan: dict[str, Any],
        downloads: dict[str, Any] | None,
        fingerprints: dict[str, str],
    ) -> Answer:
        known = Fingerprints(**fingerprints) if fingerprints else None
        self._workflow.configure(JobOrder(**job), PodSettings(**plan), downloads, known)
        return _DONE

    def prepare(self, install: dict[str, Any]) -> Answer:
        self._workflow.prepare(Install(**install) if install else None)
        return _DONE

    def go(self, idle_timeout: float | None) -> Answer:
        self._workflow.go(idle_timeout)
        return _DONE

    def set_lifetime(self, lifetime: float | None) -> Answer:
        """Move the moment at which the budget is spent, as a batch's shares change."""
        self._state.update(expires=None if lifetime is None else clock.now() + lifetime)
        return _DONE

    def check_again(self) -> Answer:
        self._workflow.check_again()
        return _DONE

    def cancel(self, signal: int, ending: str) -> Answer:
        self._workflow.end_early(ending, signal)
        return _DONE

    def listing(self, what: str, token: str, start: int, **options: Any) -> Answer:
        makers = {
            "tree": lambda: self._list_a_tree(**options),
            "path": lambda: serving.contents_of(**options),
            "results-so-far": self._snapshots.take,
            "results": lambda: self._list_the_results(**options),
            "moved-to-volume": self._move_to_volume,
        }
        is_of_the_job = what not in ("tree", "path")
        return self._listings.page(token, start, makers[what], is_of_the_job=is_of_the_job), b""

    def read(self, pieces: list[Any]) -> Answer:
        return serving.read(pieces)

    def digest(self, piece: list[Any]) -> Answer:
        return {"digest": serving.digest(piece)}, b""

    def arrived(self, tree: str, entries: list[Any]) -> Answer:
        return {"sizes": [self._trees[tree].arrived(Entry(*each)) for each in entries]}, b""

    def write(self, tree: str, pieces: list[Any], is_packed: bool, data: bytes = b"") -> Answer:
        is_taken = self._trees.write(tree, pieces, data, is_packed=is_packed)
        if tree.startswith("/"):
            self._late_writes.expect()  # as for a command, only after the write
        return {"is_taken": is_taken}, b""

    def remove(self, tree: str, names: list[str]) -> Answer:
        self._trees[tree].remove(names)
        return _DONE

    def release(self) -> Answer:
        """Let the pod delete itself, since the results are home, unless there may be more."""
        mark, digest = self._last_final
        self._state.update(holds_results=self._late_writes.since(mark), collected=digest)
        return _DONE

    def use_buckets(self, **order: Any) -> Answer:
        """Take a `BucketOrder`, or a later one with fresh keys."""
        transfers, run = self._workflow.transfers, order.get("output")
        with self._state.changed:
            transfers.accept(order)
            if run and not self._delivery:
                self._delivery = Delivery(
                    self._state, self._workflow, self._output, self._late_writes, self._status, run
                )
        return _DONE

    def deliver(self) -> Answer:
        if self._delivery:
            self._delivery.request()
        return _DONE

    def keep(self, seconds: float) -> Answer:
        if not self._state.delivered:
            self.release()
        obstacle = reuse.keep(self._state, seconds)
        return {"obstacle": obstacle, "is_entered": self._state.holds_results}, b""

    def take(self, run: str, setup: str, cache: list[str], lifetime: float | None) -> Answer:
        """Give a kept pod to a run, and say what was cleared for it."""
        state, workflow = self._state, self._workflow
        with self._taking:
            if not reuse.hand_over(state, self._output, run):
                return {"is_taken": False}, b""
            if self._delivery:
                self._delivery.close()
            self._delivery = None
            workflow.transfers.forget()
            workflow.files.forget()
            workflow.files = JobFiles(state)
            self.set_lifetime(lifetime)
            cleared = reuse.clear(state, setup, cache)
        commands = sum(each.is_running for each in self._sessions.values())
        answer = {"cleared": cleared, "has_setup": bool(state.last_setup), "commands": commands}
        return {"is_taken": True, **answer}, b""

    def dismiss(self) -> Answer:
        """Have the pod delete itself now, for a launcher whose key no longer works."""
        self._state.update(dismissed=True)
        return _DONE

    def exec_start(
        self,
        session: str,
        job: dict[str, Any],
        interactive: bool,
        terminal: list[int] | None,
    ) -> Answer:
        state, wanted = self._state, JobOrder(**job)
        if session not in self._sessions:
            self._late_writes.prepare()
            if state.kept_until:
                wanted = wanted._replace(env={**self._workflow.variables, **wanted.env})
            self._sessions[session] = Session(
                wanted.command,
                environment.for_job(wanted, state),
                next(
                    filter(os.path.isdir, (state.working_folder, state.job_folder)),
                    state.run_folder,
                ),
                os.path.join(state.folder, f"exec-{len(self._sessions)}"),
                interactive=interactive,
                terminal=terminal,
            )
            self._late_writes.expect()  # only now, or a listing in between would pass for the last
        return _DONE

    def exec_read(self, session: str, offset: int) -> Answer:
        return self._sessions[session].read(offset)

    def exec_write(self, session: str, offset: int, data: bytes = b"") -> Answer:
        self._sessions[session].write(offset, data)
        return _DONE

    def exec_signal(self, session: str, signal: int) -> Answer:
        self._sessions[session].process.signal(signal)
        return _DONE

    def exec_resize(self, session: str, terminal: list[int]) -> Answer:
        self._sessions[session].process.resize(terminal)
        return _DONE

    def describe(self, path: str) -> Answer:
        self._late_writes.prepare()
        return serving.describe(path, self._state.job_folder), b""

    def tunnel_open(self, tunnel: str, port: int) -> Answer:
        self._tunnels.open(tunnel, port)
        return _DONE

    def tunnel_read(self, tunnel: str, offset: int) -> Answer:
        data, has_ended = self._tunnels[tunnel].read(offset)
        return {"has_ended": has_ended}, data

    def tunnel_write(self, tunnel: str, offset: int, data: bytes = b"") -> Answer:
        return {"written": self._tunnels[tunnel].write(offset, data)}, b""

    def tunnel_close(self, tunnel: str) -> Answer:
        self._tunnels.close(tunnel)
        return _DONE

    def _list_a_tree(self, tree: str) -> Listing:
        """Return the versions that a tree has, with those that it has no need of."""
        state, opened = self._state, self._trees.renew(tree)
        versions = {name: entry.version for name, entry in opened.list().items()}
        if tree == PROJECT:  # what a setup that still holds has made of a file stays
            versions = {**dict.fromkeys(opened.names(), ""), **versions}
            names = (below(path, state.job_folder) for path in reuse.written_by_setup(state))
            versions.update((n, opened.version_given(n)) for n in names if n in versions)
        elif tree == RESTORED and (manifest := restoring.manifest_of(state)):
            lacking = {entry.version for entry in restoring.wanted(state, manifest)}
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
            last_gate=state.last_gate,
            failure=state.failure,
            disk_full=state.disk_full,
            out_of_memory=state.out_of_memory,
            left_running=state.left_running,
            installed=state.installed,
            usage=state.usage,
            transfer=transfers.status()._asdict() if transfers.order else None,
            delivered=state.delivered,
        )


def _age(moment: float | None) -> float | None:
    return clock.now() - moment if moment else None
