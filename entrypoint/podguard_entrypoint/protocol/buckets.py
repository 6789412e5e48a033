"""What the launcher and the agent say to each other about buckets, and what a pod writes there.

.podguard/report.json
.podguard/changes.patch            what the project had that was not committed
.podguard/attempt-N/output.log     what setup and the job printed
.podguard/attempt-N/output.frames  the same with its streams apart, for `podguard logs`
.podguard/attempt-N/receipt.json   how the job ended; written once all else is verified
"""

from __future__ import annotations

import json
from typing import Mapping, NamedTuple, Sequence

from ..files.access import Access
from .wire import checksum

USUAL_RATE = 5e6
"""In bytes a second, by which setup is given time for what is fetched."""
WAIT_AFTER_DELIVERY = 60.0
"""How long, at most, a pod whose results are in the bucket waits for a silent launcher."""


class InputSource(NamedTuple):
    """An object, or all under a prefix, and its place in the job's folder."""

    path: str
    url: str
    is_folder: bool
    is_of_a_run: bool = False
    """Whether it is a run's results, of which podguard's own folder is no part."""
    left_out: Sequence[str] = ()


class BucketOrder(NamedTuple):
    """Held in the agent's memory only."""

    access: Access
    library: str
    """The name of the upload that holds the transfer library."""
    oldest_python: Sequence[int]
    """The oldest that this library runs on."""
    patience: float
    """For how many seconds a transfer may make no progress."""
    ca_bundle: str | None = None
    """The text of the file that `access` names."""
    inputs: Sequence[InputSource] = ()
    setup_needs_inputs: bool = False
    output: str | None = None
    """The run's own folder in a bucket."""
    copies: Sequence[str] = ()
    """The runs' folders in which to look for a copy to go on from, the best first."""
    home_copy: Sequence[int] = ()
    """The rank of the copy that the launcher uploads, if it has one."""
    home_is_newest: bool = False
    """Whether the launcher knows that, as the bucket was failing when the job was last seen."""
    report: Mapping[str, object] = {}
    """The run's report so far, which the pod completes."""
    patch: str = ""
    conclusions: Mapping[str, Mapping[str, object]] = {}
    """The report's fields for each ending but the job's own."""
    price: float = 0
    upload_price: float = 0
    """Dollars for a GB."""


class Transfer(NamedTuple):
    """How the pod gets on with a bucket."""

    order: str | None = None
    """The digest of the order that the agent has. A restart makes it forget."""
    what: str | None = None
    done: int = 0
    total: int = 0
    seconds: float = 0
    stalled_for: float = 0
    problem: str | None = None
    """Why the last try failed."""
    obstacle: str | None = None
    """Why the checkpoint folder cannot be sent as it is now."""
    has_checkpoint: bool = False
    started_over: bool = False


def timeout_for(patience: float) -> float:
    """Return how long one request may be silent, so that there is time for another."""
    return max(patience / 4, 3)


FORMAT = 1


def report_url(run: str) -> str:
    return f"{run}/.podguard/report.json"


def patch_url(run: str) -> str:
    return f"{run}/.podguard/changes.patch"


def log_url(run: str, attempt: int) -> str:
    return f"{run}/.podguard/attempt-{attempt}/output.log"


def frames_url(run: str, attempt: int) -> str:
    return f"{run}/.podguard/attempt-{attempt}/output.frames"


def receipt_url(run: str, attempt: int) -> str:
    return f"{run}/.podguard/attempt-{attempt}/receipt.json"


def order_digest(access: Access, library: str) -> str:
    """Return what tells an order with other keys from this one, and reveals none."""
    return checksum(json.dumps([access, library]).encode())[:16]
