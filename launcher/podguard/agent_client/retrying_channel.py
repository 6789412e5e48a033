"""The channel for commands that a user waits for, which have no supervisor to try again."""

from __future__ import annotations

import time
from typing import Any

from podguard_entrypoint.errors import PodguardError

from ..exit_codes import EXIT_NO_POD
from .channel import Channel, UnreachableError

_TIMEOUT = 30


class PodGoneError(PodguardError):
    exit_code = EXIT_NO_POD


class RetryingChannel(Channel):
    """Repeats a call for a while, and then raises PodGoneError."""

    def call(
        self, verb: str, data: bytes = b"", moved: int = 0, **fields: Any
    ) -> tuple[dict[str, Any], bytes]:
        deadline = time.monotonic() + _TIMEOUT
        while True:
            try:
                return super().call(verb, data, moved, **fields)
            except UnreachableError as error:
                if time.monotonic() > deadline:
                    raise PodGoneError(f"the pod does not answer: {error}") from None
                time.sleep(0.5)
