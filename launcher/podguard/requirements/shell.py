"""The `pip install` lines of a shell command, and whether it does anything else."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from podguard_entrypoint import command_line

from .pip import Reader
from .steps import InstallStep

_PIP = re.compile(r"(python[\d.]* -m |uv )?pip[\d.]*( -q)? install( |$)")
_INSTALL_NO_PACKAGE = {
    *("apt", "apt-get", "aws", "cat", "chmod", "cp", "curl", "echo", "git", "gunzip", "hf", "ln"),
    *("huggingface-cli", "ls", "mkdir", "mv", "nvidia-smi", "printf", "pwd", "rm", "set", "sleep"),
    *("df", "du", "grep", "gzip", "head", "sha256sum", "sort", "tail", "tar", "touch", "true"),
    *("unzip", "wandb", "wc", "wget"),
}


@dataclass
class Script:
    readers: list[Reader] = field(default_factory=list)
    makes_files: bool = False
    """Whether it runs anything besides pip."""
    unknown: str | None = None
    """The first command that may install packages in a way that cannot be followed."""

    @property
    def steps(self) -> list[InstallStep]:
        return [reader.step for reader in self.readers]


def read(command: str, place: str, root: Path, folder: str, env: Mapping[str, str]) -> Script:
    """`folder` is where in the project the command begins."""
    script = Script()
    for words, is_forgiven in _commands(command):
        variables = list(itertools.takewhile(command_line.is_assignment, words))
        words = words[len(variables) :]
        line = " ".join(words)
        is_plain = not any(re.match(r"PIP_|UV_|PATH=", word) for word in variables)
        if (pip := _PIP.match(line)) and is_plain and not re.search(r"[$`*{](?<![.=]\*)", line):
            reader = Reader(root, env, folder)
            reader.arguments(words[len(pip[0].split()) :], place)
            if script.makes_files:
                _turn_problems_into_gaps(reader.step)
            reader.step.may_work_anyway = is_forgiven
            script.readers.append(reader)
            continue
        script.makes_files = True
        if words[:1] == ["cd"] and len(words) == 2:
            folder = posixpath.join(folder, words[1])
        elif not (is_plain and words and words[0] in _INSTALL_NO_PACKAGE):
            script.unknown = script.unknown or (words or variables)[0].partition("=")[0]
    if "||" in command:
        script.unknown = script.unknown or "one command in place of another"
    return script


def _turn_problems_into_gaps(step: InstallStep) -> None:
    """Turn a missing file into a gap, where an earlier command may have made it."""
    step.gaps += [problem.message.rstrip(".") + " yet" for problem in step.problems]
    step.problems.clear()


def _commands(line: str) -> Iterator[tuple[list[str], bool]]:
    """Yield each simple command, and whether its failure ends nothing."""
    commands = list(command_line.simple_commands(line))
    stops_at_errors = bool(re.search(r"\bset -\w*e", line))
    for at, (words, _) in enumerate(commands):
        goes_on = any(after and "&&" not in after for _, after in commands[at:])
        yield words, goes_on and not stops_at_errors
