"""Numbers and lists as people read them."""

from __future__ import annotations

from collections.abc import Sequence


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.{0 if unit == 'B' or count >= 10 else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def dollars(amount: float) -> str:
    """Format an amount of money.

    A few seconds of a pod cost a fraction of a cent, which should not read as free.
    """
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def at_price(hourly: float) -> str:
    """Return a clause for the end of a sentence, or nothing for a machine that is free."""
    return f", at {dollars(hourly)} an hour" if hourly else ""


def first_few(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if names[most:] else shown
