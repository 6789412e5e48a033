"""Brings the job's last copy and the inputs from a bucket, before the job starts."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Mapping

from ...files.manifests import Manifest
from ...files.tree import sync
from ...protocol.messages import INPUTS, MANIFEST, RESTORED, stored_name
from ...protocol.wire import SETUP
from .. import baseline, content, restore
from ..output import Output
from ..state import AgentState
from .transfers import TransferError, Transfers, UnwantedError


def last_copy(state: AgentState, transfers: Transfers, output: Output) -> None:
    """Fetch the bucket's copy of the job's files, unless the launcher's is as good.

    Raises TransferError unless another copy is known to be the newest.
    """
    if not ((order := transfers.order) and order.copies):
        return

    def fetch(task: str, **arguments: Any) -> Any:
        return _persist(transfers, "checkpoint", task, arguments, lambda: not state.ending)

    has_a_checkpoint_dir, text = state.settings and state.settings.checkpoint_dir, ""
    try:
        if found := fetch("find_copy", runs=order.copies, at_home=order.home_copy):
            manifest = Manifest.parse(found["manifest"].encode())
            files = {e.version: e for e in restore.wanted(state, manifest) if e.is_file}
            entries = [entry._replace(name=stored_name(entry.version)) for entry in files.values()]
            fetch("fetch", run=found["run"], entries=entries, tree=_described(state, RESTORED))
            state.tree(RESTORED).save(MANIFEST, manifest.dump())
            text = f"the job goes on from the last whole checkpoint in {found['run']}"
            text = text if manifest.checkpoint else ""
        if not (text or order.home_copy or baseline.exists(state)) and has_a_checkpoint_dir:
            text = "no whole checkpoint has reached the bucket, so the job starts over"
    except TransferError as error:
        if has_a_checkpoint_dir and not (order.home_is_newest or baseline.exists(state)):
            raise
        text = f"{error}; the job goes on from what is at hand"
    if text:
        output.write(SETUP, f"podguard: {text}.\n".encode())


class Inputs:
    """Fetches the job's inputs in the background, until it is closed."""

    def __init__(self, state: AgentState, transfers: Transfers) -> None:
        self._state = state
        self._transfers = transfers
        self._closed = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self._fetch = self._thread.submit(self._bring)

    @property
    def are_for_setup(self) -> bool:
        return bool(self._transfers.order and self._transfers.order.setup_needs_inputs)

    def wait(self) -> None:
        """Raises TransferError or UnwantedError."""
        self._fetch.result()

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()

    def _bring(self) -> None:
        state, order = self._state, self._transfers.order
        if not (order and order.inputs):
            sync([], state.tree(INPUTS), prune=True)
            return
        has_run, tree = baseline.exists(state), _described(state, INPUTS)
        arguments = {"inputs": order.inputs, "tree": tree, "has_run": has_run}
        arguments["at_hand"] = content.last_results(state)
        _persist(self._transfers, "inputs", "fetch_inputs", arguments, self._is_wanted)
        # An earlier attempt on this volume may have found other versions, and these are no results.
        baseline.amend(state, (entry.path for entry in state.tree(INPUTS).list().values()))

    def _is_wanted(self) -> bool:
        return not (self._closed.is_set() or self._state.ending)


def _described(state: AgentState, name: str) -> list[str]:
    """Return what the child needs to open one of the pod's trees."""
    tree = state.tree(name)
    return [tree.root, tree.scratch, tree.journal_path or ""]


def _persist(
    transfers: Transfers,
    what: str,
    task: str,
    arguments: Mapping[str, Any],
    is_wanted: Callable[[], bool],
) -> Any:
    """Try to fetch something for as long as the tries get further."""
    try:
        while is_wanted():
            transfers.begin(what)
            try:
                return transfers.run(task, arguments, is_wanted)
            except TransferError as error:
                if error.is_lasting or transfers.has_stalled:
                    raise TransferError(
                        f"The {what} cannot be fetched: {error}", error.errno
                    ) from None
                transfers.pause_after(error)
        raise UnwantedError
    finally:
        transfers.settle(for_good=True)
