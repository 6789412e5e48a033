"""Recognises GPU errors in text, however a terminal or log viewer has wrapped and dressed it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from ..report import Blame
from ..tables import load

_ESCAPES = r"(?:\x1b|\\x1b|\\u001b|\\033|␛)\[[0-9;?]*[A-Za-z]|[│┃║]"
_STAMP = r"\[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"
_PREFIXES = rf"(?m)^(?:(?:{_STAMP}|\[rank\d+\]:|\(\w+ pid=\d+\)|[\w.-]{{1,40}} +\||>) ?)+"
_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = r"(During handling of the above|The above exception was the direct cause)[^\n]*\s*$"
_EXCEPTION = r"(?m)^[A-Za-z_][\w.]*(?:Error|Exception|Exit|Interrupt)\b.*"
_ONLY_RELAYS = r"ChildFailedError|CalledProcessError|ProcessExitedException"


class Signature(NamedTuple):
    id: str
    blame: Blame | None
    """None for an error that mentions the GPU but is the job's own."""
    patterns: tuple[str, ...]
    cause: str
    cure: str
    codes: tuple[int, ...] = ()
    only_warns: bool = False
    """Whether a program prints this and carries on."""
    at_start_up_is_host: bool = False
    no_build_helps: bool = False


@lru_cache(maxsize=None)
def known() -> tuple[Signature, ...]:
    """Return every signature, root causes before the errors that follow from them."""
    return tuple(Signature(**row) for row in load("signatures")["signatures"])


def for_code(code: int | None) -> Signature | None:
    return next((signature for signature in known() if code in signature.codes), None)


def plain(log: str) -> str:
    """Strip colours, timestamps and the prefixes that launchers put on each line."""
    text = re.sub(_ESCAPES, "", log).replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(_PREFIXES, "", text.replace("\\n", "\n"))


def recognise(log: str) -> list[Signature]:
    """Return the signatures in a log, the likeliest root cause first."""
    squashed = "".join(plain(log).lower().split())  # lines may break anywhere, even inside a word
    codes = {int(code) for code in re.findall(r"cudaerror[:#(]?(\d{1,3})(?![\d.x])", squashed)}
    return [
        signature
        for signature in known()
        if codes.intersection(signature.codes)
        or any(re.search(pattern.replace(" ", ""), squashed) for pattern in signature.patterns)
    ]


def cause_of_death(log: str) -> Signature | None:
    """Return what ended a program, ignoring errors that it survived."""
    return next((s for s in recognise(_last_error(plain(log))) if not s.only_warns), None)


def _last_error(text: str) -> str:
    """Return the last traceback with those chained to it or, without one, the last lines."""
    parts = text.split(_TRACEBACK)
    if len(parts) == 1:
        return "\n".join(text.rstrip().splitlines()[-20:])
    error = ""
    while len(parts) > 1:
        part = parts.pop()
        raised = re.search(_EXCEPTION, part)
        error = part[raised.start() if raised else 0 :] + error  # the source lines prove nothing
        relays = raised is None or re.search(_ONLY_RELAYS, raised.group())
        if not relays and not re.search(_CHAINED, parts[-1][-200:]):
            return error
    return "\n".join(parts[0].splitlines()[-20:]) + error if relays else error
