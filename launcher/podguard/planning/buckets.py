"""Fits a run's buckets to its job and its providers."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import folders_of, is_within

from .. import providers
from ..job.assembly import Job
from ..model.offer import Endpoint
from ..model.plan import BucketKeys, Buckets, Input
from ..system.transport import is_loopback
from ..system.units import first_few


def fitted(job: Job) -> Buckets | None:
    """Refuse inputs that cannot lie beside the project, and find out whether setup needs them."""
    if job.buckets is None:
        return None
    buckets, files, checkpoint_dir = (
        job.buckets.buckets,
        job.buckets.files,
        job.results.checkpoint_dir,
    )
    selection, folders = job.selection, folders_of(files)
    clashes = [name for name in folders if name in selection.stamps]
    clashes += [name for name in files if name in selection.folders or name in selection.files]
    if clashes:
        raise UsageError(f"the project's {min(clashes)} is in the way of an --input")
    if checkpoint_dir and any(
        is_within(name, checkpoint_dir) for name in files - job.buckets.inherited
    ):
        raise UsageError(
            f"an --input lies in --checkpoint-dir {checkpoint_dir}, which is the job's"
        )
    tops = {name.partition("/")[0] for name in files}
    setup = job.task.setup or ""
    may_read = job.unknown_installer or "*" in setup or any(top in setup for top in tops)
    return replace(buckets, setup_needs_inputs=bool(files and setup and may_read))


def mixed_into_inputs(inputs: Sequence[Input], job: Job) -> Iterator[str]:
    for source in (
        source for source in inputs if source.is_folder and source.path not in (".", "./")
    ):
        start = f"{source.path.rstrip('/')}/"
        own = sorted(n for n in job.selection.statuses if n.startswith(start) and "/." not in n)
        if own:
            named = first_few(own, 1)
            yield (
                f"The project's {named} will lie among the files of --input {source.path}. "
                f"To have the input alone, put /{start} into .podguardignore."
            )


def refuse_out_of_reach(keys: BucketKeys, endpoints: Sequence[Endpoint]) -> None:
    """Refuse a store on this machine, unless the pods are processes on it too."""
    store = (keys.access and keys.access.endpoint) or ""
    are_here = (providers.is_simulated(e) or _is_here(e.url) for e in endpoints)
    if _is_here(store) and not all(are_here):
        raise UsageError(f"the store at {store} is on this machine, where no pod can reach it")


def cautions(keys: BucketKeys, seconds: float) -> Iterator[str]:
    """Yield warnings about keys that a pod is to use for so long."""
    if keys.expires and (left := keys.expires - time.time()) < seconds:
        renewal = "only while this machine is on" if keys.profile else "by nothing"
        yield f"The AWS keys expire in {durations.show(max(left, 0))}, and are renewed {renewal}."
    elif keys.access and keys.access.token and not keys.expires:
        yield "The AWS keys are temporary. Once they expire, the pod cannot reach the bucket."


def _is_here(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")
