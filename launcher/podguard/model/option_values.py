"""The kinds of value that an option takes, each read from the text that a user writes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError

NEVER = 3650 * 86400.0
"""Stands for a time that does not come, since JSON has no infinity."""
_YES, _NO = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off", "")


class ValueKind(NamedTuple):
    placeholder: str
    """What stands for the value in the help."""
    parse: Callable[[str], Any] = str
    """Raises UsageError."""
    choices: tuple[str, ...] = ()


class Each(NamedTuple):
    """One --each: a name, and the values that it stands for."""

    name: str
    values: tuple[str, ...]


def one_of(*choices: str) -> ValueKind:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise UsageError(f"{text!r} is not one of {', '.join(map(repr, choices))}")
        return text.lower()

    return ValueKind(f"[{'|'.join(choices)}]", parse, choices)


def _amount(unit: str, *, zero_is_fine: bool = False) -> ValueKind:
    def parse(text: str) -> float:
        try:
            number = float(text.strip().lower().removeprefix("$").removesuffix(unit.lower()))
        except ValueError:
            number = math.nan
        if not (0 < number < math.inf or (zero_is_fine and number == 0)):
            raise UsageError(f"{text!r} is not a positive number of {unit}")
        return number

    return ValueKind(unit.upper(), parse)


def _count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}", text.strip()) or int(text) < 1:
        raise UsageError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _switch(text: str) -> bool:
    if text.strip().lower() not in (*_YES, *_NO):
        raise UsageError(f"{text!r} is neither true nor false")
    return text.strip().lower() in _YES


def _time_limit(text: str) -> float:
    if seconds := durations.parse(text):
        return seconds
    raise UsageError("the limit must be longer than 0")


def _delay_or_off(text: str) -> float:
    if text.strip().lower() in ("off", "false"):
        return NEVER
    try:
        return durations.parse(text)
    except UsageError as error:
        raise UsageError(f"{error}, or off") from None


def _url(text: str) -> str:
    from podguard_entrypoint.web import is_url

    if not is_url(text):
        raise UsageError("expected an https:// or http:// URL")
    return text


def _checks(text: str) -> str:
    from podguard_entrypoint.gate.allowances import checks_in

    return ",".join(checks_in([text]))


def _each(text: str) -> Each:
    """Read NAME=A,B. A comma that is part of a value is written with a backslash before it."""
    name, _, listed = text.partition("=")
    values = tuple(value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed))
    if not all(values):
        raise UsageError(f"{text!r} has an empty value; write it like lr=0.1,0.01")
    return Each(name, values)


TEXT, NAME = ValueKind("TEXT"), ValueKind("NAME")
COMMAND, ARGUMENTS = ValueKind("CMD"), ValueKind("ARGS")
NAMES = ValueKind("NAME[,NAME]")
"""Several in one text. A settings file may have a list in its place."""
PATH, FILE, FOLDER = ValueKind("PATH"), ValueKind("FILE"), ValueKind("DIR")
SWITCH = ValueKind("", _switch)
COUNT = ValueKind("N", _count)
DURATION = ValueKind("DURATION", durations.parse)
TIME_LIMIT = ValueKind("DURATION", _time_limit)
DELAY_OR_OFF = ValueKind("DURATION|off", _delay_or_off)
DOLLARS = _amount("dollars")
GIGABYTES = _amount("GB", zero_is_fine=True)
RATE = _amount("MB/s", zero_is_fine=True)
URL = ValueKind("URL", _url)
EACH = ValueKind("NAME=A,B", _each)
CHECKS = ValueKind("CHECK", _checks)
