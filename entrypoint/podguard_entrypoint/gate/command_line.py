"""What a command line will run, going by its words alone. The plan and the gate both ask here."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from typing import Iterator, NamedTuple, Sequence

SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_WRAPPERS = ("env", "exec", "nohup", "tini", "dumb-init", "nvidia_entrypoint.sh")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "mpirun", "uv")
_LAUNCHER_MODULES = re.compile(r"torch\.distributed\.|accelerate\.|cProfile|pdb")
_OTHER_FOLDER_OR_PROGRAM = ("--directory", "--wdir", "-wdir", "--no-python", "--no_python")
_PROCESSES = re.compile(r"(?:--nproc.per.node|--num.processes|--num.gpus)[= ](\d+)\b")
_PYTHON = re.compile(r"python(\d(\.\d+t?)?)?(\.exe)?")
_PYTHON_OPTION_WITH_A_VALUE = re.compile(r"-[bBdEiIOPqRsSuvx]*([cmWX])(.*)", re.S)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_REDIRECTS = re.compile(r"&?[<>]+[&|]?")
_SEPARATORS = "&;|\n"


class CommandLine(NamedTuple):
    program: str = ""
    """The first word that is no variable and no wrapper, such as `env` or a shell for one line."""
    script: str | None = None
    module: str | None = None
    code: str | None = None
    is_sure: bool = False
    """Whether the command is known to run that script, module or code, and not merely name it."""
    arguments: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    """The NAME=VALUE words in front of the program."""
    wrappers: tuple[str, ...] = ()
    shell_line: str | None = None
    """What the program, a shell, is to run, if that is more than one plain command."""
    reads_a_profile: bool = False
    processes: int | None = None
    """How many a launcher is told to start."""

    @property
    def entry(self) -> CommandLine:
        """The code with which it begins, without all else."""
        return CommandLine("", self.script, self.module, self.code, self.is_sure)


def parse(words: Sequence[str]) -> CommandLine:
    if not words:
        return CommandLine()
    program, name, rest = words[0], os.path.basename(words[0]), tuple(words[1:])
    if name in _WRAPPERS:
        return _behind(name, rest)
    if name in SHELLS:
        return _of_a_shell(program, rest)
    if is_python(name):
        call = _of_python(rest)
    elif name in _LAUNCHERS:
        call = _of_a_launcher(rest)
    elif program.startswith("./") or name.endswith(".py"):
        call = CommandLine(script=program, is_sure="/" in program)
    else:
        call = CommandLine(script=python_file_among(rest))
    return call._replace(program=program, arguments=rest)


def is_python(name: str) -> bool:
    return bool(_PYTHON.fullmatch(name))


def is_assignment(word: str) -> bool:
    return bool(_ASSIGNMENT.match(word))


def python_file_among(words: Sequence[str]) -> str | None:
    """Return the first, but not one that is to be written."""
    read = (word for before, word in zip(("", *words), words) if not re.match("--?o", before))
    return next((word for word in read if word.endswith(".py") and "=" not in word), None)


def shell_lines(words: Sequence[str]) -> Iterator[str]:
    """Yield those of a command's words that a shell will read as commands."""
    for at, word in enumerate(words):
        if os.path.basename(word) in SHELLS:
            options, operand = _shell_options(words[at + 1 :])
            if _takes_a_line(options):
                yield operand


def simple_commands(line: str) -> Iterator[tuple[list[str], str]]:
    """Yield the words of each command in a shell's line, without redirections, and what follows.

    That is a separator such as `&&`, or nothing for the last.
    """
    bare = re.sub(r"(?<=\s)\d(?=[<>])|(?m:(?:^|(?<=\s))#.*)", "", line).replace("\\\n", "")
    lexer = shlex.shlex(bare, posix=True, punctuation_chars=f"{_SEPARATORS}<>")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = line.split()[:1]
    pairs = zip(("", *tokens), tokens)
    tokens = [word for before, word in pairs if not any(map(_REDIRECTS.fullmatch, (before, word)))]
    runs = [list(run) for _, run in itertools.groupby(tokens, _is_separator)]
    for at, words in enumerate(runs):
        if not _is_separator(words[0]):
            yield words, "".join(runs[at + 1]) if at + 2 < len(runs) else ""


def split_names(values: Sequence[str]) -> tuple[str, ...]:
    """Flatten an option that may be repeated, or list several names with commas."""
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _is_separator(word: str) -> bool:
    return bool(word) and not word.strip(_SEPARATORS)


def _behind(wrapper: str, words: Sequence[str]) -> CommandLine:
    leading = list(itertools.takewhile(lambda w: w.startswith("-") or is_assignment(w), words))
    call = parse(words[len(leading) :])
    is_elsewhere = any(word.startswith(("-C", "--chdir")) for word in leading)
    return call._replace(
        variables=(*filter(is_assignment, leading), *call.variables),
        wrappers=(wrapper, *call.wrappers),
        is_sure=call.is_sure and not is_elsewhere,
    )


def _of_a_shell(program: str, words: Sequence[str]) -> CommandLine:
    options, operand = _shell_options(words)
    reads_a_profile = any(re.fullmatch(r"-\w*[li]\w*|--login", option) for option in options)
    if not _takes_a_line(options):
        is_sure = "/" in operand or operand.endswith(".sh")  # or the shell may search PATH for it
        call = CommandLine(program, operand or None, is_sure=is_sure, arguments=tuple(words))
        return call._replace(reads_a_profile=reads_a_profile)
    commands = [each for each, _ in simple_commands(operand)]
    if len(commands) == 1 and not re.search(r"[`$]", operand):
        call = _behind(os.path.basename(program), commands[0])
        return _unless_expanded(call)._replace(reads_a_profile=reads_a_profile)
    inner = [_unless_expanded(_behind("", each)) for each in commands]
    first = next((each for each in inner if each.script or each.module), CommandLine())
    return first._replace(
        program=program,
        is_sure=False,
        arguments=tuple(word for each in commands for word in each[1:]),
        variables=(),
        wrappers=(),
        shell_line=operand,
        reads_a_profile=reads_a_profile,
    )


def _unless_expanded(call: CommandLine) -> CommandLine:
    """Forget a script whose name only the shell will know."""
    is_expanded = re.search(r"^~|[*$`]", call.script or "")
    return call._replace(script=None, is_sure=False) if is_expanded else call


def _shell_options(words: Sequence[str]) -> tuple[list[str], str]:
    options, rest = [], iter(words)
    while (operand := next(rest, "")).startswith(("-", "+")):
        options.append(operand)
        if re.fullmatch(r"[-+]\w*[oO]", operand):  # as in `-euo pipefail`
            next(rest, "")
    return options, operand


def _takes_a_line(options: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-\w*c\w*", option) for option in options)


def _of_python(words: Sequence[str]) -> CommandLine:
    """Read what follows Python's own options, which may be joined, as in `-um train`."""
    rest = iter(words)
    for word in rest:
        if word == "-":  # standard input
            break
        if not word.startswith("-"):
            return CommandLine(script=word, is_sure=True)
        if word == "--check-hash-based-pycs":
            next(rest, None)
        elif option := _PYTHON_OPTION_WITH_A_VALUE.fullmatch(word):
            value = option[2] or next(rest, "")
            if option[1] == "c":
                return CommandLine(code=value, is_sure=True)
            if option[1] == "m" and _LAUNCHER_MODULES.match(value):
                return _of_a_launcher(list(rest))
            if option[1] == "m":
                return CommandLine(module=value, is_sure=True)
    return CommandLine()


def _of_a_launcher(words: Sequence[str]) -> CommandLine:
    """Find the first script, module or other program. Which options take a value is not known."""
    for at, word in enumerate(words):
        if is_python(os.path.basename(word)) or word in _LAUNCHERS:
            if at and words[at - 1] in ("--python", "-p"):
                continue
            call = parse(words[at:])
        elif word in ("-m", "--module"):
            name = "".join(words[at + 1 : at + 2])
            call = CommandLine() if name.startswith("-") else CommandLine(module=name, is_sure=True)
        elif python_file_among([word]):
            call = CommandLine(script=word, is_sure=True)
        elif _is_a_program(word, words[at - 1] if at else ""):
            call = parse(words[at:])
        else:
            continue
        is_sure = call.is_sure and not any(w.startswith(_OTHER_FOLDER_OR_PROGRAM) for w in words)
        told = _PROCESSES.search(" ".join(words[:at]))
        return call._replace(is_sure=is_sure, processes=int(told[1]) if told else call.processes)
    return CommandLine()


def _is_a_program(word: str, before: str) -> bool:
    may_be_a_value = before.startswith("-") and "=" not in before and before != "--"
    return word[:1].isalpha() and word not in ("run", "launch") and not may_be_a_value
