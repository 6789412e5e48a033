"""What was done about one pod or run that nobody was looking after."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Swept:
    action: str
    """`deleted`, `stopped`, `resumed`, `spared`, `failed` or `unchecked`."""
    run: str | None
    pod: str | None
    message: str
