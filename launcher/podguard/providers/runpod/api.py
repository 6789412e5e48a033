"""RunPod on the wire: its rate-limit headers and its log stream."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from functools import cached_property

import urllib3

from ...system import transport
from ...system.trace import passing_over
from ..api import Answer, Api, seconds_in
from ..rate_limit import Priority, RateLimit

_LOWEST_KNOWN_QUOTA = (60, 60.0)
_LOG_FIRST = 10.0
_LOG_QUIET = 1.5
_LOG_LONGEST = 4.0


class RunPodApi(Api):
    title = "RunPod"

    def log_lines(self, pod: str) -> list[str]:
        """Return the backlog. The stream may be slow to begin, and stays open after it."""
        self._limit.acquire(Priority.POLL)
        lines: list[str] = []
        quiet, first = (max(0.2, wait * self.timeouts.retry) for wait in (_LOG_QUIET, _LOG_FIRST))
        deadline = self.clock.awake() + first + _LOG_LONGEST
        url = f"{self.url}/v2/pods/{pod}/logs?tail=200"
        with passing_over(transport.NoAnswerError, urllib3.exceptions.HTTPError, OSError):
            headers = self._headers() | {"Accept": "text/event-stream"}
            response = transport.request("GET", url, timeout=first, headers=headers, stream=True)
            with contextlib.closing(response):
                pending = b""
                while response.status == 200 and self.clock.awake() < deadline:
                    if not (block := response.read1(1 << 16)):
                        break
                    *whole, pending = (pending + block).split(b"\n")
                    lines += [_line_of(event) for event in whole if event.startswith(b"data:")]
                    if lines and (socket := getattr(response.connection, "sock", None)):
                        socket.settimeout(quiet)
                        deadline = min(deadline, self.clock.awake() + _LOG_LONGEST)
        return lines

    @cached_property
    def _limit(self) -> RateLimit:
        return RateLimit(self.url, self.clock, _LOWEST_KNOWN_QUOTA)

    def _limit_for(self, method: str, path: str) -> RateLimit:
        return self._limit

    def _note_limits(self, limit: RateLimit, answer: Answer, headers: Mapping[str, str]) -> None:
        policies = _windows(headers.get("RateLimit-Policy", ""))
        for policy in policies.values():
            if {"q", "w"} <= policy.keys():
                limit.learn(policy["q"], policy["w"])
        # Other programs use the account too, so believe the provider's count over ours.
        for name, window in _windows(headers.get("RateLimit", "")).items():
            quota = policies.get(name, {}).get("q", 0)
            for priority in Priority:
                if {"r", "t"} <= window.keys() and window["r"] <= min(quota * (1 - priority), 50):
                    limit.pause(window["t"], priority)
        if answer.status == 429:
            limit.pause(seconds_in(headers.get("Retry-After"), 5 * self.timeouts.retry))


def _windows(header: str) -> dict[str, dict[str, int]]:
    """Read `"minute";q=60;w=60, "hour";q=3000;w=3600`."""
    return {
        item.split(";")[0].strip(): {k: int(v) for k, v in re.findall(r";\s*(\w)=(\d+)", item)}
        for item in header.split(",")
    }


def _line_of(event: bytes) -> str:
    try:
        return str(json.loads(event[5:])["line"])
    except (ValueError, KeyError, TypeError):
        return ""
