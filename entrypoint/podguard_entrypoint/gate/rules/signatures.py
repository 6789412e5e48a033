"""Recognises GPU errors in text, however a terminal or log viewer has wrapped and dressed it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Iterable, NamedTuple

from ..report import Blame
from ..tables import load

OUT_OF_GPU_MEMORY = ("out-of-memory", "no-room-for-cache")

_ESCAPES = r"(?:\x1b|\\x1b|\\u001b|\\033|␛)\[[0-9;?]*[A-Za-z]|[│┃║]"
_STAMP = r"\[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"
_LAUNCHER = r"\[(?:rank|default)\d+\]:|\([\w.:-]+ pid=\d+[^)\n]{0,40}\)"
_VLLM_ERROR = r"ERROR \d\d-\d\d [\d:.]{8,12} \[[^\]\n]{1,80}\]"
_PREFIXES = rf"(?m)^(?:(?:{_STAMP}|{_LAUNCHER}|{_VLLM_ERROR}|[\w.-]{{1,40}} +\||>) ?)+"
_WITHOUT_DIGITS = str.maketrans("0123456789", " " * 10)
_CODE = r"(?:cudaerror[:#(]?|cudagetdevicecount\(\).{0,140}?error)(\d{1,3})(?![\d.x])"


class Signature(NamedTuple):
    id: str
    blame: Blame | None
    """None for an error that mentions the GPU but is the job's own."""
    patterns: tuple[str, ...]
    cause: str
    cure: str
    codes: tuple[int, ...] = ()
    proofs: tuple[str, ...] = ()
    """A GPU library's own sentences for it, if it can have no other cause."""
    only_before: str | None = None
    """The first architecture that it cannot happen on."""
    only_warns: bool = False
    """Whether a program prints this and carries on."""
    at_start_up_is_host: bool = False
    """Whether a faulty host can cause it before the job has done anything."""
    no_build_helps: bool = False
    may_follow: tuple[str, ...] = ()
    """The signatures that are its true cause, wherever in the log they stand."""


@lru_cache(maxsize=None)
def known() -> tuple[Signature, ...]:
    """Return every signature, root causes before the errors that follow from them."""
    return tuple(Signature(**row) for row in load("signatures")["signatures"])


def for_code(code: int | None) -> Signature | None:
    return next((signature for signature in known() if code in signature.codes), None)


def named(name: str) -> Signature:
    return next(signature for signature in known() if signature.id == name)


def uncoloured(log: str) -> str:
    """Strip colours and frames, and let every line end in a real LF."""
    text = re.sub(_ESCAPES, "", log)
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\\n", "\n")


def plain(log: str) -> str:
    """Strip colours, timestamps and the prefixes that launchers put on each line."""
    return re.sub(_PREFIXES, "", uncoloured(log))


def process_of(line: str) -> str:
    """Return the name that a launcher gave the process that printed a line, if any."""
    name = re.search(_LAUNCHER, line[:100])
    return name.group() if name else ""


def squashed(text: str) -> str:
    """Return text as patterns are matched against it. Lines may break even inside a word."""
    return "".join(text.lower().split())


def search(patterns: Iterable[str], text: str) -> re.Match[str] | None:
    """Return the first match of any of these patterns in squashed text."""
    matches = (re.search(pattern.replace(" ", ""), text) for pattern in patterns)
    return next(filter(None, matches), None)


def recognise(log: str) -> list[Signature]:
    """Return the signatures in a log, the likeliest root cause first."""
    return within(squashed(plain(log)))


def within(text: str) -> list[Signature]:
    """Return the signatures in squashed text."""
    # A log repeats itself but for its numbers, so few patterns need to be tried on all of it.
    pieces = " ".join(set(text.translate(_WITHOUT_DIGITS).split()))
    codes = {int(code) for code in re.findall(_CODE, text)} if "cuda" in pieces else set()
    return [
        signature
        for signature in known()
        if codes.intersection(signature.codes)
        or search((p for p in signature.patterns if _letters_in(p) in pieces), text)
    ]


@lru_cache(maxsize=None)
def _letters_in(pattern: str) -> str:
    """Return the longest run of letters that every match of a pattern has, which may be empty."""
    rest, groups = re.sub(r"\\.|\[(\\.|[^]])*]", "#", pattern.replace(" ", "")), 1
    while groups:
        rest, groups = re.subn(r"\([^()]*\)", "#", rest)
    rest = "" if "|" in rest else re.sub(r".([?*]|{\d[\d,]*})", "#", rest)
    return max(re.findall("[a-z_]+", rest), key=len, default="")
