"""One account's rate limit, shared by all of this machine's runs."""

from __future__ import annotations

from enum import Enum
from functools import cached_property

from ..system import home
from ..system.clock import Clock
from ..system.database import Database, StoreError, creating
from ..system.trace import passing_over
from .errors import OutageError

_TABLES = """CREATE TABLE calls (bucket TEXT, at REAL);
       CREATE INDEX calls_by_time ON calls (bucket, at);
       CREATE TABLE quotas (bucket TEXT, seconds REAL, calls INT, PRIMARY KEY (bucket, seconds));
       CREATE TABLE pauses (bucket TEXT, share REAL, until REAL, PRIMARY KEY (bucket, share))"""
_CLOCK_SLACK = 1.02
_CLOCK_SET_BACK = 5
"""Calls that lie so many seconds ahead show that the clock was set back, and hold up nothing."""
_LONGEST_WAIT = 1800


class Priority(float, Enum):
    """The share of a quota that calls of each kind may use up. What is left is for the others."""

    POLL = 0.4
    NORMAL = 0.7
    URGENT = 1.0


class RateLimit:
    def __init__(self, bucket: str, clock: Clock, assumed: tuple[int, float] | None) -> None:
        """Join the rate limit that all runs of an account share.

        `assumed` is the quota, as calls and seconds, until the provider has stated its own.
        """
        self._bucket = bucket
        self._clock = clock
        self._assumed = [assumed] if assumed else []
        self._paused_until: dict[Priority, float] = {}
        """Pauses that the shared file could not take."""

    def acquire(self, priority: Priority) -> None:
        """Wait for a turn. A poll is not worth waiting for, and fails instead."""
        waited = 0.0
        while (wait := self._take(priority)) > 0:
            if priority is Priority.POLL or waited + wait > _LONGEST_WAIT:
                raise OutageError(f"the API's rate limit allows no call for {wait:.0f} s")
            self._clock.sleep(wait)
            waited += wait

    def learn(self, calls: int, seconds: float) -> None:
        with passing_over(StoreError):
            query = "INSERT OR REPLACE INTO quotas VALUES (?, ?, ?)"
            self._db.execute(query, self._bucket, seconds, calls)

    def pause(self, seconds: float, up_to: Priority = Priority.URGENT) -> None:
        """Hold back calls of this priority and below."""
        try:
            self._db.execute(
                "INSERT INTO pauses VALUES (?, ?, ?)"
                " ON CONFLICT DO UPDATE SET until = max(until, excluded.until)",
                *(self._bucket, up_to.value, self._clock.now() + seconds),
            )
        except StoreError:
            self._paused_until[up_to] = self._clock.awake() + seconds

    @cached_property
    def _db(self) -> Database:
        return Database(home.home() / "rates.db", 1, creating(_TABLES), durable=False)

    def _take(self, priority: Priority) -> float:
        """Count a call and return 0, or return how long to wait before asking again."""
        pauses = (until for up_to, until in self._paused_until.items() if up_to >= priority)
        if (wait := max(pauses, default=0) - self._clock.awake()) > 0:
            return wait
        with passing_over(StoreError), self._db.transaction():  # a pod must be stoppable
            return self._take_shared(priority)
        return 0

    def _take_shared(self, priority: Priority) -> float:
        db, bucket, now = self._db, self._bucket, self._clock.now()
        query = "DELETE FROM calls WHERE bucket = ? AND at > ? RETURNING 1"
        if db.execute(query, bucket, now + _CLOCK_SET_BACK):
            db.execute("DELETE FROM pauses WHERE bucket = ?", bucket)
        query = "SELECT max(until) FROM pauses WHERE bucket = ? AND share >= ?"
        free_at = [db.execute(query, bucket, priority.value)[0][0] or 0]
        query = "SELECT calls, seconds FROM quotas WHERE bucket = ?"
        for calls, seconds in db.execute(query, bucket) or self._assumed:
            query = "SELECT at FROM calls WHERE bucket = ? ORDER BY at DESC LIMIT 1 OFFSET ?"
            oldest = db.execute(query, bucket, max(1, int(calls * priority)) - 1)
            free_at += [at + seconds * _CLOCK_SLACK for (at,) in oldest]
        if max(free_at) > now:
            return float(max(free_at) - now)
        db.execute("INSERT INTO calls VALUES (?, ?)", bucket, now)
        db.execute("DELETE FROM calls WHERE bucket = ? AND at < ?", bucket, now - 2 * 86400)
        return 0
