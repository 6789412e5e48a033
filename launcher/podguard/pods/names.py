"""A pod's name. It tells any machine that the pod is podguard's, and by when it must be up."""

from __future__ import annotations

import re
import secrets
from datetime import UTC, datetime
from typing import NamedTuple

from podguard_entrypoint.protocol.wire import checksum

_TIME = "%Y%m%dT%H%M%SZ"
_NAME = re.compile(r"(podguard-([\w-]+)-\d+-\w{4})(\w{4})(-by-(\d{8}T\d{6}Z))", re.ASCII)


class PodName(NamedTuple):
    run: str
    up_by: float


def new(run: str, attempt: int, up_by: float | None) -> str:
    """Return at most 60 characters, which RunPod is known to take. A free pod has no deadline."""
    start = f"podguard-{run}-{attempt}-{secrets.token_hex(2)}"
    end = f"-by-{datetime.fromtimestamp(up_by + 1, UTC):{_TIME}}" if up_by else ""
    return start + _check_digits(start + end) + end


def read(name: str) -> PodName | None:
    """Return None unless `new` has made this very name, with a deadline."""
    parts = _NAME.fullmatch(name)
    if not parts or parts[3] != _check_digits(parts[1] + parts[4]):
        return None
    return PodName(parts[2], datetime.strptime(parts[5], _TIME).replace(tzinfo=UTC).timestamp())


def _check_digits(text: str) -> str:
    return checksum(text.encode())[:4]
