"""The code with which a job's command begins."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from podguard_entrypoint import python_command

_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "mpirun", "uv"}
_LAUNCHER_MODULES = re.compile(r"torch\.distributed\.|accelerate\.|cProfile|pdb")
_SHELLS = ("sh", "bash")


class CommandEntry(NamedTuple):
    script: str | None = None
    module: str | None = None
    code: str | None = None
    is_sure: bool = False
    """Whether the command is known to run it, and not merely to name it."""


def entry_of(command: Sequence[str]) -> CommandEntry:
    name, rest = posixpath.basename(command[0]), list(command[1:])
    if command[0].startswith("./"):
        return CommandEntry(command[0], is_sure=True)
    if name in _SHELLS and rest[:1] == ["-c"] and len(rest) > 1:
        return _inside_a_shell(rest[1])
    if name in _SHELLS and rest and not rest[0].startswith(("-", "+")):
        return CommandEntry(rest[0], is_sure="/" in rest[0] or rest[0].endswith(".sh"))
    if _PYTHON.fullmatch(name):
        return _after_python(rest)
    return _named_among(rest, is_sure=name in _LAUNCHERS)


def _after_python(words: list[str]) -> CommandEntry:
    script, module, code, arguments = python_command.program_of(words)
    if module and _LAUNCHER_MODULES.match(module):
        return _named_among(arguments, is_sure=True)
    return CommandEntry(script, module, code, is_sure=(script, module, code) != (None,) * 3)


def _named_among(words: Sequence[str], *, is_sure: bool) -> CommandEntry:
    """Return the first Python file. With a module or a folder before it, it may be an argument."""
    for at, word in enumerate(words):
        if word.endswith(".py") and "=" not in word:
            moved = {"-m", "--module", "--directory", "--wdir", "-wdir", "--no-python"}
            return CommandEntry(word, is_sure=is_sure and moved.isdisjoint(words[:at]))
    return CommandEntry()


def _inside_a_shell(line: str) -> CommandEntry:
    try:
        words = shlex.split(line)
    except ValueError:
        return CommandEntry()
    is_simple = words and not re.search(r"[;&|`$*\n]", line)
    return entry_of(words) if is_simple else _named_among(words, is_sure=False)
