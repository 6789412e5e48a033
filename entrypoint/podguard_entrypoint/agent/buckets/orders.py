"""What the launcher and the agent say to each other about buckets."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

USUAL_RATE = 5e6
"""In bytes a second, by which setup is given time for what is fetched."""
WAIT_AFTER_DELIVERY = 60.0
"""How long, at most, a pod whose results are in the bucket waits for a silent launcher."""


class InputSource(NamedTuple):
    """An object, or all under a prefix, and its place in the job's folder."""

    path: str
    url: str
    is_folder: bool


class BucketOrder(NamedTuple):
    """Held in the agent's memory only."""

    access: Mapping[str, Any]
    library: str
    """The name of the upload that holds the transfer library."""
    oldest_python: Sequence[int]
    """The oldest that this library runs on."""
    patience: float
    """For how many seconds a transfer may make no progress."""
    authorities: str | None = None
    """The text of the file that `access` names."""
    inputs: Sequence[Sequence[Any]] = ()
    """The fields of each `InputSource`."""
    setup_needs_inputs: bool = False
    output: str | None = None
    """The run's own folder in a bucket."""
    copies: Sequence[str] = ()
    """The runs' folders in which to look for a copy to go on from, the best first."""
    home_copy: Sequence[int] = ()
    """The rank of the copy that the launcher uploads, if it has one."""
    home_is_newest: bool = False
    """Whether the launcher knows that, as the bucket was failing when the job was last seen."""
    report: Mapping[str, Any] = {}
    """The run's report so far, which the pod completes."""
    conclusions: Mapping[str, Mapping[str, Any]] = {}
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
