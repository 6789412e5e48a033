"""What the providers' JSON APIs have in common: a key, a rate limit, and which calls to repeat."""

from __future__ import annotations

import hashlib
import json
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlencode

from ..system import trace, transport
from ..system.clock import Clock, Timeouts
from ..system.safeguards import safeguard
from .errors import OutageError, RateLimitedError, UnclearCreateError
from .rate_limit import Priority, RateLimit

_TIMEOUT = 20
_CREATE_TIMEOUT = 60
_MAY_HOLD_A_SECRET = re.compile(
    r"(?i)env|key|token|secret|pass|auth|cmd|command|args|onstart|entry"
)
_ITEMS_IN_AN_OUTLINE = 2
_TRIES = 5
_RATE_LIMITED_TRIES = 12


@dataclass(frozen=True)
class Answer:
    status: int
    body: dict[str, Any]
    """Empty if the answer was not a JSON object."""
    detail: str

    @property
    def is_server_error(self) -> bool:
        return self.status >= 500 or self.status == 408

    def __str__(self) -> str:
        return f"{self.status} {self.detail}".strip()


class Api(ABC):
    title: str

    def __init__(self, url: str, key: str, clock: Clock, timeouts: Timeouts) -> None:
        self.url = url
        self.key_id = hashlib.sha256(key.encode()).hexdigest()[:8]
        self._key = key
        self.clock = clock
        self.timeouts = timeouts

    def call(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        priority: Priority = Priority.NORMAL,
    ) -> Answer:
        """Make a call that is safe to repeat. A poll is not repeated: the next one will do."""
        if query:
            path += f"?{urlencode(query)}"
        call = partial(self._safe_call, method, path, body, priority)
        return self._retry(call, OutageError, 1 if priority is Priority.POLL else _TRIES)

    @safeguard("a create is not repeated")
    def create(self, method: str, path: str, body: Mapping[str, Any]) -> Answer:
        """Make the call that rents a pod. It is repeated only if it certainly had no effect."""
        send = partial(self._send, method, path, body, Priority.NORMAL, _CREATE_TIMEOUT)
        try:
            answer = self._retry(send, RateLimitedError, _RATE_LIMITED_TRIES)
        except transport.NoAnswerError as error:
            kind = UnclearCreateError if error.sent else OutageError
            raise kind(f"{self.title} did not answer: {error}") from None
        if answer.is_server_error:
            raise UnclearCreateError(f"{self.title} answered {answer}")
        return answer

    @abstractmethod
    def _limit_for(self, method: str, path: str) -> RateLimit: ...

    @abstractmethod
    def _note_limits(self, limit: RateLimit, answer: Answer, headers: Mapping[str, str]) -> None:
        """Tell the rate limit what the answer says about it."""

    def _safe_call(
        self, method: str, path: str, body: Mapping[str, Any] | None, priority: Priority
    ) -> Answer:
        try:
            answer = self._send(method, path, body, priority, _TIMEOUT)
        except transport.NoAnswerError as error:
            raise OutageError(f"cannot reach {self.title}: {error}") from None
        if answer.is_server_error:
            raise OutageError(f"{self.title} answered {answer}")
        return answer

    def _send(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None,
        priority: Priority,
        timeout: float,
    ) -> Answer:
        limit = self._limit_for(method, path)
        limit.acquire(priority)
        headers = self._headers() | ({} if body is None else {"Content-Type": "application/json"})
        data = None if body is None else json.dumps(body).encode()
        response = transport.request(
            method, self.url + path, timeout=timeout, headers=headers, body=data
        )
        answer = self._parse(response.status, response.data)
        trace.note(
            "http",
            request=f"{method} {self.url}{path}",
            sent=_outline(body),
            status=answer.status,
            answer=_outline(answer.body) or answer.detail,
        )
        self._note_limits(limit, answer, response.headers)
        if answer.status == 429:
            raise RateLimitedError(f"{self.title} answered {answer}")
        return answer

    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"}

    def _parse(self, status: int, data: bytes) -> Answer:
        text = data.decode(errors="replace")
        try:
            body = json.loads(text)
        except ValueError:
            body = None
        if isinstance(body, dict):
            parts = [body.get(key) for key in ("error", "detail", "msg", "message", "errors")]
            text = "; ".join(str(part) for part in parts if part)
        else:
            body, text = {}, re.sub(r"<[^>]*>", " ", text)
        return Answer(status, body, " ".join(text.replace(self._key, "[key]").split())[:300])

    def _retry(self, call: Callable[[], Answer], errors: type[Exception], tries: int) -> Answer:
        """The pauses are random, so that an account's runs do not all come back at once."""
        for number in range(tries - 1):
            try:
                return call()
            except errors as error:
                trace.note("retried", error=repr(error))
            self.clock.sleep(random.uniform(0, self.timeouts.retry * min(2**number / 2, 8)))
        return call()


def seconds_in(header: str | None, default: float) -> float:
    return float(header) if header and header.strip().isdigit() else default


def _outline(value: Any) -> Any:
    """Return a body for the debug log. A pod's variables and command stay out, whosever it is."""
    if isinstance(value, Mapping):
        return {k: "..." if _MAY_HOLD_A_SECRET.search(k) else _outline(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        rest = (
            [f"and {len(value) - _ITEMS_IN_AN_OUTLINE} more"]
            if value[_ITEMS_IN_AN_OUTLINE:]
            else []
        )
        return [*map(_outline, value[:_ITEMS_IN_AN_OUTLINE]), *rest]
    return value
