"""What a command line will run here: which Python and script, or which native program."""

from __future__ import annotations

import os
import re
import shutil
from typing import NamedTuple, Sequence

from .. import command_line
from ..command_line import CommandLine
from .files import read_text

_ENVIRONMENT_MANAGERS = (
    *("uv", "uvx", "conda", "mamba", "micromamba", "poetry", "pipenv", "pdm", "pixi", "hatch"),
    *("make", "supervisord", "su", "sudo", "gosu", "runuser"),
)
_SWITCHES = (
    rf"\b({'|'.join(_ENVIRONMENT_MANAGERS)}|activate|source|pip3?|venv)\b"
    r"|/python|\.sh\b|PATH=|\$\{?(@|PYTHON)|(^|[\s;&])\.\s"
)


class Command(NamedTuple):
    python: str | None = None
    """The interpreter, if the command leaves no doubt about it."""
    script: str | None = None
    module: str | None = None
    code: str | None = None
    tool: str | None = None
    """A Python program, such as torchrun, that stands in front of the script."""
    program: str | None = None
    """The executable, if it is not a Python."""
    given: bool = True
    may_switch: bool = False
    """Whether it may activate or install another environment before it starts Python."""
    may_switch_driver: bool = False
    """NVIDIA's own images turn their compat libcuda on only in their entrypoint."""
    variables: tuple[str, ...] = ()
    """The NAME=VALUE words in front of it."""
    only_names_the_script: bool = False
    """Whether the script may be a mere argument, as to a linter."""


def understand(words: Sequence[str]) -> Command:
    if not words:
        return Command(given=False)
    call = command_line.parse(words)
    if call.reads_a_profile or any(word.startswith("PATH=") for word in call.variables):
        return Command(may_switch=True)
    has_compat = os.path.isdir("/usr/local/cuda/compat/lib.real")
    compat = has_compat and any(name.startswith("nvidia") for name in call.wrappers)
    return _on_this_machine(call)._replace(variables=call.variables, may_switch_driver=compat)


def _on_this_machine(call: CommandLine) -> Command:
    name, program = os.path.basename(call.program), shutil.which(call.program)
    if name in command_line.SHELLS:
        return _of_a_shell(call.shell_line or read_text(call.script or ""))
    if program is None or name in _ENVIRONMENT_MANAGERS:
        return Command(may_switch=name in _ENVIRONMENT_MANAGERS)
    if command_line.is_python(name):
        return _begun_by(program, call)
    first_line = read_text(program, 512).partition("\n")[0]
    if not first_line.startswith("#!"):
        return Command(program=program)
    python = understand(first_line[2:].split()).python
    if python is None:
        return _of_a_shell(read_text(program))
    if name.endswith(".py") or call.script == call.program:
        return Command(python, script=program)
    return _begun_by(python, call)._replace(tool=name)


def _begun_by(python: str, call: CommandLine) -> Command:
    if call.is_sure and not call.module:
        return Command(python, call.script, code=call.code)
    named = command_line.python_file_among([*filter(os.path.isfile, call.arguments)])
    return Command(python, named, call.module, only_names_the_script=True)


def _of_a_shell(script: str) -> Command:
    script = re.sub(r"(?m)^\s*#.*", "", script)
    return Command(may_switch=not script or bool(re.search(_SWITCHES, script)))
