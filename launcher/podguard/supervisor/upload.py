"""Gives a pod the project, and sends only the content that is not there already."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

from podguard_entrypoint.files.tree import Entry, Progress, sync
from podguard_entrypoint.protocol import wire
from podguard_entrypoint.protocol.messages import MANIFEST, PROJECT, WANTED, WantedContent

from ..job.snapshot import Snapshot
from ..job.volume_contents import Content, VolumeContents
from ..model.run import RunState
from ..pods.pod_tree import PodTree, listing_of
from ..system.safeguards import safeguard
from ..system.trace import passing_over
from .context import AttemptContext


class SourceChangedError(Exception):
    """A file that is read in its place is no longer as it was planned."""


def project(context: AttemptContext, progress: Progress) -> None:
    """`progress` is told only of what travels."""
    run, channel, snapshot = context.run, context.channel(), Snapshot(context.run.folder)
    entries, digests = snapshot.entries(), snapshot.digests()
    hashed = [entry for entry in entries if entry.version in digests and entry.size]
    volume = VolumeContents(run.plan.terms.volume) if run.plan.terms.volume else None
    over = _folders_of_runs_that_are_over(context, volume) if volume else {}
    size = sum(entry.size for entry in hashed)
    if hashed:
        described = [Entry(*entry[:6]) for entry in hashed]
        wanted = WantedContent(described, [digests[e.version] for e in hashed], [*over.values()])
        PodTree(channel, WANTED).save(MANIFEST, json.dumps(wire.encode(wanted)).encode())
        listing_of(channel, "supplied", progress, copies=size)
    _mirror(entries, PodTree(channel, PROJECT), progress)
    if volume and hashed:
        missing = set(listing_of(channel, "stored", progress, copies=size).missing)
        sent = (Content(entry.version, entry.size, digests[entry.version]) for entry in hashed)
        with passing_over(OSError):
            volume.note(sent, missing, run.id, over)


@safeguard("the pod mirrors the project")
def _mirror(entries: Sequence[Entry], tree: PodTree, progress: Progress) -> None:
    if changed := sync(entries, tree, progress, prune=True):
        entry = next(entry for entry in entries if entry.name in changed)
        if entry.expected:
            raise SourceChangedError(f"{entry.path} has changed since the run began; run it again.")
        raise OSError(f"the project's copy in {os.path.dirname(entry.path)} is damaged")


def _folders_of_runs_that_are_over(
    context: AttemptContext, volume: VolumeContents
) -> dict[str, str]:
    """A run that takes a kept pod goes on in its keeper's folder, also on a later pod."""
    store = context.store
    going_on = (*store.unfinished(), *store.with_a_kept_pod())
    in_use = {each.pod_folder or run.id for run in going_on for each in run.attempts}
    runs = (run for run in map(store.get, volume.runs) if run and run.state is RunState.ENDED)
    folders = {run.id: (run.last_rented and run.last_rented.pod_folder) or run.id for run in runs}
    return {run_id: folder for run_id, folder in folders.items() if folder not in in_use}
