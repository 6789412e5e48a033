"""Brings a checkpoint and the inputs from a bucket, before the job starts."""

from __future__ import annotations

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Mapping

from ... import storage
from .. import results
from ..listing import folders_of
from ..output import Output
from ..protocol import SETUP
from ..state import AgentState
from . import journal
from .transfers import TransferError, Transfers, UnwantedError


def checkpoint(state: AgentState, transfers: Transfers, output: Output) -> str | None:
    """Return the archive of the bucket's checkpoint, unless the launcher's is as good.

    Raises TransferError unless another copy is known to be the newest.
    """
    order, archive = transfers.order, os.path.join(state.folder, "from-the-bucket.tar")
    if not (order and order.checkpoints):
        return None
    arguments = {"runs": order.checkpoints, "at_home": order.home_checkpoint, "archive": archive}
    is_on_the_volume, run = results.has_baseline(state), None
    try:
        run = _persist(state, transfers, "checkpoint", arguments, lambda: not state.ending)
        text = f"the job goes on from the last whole checkpoint in {run}" if run else ""
        if not (run or order.home_checkpoint or is_on_the_volume):
            text = "no whole checkpoint has reached the bucket, so the job starts over"
    except TransferError as error:
        if not (order.home_is_newest or is_on_the_volume):
            raise
        text = f"{error}; the job goes on from a copy that is no older"
    if text:
        output.write(SETUP, f"podguard: {text}.\n".encode())
    return archive if run else None


class Inputs:
    """Fetches the job's inputs in the background, until it is closed."""

    def __init__(self, state: AgentState, transfers: Transfers) -> None:
        self._state = state
        self._transfers = transfers
        self._journal = journal.path_in(state.run_folder)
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

    def names(self) -> set[str]:
        """Return the files that have arrived, and their folders with a slash."""
        files = journal.read(self._journal).keys()
        return {*files, *(f"{folder}/" for folder in folders_of(files))}

    def _bring(self) -> None:
        state, order = self._state, self._transfers.order
        if not (order and order.inputs):
            journal.keep_only(self._journal, state.job_folder, ())
            return
        arguments = {
            "inputs": order.inputs,
            "root": state.job_folder,
            "journal_path": self._journal,
            "has_run": results.has_baseline(state),
        }
        _persist(state, self._transfers, "inputs", arguments, self._is_wanted)
        # An earlier attempt on this volume may have found other versions, and these are no results.
        if baseline := storage.load(results.baseline_path(state)):
            stamps = {name: stamp for name, (_, stamp) in journal.read(self._journal).items()}
            taken = os.stat(results.baseline_path(state))
            storage.save(results.baseline_path(state), {**baseline, **stamps})
            os.utime(results.baseline_path(state), ns=(taken.st_atime_ns, taken.st_mtime_ns))

    def _is_wanted(self) -> bool:
        return not (self._closed.is_set() or self._state.ending)


def _persist(
    state: AgentState,
    transfers: Transfers,
    what: str,
    arguments: Mapping[str, Any],
    is_wanted: Callable[[], bool],
) -> Any:
    """Try to fetch something for as long as the tries get further."""
    scratch = os.path.join(state.folder, "arriving")
    try:
        while is_wanted():
            transfers.begin(what)
            try:
                return transfers.run(f"fetch_{what}", {**arguments, "scratch": scratch}, is_wanted)
            except TransferError as error:
                if error.is_lasting or transfers.has_stalled:
                    raise TransferError(
                        f"The {what} cannot be fetched: {error}", error.errno
                    ) from None
                transfers.pause_after(error)
        raise UnwantedError
    finally:
        transfers.settle(for_good=True)
        shutil.rmtree(scratch, ignore_errors=True)
