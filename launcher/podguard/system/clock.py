"""Time, and how much of it podguard gives each thing that it waits for."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass


class Clock:
    def now(self) -> float:
        """Wall time, by which providers bill."""
        return time.time()

    def awake(self) -> float:
        """Time that stands still while the machine sleeps, by which waits are measured."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


@dataclass(frozen=True)
class Timeouts:
    """The waits that are not the user's to set, in seconds."""

    listing_lag: float = 60
    """How long a new pod may be missing from the provider's answers."""
    late_pod: float = 300
    """How long after an unclear create its pod may still turn up."""
    queue: float = 86400
    """How long a request may wait in a provider's queue, unless --wait says."""
    port: float = 300
    """How long a running container's port may stay silent before the job has started."""
    unreachable: float = 900
    """How long a job that may start over can be out of reach on a pod that still runs."""
    delete: float = 120
    """How long a delete or a stop is retried before the user is told. It goes on after that."""
    outage: float = 600
    """How long a provider may be down while a run has no pod."""
    start_again: float = 1800
    """How long a stopped pod's host may stay full."""
    offline: float = 6 * 3600
    """How long neither pod nor provider may answer before the run is left to `attach`."""
    longest_gap: float = 60
    """The longest gap after which we still know that a job had not finished."""
    log: float = 60
    """How long a stopped pod's log may be out of reach before the pod is given up without it."""
    checkpoint: float = 120
    """How long a running job's checkpoint may be impossible to copy before the user is told."""
    bucket: float = 120
    """How long a bucket may fail before a pod's transfer does, or its results come home instead."""
    stalled_setup: float = 300
    """How long setup may only wait for the network before its host counts as poor."""
    idle_gpu: float = 900
    """How long a job may leave its GPU idle, or nearly so, before the user is told."""
    head_start: float = 600
    """How long a batch's other pods wait for its first job to start."""
    hand_over: float = 120
    """How long a pod waits for its batch's next job."""
    provider_poll: float = 15
    stock_poll: float = 30
    retry: float = 1
    """The first pause between tries; later ones are multiples of it."""

    def pause_after(self, failures: int) -> float:
        return self.retry * min(failures, 15)

    def scaled(self, factor: float) -> Timeouts:
        return Timeouts(*(seconds * factor for seconds in astuple(self)))


def tries(seconds: float, clock: Clock, timeouts: Timeouts) -> Iterator[int]:
    """Count tries, with growing pauses between them, until the time is up."""
    deadline, number = clock.awake() + seconds, 0
    while True:
        yield number
        if clock.awake() >= deadline:
            return
        clock.sleep(min(timeouts.retry * 1.5**number / 2, timeouts.provider_poll))
        number = min(number + 1, 100)
