"""Reads the command line of a Python, to tell what it will run."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

_WITH_A_VALUE = re.compile(r"-[bBdEiIOPqRsSuvx]*([cmWX])(.*)", re.S)


class Program(NamedTuple):
    script: str | None = None
    module: str | None = None
    code: str | None = None
    arguments: Sequence[str] = ()


def program_of(arguments: Sequence[str]) -> Program:
    """Return what follows Python's own options, which may be joined, as in `-um train`."""
    rest = iter(arguments)
    for word in rest:
        if word == "-":  # standard input
            break
        if not word.startswith("-"):
            return Program(script=word, arguments=list(rest))
        if word == "--check-hash-based-pycs":
            next(rest, None)
        elif option := _WITH_A_VALUE.fullmatch(word):
            value = option[2] or next(rest, None)
            if option[1] == "c":
                return Program(code=value, arguments=list(rest))
            if option[1] == "m":
                return Program(module=value, arguments=list(rest))
    return Program()
