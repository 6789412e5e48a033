"""Puts the project and the checkpoint in place, once they have arrived."""

from __future__ import annotations

import os
import shutil
from typing import Mapping, Sequence

from . import leftovers, results, uploads
from .interrupted_saves import SaveTracker
from .output import Output
from .protocol import SETUP
from .state import AgentState


def unpack(
    state: AgentState,
    output: Output,
    digests: Mapping[str, str],
    outdated: Sequence[str] | None,
    newer_checkpoint: str | None,
) -> None:
    """Unpack the uploads. On a kept pod they hold only changes, and `outdated` files go first.

    On a network volume, an earlier attempt may have left the project, and a newer checkpoint.
    """
    archives = {name: uploads.path_of(state.folder, name) for name in digests}
    for name, path in archives.items():
        if uploads.digest(path) != digests[name]:
            raise uploads.BadArchiveError(f"the {name} did not arrive whole")
    folder, copy = results.checkpoint_folder(state), newer_checkpoint or archives.get("checkpoint")
    if not results.has_baseline(state):
        if outdated is not None:
            leftovers.clear_checkpoint(state)
            leftovers.remove_outdated(state, outdated)
        uploads.unpack(archives["project"], state.job_folder)
        if copy and (folder := results.checkpoint_folder(state)):  # it may be a link of the project
            _restore_checkpoint(state, folder, copy)
    elif folder:
        _recover_checkpoint(state, output, folder, copy)
    for path in filter(None, (*archives.values(), newer_checkpoint)):
        os.unlink(path)
    state.has_project = True


def _restore_checkpoint(state: AgentState, folder: str, copy: str) -> None:
    # An absolute folder may hold more than came with the project; then only overwrite.
    if folder.startswith(os.path.realpath(state.job_folder) + os.sep):
        shutil.rmtree(folder, ignore_errors=True)
    uploads.unpack(copy, folder)


def _recover_checkpoint(state: AgentState, output: Output, folder: str, copy: str | None) -> None:
    aside = os.path.join(state.folder, "set-aside")
    born = os.path.getmtime(os.path.join(state.folder, "born"))  # by the volume's own clock
    if SaveTracker(folder, state.run_folder).recover(copy, aside, dead_by=born):
        text = f"podguard: the last save was cut short; its files are in {aside}\n"
        output.write(SETUP, text.encode())
