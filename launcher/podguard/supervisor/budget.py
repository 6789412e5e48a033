"""Divides one budget among the jobs of a batch that run at the same time.

Each job has a share, to which its pod holds it. The shares never add up to more than the budget,
so it stands even if the launcher is never heard of again. While the launcher is there, they are
dealt anew as money is spent, so that no job is ended while another has money to spare.
"""

from __future__ import annotations

import threading

from ..model.run import Run, for_ending

_AIM, _LEAST = 0.9, 0.7
"""Of an equal part of what is left: what a job is given, and below what it asks for more."""
_TIME_TO_END = 120
"""The seconds in which a pod whose share is spent ends its job, waits for us, and stops."""


class SharedBudget:
    def __init__(self, dollars: float, parallel: int, spent: float = 0) -> None:
        """`spent` is what the jobs that are over have cost."""
        self.places = parallel
        """Among how many jobs the money is divided: those that are open, and those about to be."""
        self.dollars = dollars
        self._parallel = parallel
        self._dearest = 0.0
        self._settled = spent
        self._open: dict[str, Run] = {}
        self._released: set[str] = set()
        self._lock = threading.Lock()

    def note(self, run: Run) -> None:
        with self._lock:
            self._open[run.id] = run
            self._dearest = max([self._dearest, *(lease.price for lease in run.leases)])

    def settle(self, run: Run) -> None:
        with self._lock:
            self._open.pop(run.id, None)
            self._settled += run.cost(0)

    def release(self, keepers: list[str]) -> None:
        """Stop setting money aside for these runs' kept pods, which are soon taken or deleted."""
        self._released.update(keepers)

    def admits(self, run: Run, now: float) -> bool:
        """Give a new job its share. Return False while the others still hold too much."""
        share = self.deal(run, now)
        if share > 0 and share >= self.left(now, self.places) / self.places / 2:
            return True
        self.settle(run)
        return False

    def left(self, now: float, places: int) -> float:
        """Return what so many jobs at once may still spend on booting and running."""
        with self._lock:
            return self._left(now, places)

    def deal(self, run: Run, now: float) -> float:
        """Return the share that a job should have, and set it at once if it is a larger one.

        A smaller one frees money for others, so its owner sets it only once the pod has it.
        """
        self.note(run)
        with self._lock:
            cost, share = run.cost(now), run.share or 0
            others = (each for each in self._open.values() if each is not run)
            claimed = self._settled + sum(self._claim(each, now) for each in others)
            most = self.dollars - claimed - self._for_ending
            equal = self._left(now, self.places) / self.places
            wanted = min(cost + max(equal, 0) * (_AIM if self.places > 1 else 1), max(most, 0))
            is_too_much = share > max(min(cost + max(equal, 0), most), 0) + 1e-9
            is_too_little = share - cost < (wanted - cost) * _LEAST / _AIM and share < wanted
            run.share = wanted if is_too_little else share
            return wanted if is_too_much else run.share

    @property
    def _for_ending(self) -> float:
        """What is set aside for each pod: as for a run, and more if ending it takes more."""
        for_each = self.dollars / self._parallel
        return max(for_ending(for_each), min(self._dearest * _TIME_TO_END / 3600, for_each / 4))

    def _left(self, now: float, places: int) -> float:
        spent = self._settled + sum(run.cost(now) for run in self._open.values())
        return self.dollars - spent - places * self._for_ending

    def _claim(self, run: Run, now: float) -> float:
        """Return the most that a job may come to cost without anybody's leave."""
        if run.ended is None:
            return max((run.share or 0) + self._for_ending, run.cost(now))
        waits_until = run.kept and run.id not in self._released and run.kept.lease.kept_until
        return run.cost(waits_until or now)
