"""What a command line will run: which Python and script, or which native program."""

from __future__ import annotations

import itertools
import os
import re
from typing import NamedTuple, Sequence

from .. import python_command
from .files import read_text
from .pythons import is_python

_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_PASS_THROUGH = ("env", "exec", "nohup", "tini", "dumb-init", "nvidia_entrypoint.sh")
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


def understand(words: Sequence[str]) -> Command:
    return _understand(words) if words else Command(given=False)


def _understand(words: Sequence[str]) -> Command:
    if not words:
        return Command()
    name, rest = os.path.basename(words[0]), list(words[1:])
    if name in _PASS_THROUGH:
        return _behind(name, rest)
    if name in _SHELLS:
        return _shell(rest)
    program = which(words[0])
    if program is None or name in _ENVIRONMENT_MANAGERS:
        return Command(may_switch=name in _ENVIRONMENT_MANAGERS)
    if is_python(name):
        return _python_arguments(rest)._replace(python=program)
    interpreter = _interpreter(program)
    if interpreter is None:
        return Command(program=program)
    python = _understand(interpreter).python
    if python is None:
        return _shell([program])
    if name.endswith(".py"):
        return Command(python, script=program)
    return Command(python, script=_script_among(rest), tool=name)


def which(program: str) -> str | None:
    folders = [""] if os.sep in program else os.get_exec_path()
    paths = (os.path.join(folder, program) for folder in folders)
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def _behind(wrapper: str, words: list[str]) -> Command:
    leading = list(itertools.takewhile(lambda word: word.startswith("-") or "=" in word, words))
    variables = tuple(word for word in leading if not word.startswith("-"))
    if any(word.startswith("PATH=") for word in variables):
        return Command(may_switch=True)
    command = _understand(words[len(leading) :])
    compat = wrapper.startswith("nvidia") and os.path.isdir("/usr/local/cuda/compat/lib.real")
    return command._replace(
        variables=variables + command.variables,
        may_switch_driver=compat or command.may_switch_driver,
    )


def _shell(arguments: list[str]) -> Command:
    options, rest = [], iter(arguments)
    while (operand := next(rest, "")).startswith(("-", "+")):
        options.append(operand)
        if re.fullmatch(r"[-+]\w*[oO]", operand):  # as in `-euo pipefail`
            next(rest, "")
    if any(re.fullmatch(r"-\w*[li]\w*|--login", option) for option in options):
        return Command(may_switch=True)  # it reads a profile first
    inline = any(re.fullmatch(r"-\w*c", option) for option in options)
    words = _simple_command(operand) if inline else []
    if words and "$" not in operand:
        return _understand(words)
    script = operand if inline else re.sub(r"(?m)^\s*#.*", "", read_text(operand))
    return Command(may_switch=not script or bool(re.search(_SWITCHES, script)))


def _simple_command(line: str) -> list[str]:
    """Return the words of a shell line that runs one program, and none for any other."""
    import shlex

    try:
        words = [] if re.search(r"[;&|`\n]|\$\(", line) else shlex.split(line)
    except ValueError:
        return []
    return ["env", *words] if words else []


def _interpreter(program: str) -> list[str] | None:
    first_line = read_text(program, 512).partition("\n")[0]
    return first_line[2:].split() if first_line.startswith("#!") else None


def _python_arguments(words: list[str]) -> Command:
    program = python_command.program_of(words)
    script = _script_among(program.arguments) if program.module else program.script
    return Command(script=script, module=program.module, code=program.code)


def _script_among(words: Sequence[str]) -> str | None:
    return next((word for word in words if word.endswith(".py") and os.path.isfile(word)), None)
