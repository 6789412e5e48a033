"""Recognises GPU errors in text, however a terminal or log viewer has wrapped and dressed it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Iterable, Mapping, NamedTuple

from ..facts import NOTHING
from ..report import Blame
from ..tables import load

OUT_OF_GPU_MEMORY = ("out-of-memory", "no-room-for-cache", "model-too-large")

# Each choice begins with a literal, which lets the search skip all other characters quickly.
_ESCAPES = "|".join(
    [*(rf"{esc}\[[0-9;?]*[A-Za-z]" for esc in ("\x1b", r"\\(?:x1b|u001b|033)", "␛")), *"│┃║"]
)
_STAMP = r"\[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?"
_LAUNCHER = r"\[(?:rank|default)\d+\]:|\([\w.:-]+ pid=\d+[^)\n]{0,40}\)"
_VLLM_ERROR = r"ERROR \d\d-\d\d [\d:.]{8,12} \[[^\]\n]{1,80}\]"
_PREFIXES = rf"(?m)^(?:(?:{_STAMP}|{_LAUNCHER}|{_VLLM_ERROR}|[\w.-]{{1,40}} +\||>) ?)+"
_WITHOUT_DIGITS = str.maketrans("0123456789", " " * 10)
_COUNT = r"{\d[\d,]*}"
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
    cures: Mapping[str, str] = NOTHING
    """Patterns for what the error names, each with a more exact cure that may quote its groups."""
    blame_without_a_gate: Blame | None = None
    """Who is likelier at fault than `blame`, where nothing can check the machine."""

    def cure_for(self, text: str) -> str:
        """Return the most exact cure for this error as it stands in squashed text."""
        error = search(self.patterns, text) if self.cures else None
        for pattern, cure in self.cures.items():
            if error and (name := search([pattern], error.group())):
                return name.expand(cure)
        return self.cure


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
    matching = {pattern for pattern in _candidates(pieces) if search([pattern], text)}
    if not (codes or matching):
        return []
    return [s for s in known() if codes.intersection(s.codes) or matching.intersection(s.patterns)]


def turns_on_a_number(text: str) -> bool:
    """Return whether squashed text could have another signature if its numbers were others."""
    has_a_code = "cuda" in text and re.search(_CODE, re.sub("[0-9]+", "0", text))
    return bool(has_a_code or _candidates(text, with_numbers=True))


def _candidates(text: str, *, with_numbers: bool = False) -> set[str]:
    """Return the patterns whose words a text has, in any order."""
    return {
        pattern
        for word, patterns in _by_rarest_word(with_numbers).items()
        if word in text
        for pattern in patterns
        if all(any(each in text for each in words) for words in _words_in(pattern)[1:])
    }


@lru_cache(maxsize=None)
def _by_rarest_word(with_numbers: bool) -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for pattern in (pattern for signature in known() for pattern in signature.patterns):
        if not with_numbers or re.search("[0-9]", re.sub(_COUNT, "", pattern)):
            for word in _words_in(pattern)[0]:
                index.setdefault(word, []).append(pattern)
    return index


@lru_cache(maxsize=None)
def _words_in(pattern: str) -> list[list[str]]:
    """Return lists of words, the longest first. Every match of a pattern has one word of each."""
    # "#" stands for what may vary, and "P" for a literal parenthesis.
    rest, nested = re.sub(r"\\.|\[(\\.|[^]])*]", "#", pattern.replace(r"\(", "P")), 1
    while nested:
        rest, nested = re.subn(r"(\([^()]*)\([^()]*\)", r"\1#", rest)
    rest = re.sub(rf"(\([^()]*\)|[^(])([?*]|{_COUNT})|\(\?[^()]*\)", "#", rest.replace(" ", ""))
    outside, groups = re.sub(r"\(.*?\)", "#", rest), re.findall(r"\((.*?)\)", rest)
    choices = [outside] if "|" in outside else [*outside.split("#"), *groups]
    lists = [[_longest_word(option) for option in choice.split("|")] for choice in choices]
    return sorted(filter(all, lists), key=lambda words: -min(map(len, words))) or [[""]]


def _longest_word(text: str) -> str:
    return str(max(re.findall("[a-zP_:'/-]+", text), key=len, default="")).replace("P", "(")
