"""Vast.ai on the wire: a rate limit for each endpoint, and logs that lie on another host."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ...system import transport
from ...system.clock import Clock, Timeouts
from ...system.trace import passing_over
from ..api import Answer, Api, seconds_in
from ..errors import RefusedError
from ..rate_limit import RateLimit

_LONGEST_DOCUMENTED_GAP = 6
_LOG_TRIES = 4


class VastApi(Api):
    title = "Vast.ai"

    def __init__(self, url: str, key: str, clock: Clock, timeouts: Timeouts) -> None:
        super().__init__(url, key, clock, timeouts)
        self._limits: dict[str, RateLimit] = {}

    def download_log(self, url: str) -> str:
        """Fetch a log once it has been put there. That host must not see the key."""
        for _ in range(_LOG_TRIES):
            with passing_over(transport.NoAnswerError):
                response = transport.request("GET", url, timeout=5)
                if response.status == 200:
                    return response.data.decode(errors="replace")
            self.clock.sleep(self.timeouts.retry / 2)
        return ""

    def _limit_for(self, method: str, path: str) -> RateLimit:
        route = re.sub(r"/\d+/", "/", path.partition("?")[0])
        bucket = f"{method} {self.url}{route}"
        if bucket not in self._limits:
            self._limits[bucket] = RateLimit(bucket, self.clock, None)
        return self._limits[bucket]

    def _note_limits(self, limit: RateLimit, answer: Answer, headers: Mapping[str, str]) -> None:
        """Pause an endpoint that has answered 429.

        Vast.ai publishes no current limits, so all runs slow down when one is told to.
        """
        if answer.status != 429:
            return
        if "search_quota_exceeded" in answer.detail:
            raise RefusedError("this Vast.ai account has used up its searches until midnight UTC")
        usual = _LONGEST_DOCUMENTED_GAP * self.timeouts.retry
        limit.pause(seconds_in(headers.get("Retry-After"), usual))
