"""Durations as people write them: `90s`, `20m`, `2h`, `1h30m`."""

from __future__ import annotations

import os
import re
from typing import Mapping

from .errors import UsageError

STEP_TIMEOUT = "PODGUARD_STEP_TIMEOUT"
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d{1,7}(?:\.\d+)?) ?([dhms]) ?"


def parse(text: str) -> float:
    """Return seconds. A bare number is refused, since half of its readers would take minutes."""
    written = text.strip().lower()
    if written == "0":
        return 0.0
    if not re.fullmatch(f"(?:{_PART})+", written):
        raise UsageError(f"{text!r} is not a duration; write it like 90s, 20m or 2h")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, written))


def from_env(name: str, default: float, env: Mapping[str, str] = os.environ) -> float:
    try:
        return parse(env[name]) if env.get(name) else default
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def show(seconds: float) -> str:
    """Return the two largest units, which `parse` reads back."""
    left = round(seconds)
    parts: list[str] = []
    for unit, size in _UNITS.items():
        if unit != "d" and (left >= size or parts):
            parts.append(f"{left // size}{unit}")
            left %= size
    return "".join(part for part in parts[:2] if part[0] != "0") or "0s"
