"""When a cron expression fires."""

from __future__ import annotations

import os
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from podguard_entrypoint.errors import UsageError

from ...system.trace import passing_over

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def next_slot(cron: str, timezone: str, after: float) -> datetime:
    """Return when a schedule fires next.

    A time that the clocks skip fires right after the gap, and one they repeat fires once.
    """
    expression = _SHORTHANDS.get(cron.strip().lower(), cron)
    try:
        if len(expression.split()) != 5:
            raise CronSimError("it needs five fields, as in '0 3 * * *'")
        slots = CronSim(expression, datetime.fromtimestamp(after, _zone(timezone)))
        return next(slot for slot in slots if slot.timestamp() > after)
    except (CronSimError, StopIteration) as error:
        raise UsageError(
            f"cannot use the cron expression {cron!r}: {str(error) or 'it never fires'}"
        ) from None


def local_timezone() -> str:
    linked = str(Path("/etc/localtime").resolve()).partition("zoneinfo/")[2]
    for name in (os.environ.get("TZ", "").lstrip(":"), linked):
        with passing_over(UsageError):
            return _zone(name).key
    return "UTC"


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"unknown time zone {name!r}; write it like Europe/Berlin") from None
