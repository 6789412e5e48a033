"""What a job runs: its folder, its command, and its Python as far as that can be read at home."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate import command_line
from podguard_entrypoint.gate.command_line import CommandLine
from podguard_entrypoint.gate.probes.command import Command
from podguard_entrypoint.gate.probes.sources import JobSource, read_source

from ..system import text
from . import notebooks
from .notebooks import Notebook
from .selection import Selection

_NOTEBOOK_COPY = ".podguard-notebook.ipynb"
THE_COMMAND = "The command"
"""The place of what stands in the command and in no file."""


class JobLocation(NamedTuple):
    root: Path
    """The folder that is uploaded."""
    workdir: str
    """The folder in it in which setup and the job run."""
    script: str | None
    """Its name in the project."""

    def from_the_workdir(self, name: str) -> str:
        return seen_from(self.workdir, name)


def seen_from(workdir: str, name: str) -> str:
    """Return one of the project's paths as setup and the job see it."""
    return posixpath.relpath(f"/{name}", f"/{workdir}")


def locate(folder: Path, script: str | None, workdir: str | None) -> JobLocation:
    """The project is the folder of the request or, for a script outside it, the script's own."""
    here = folder.resolve()
    inside = workdir_in(here, workdir)
    if script is None:
        return JobLocation(here, inside, None)
    path = next(filter(Path.is_file, (folder / script, folder / inside / script)), None)
    if path is None:
        is_a_folder = (folder / script).is_dir()
        hint = "it is a folder" if is_a_folder else "no such file (a command goes after --)"
        raise UsageError(f"{script}: {hint}")
    path = path.parent.resolve() / path.name
    if workdir and not path.is_relative_to(here):
        raise UsageError(f"with --workdir, the script must lie in this folder, and {path} does not")
    root = here if path.is_relative_to(here) else path.parent
    return JobLocation(root, inside, path.relative_to(root).as_posix())


def workdir_in(folder: Path, workdir: str | None) -> str:
    path, root = Path(os.path.realpath(folder / (workdir or "."))), folder.resolve()
    if not (path.is_dir() and path.is_relative_to(root)):
        raise UsageError(f"--workdir {workdir}: there is no such folder inside this one")
    return path.relative_to(root).as_posix()


def start_of(selection: Selection, place: JobLocation, arguments: Sequence[str]) -> tuple[str, ...]:
    """Return the words that go in front of the arguments."""
    if place.script is None:
        return _for_a_command(place, arguments)
    path, script = place.root / place.script, place.from_the_workdir(place.script)
    name = f"./{script}" if script.startswith("-") else script
    if script.endswith(".py"):
        return "python", name
    if script.endswith(".ipynb"):  # papermill reads only plain UTF-8, so it gets a copy
        selection.generated[_NOTEBOOK_COPY] = text.read(path, limit=notebooks.MAX_BYTES)
        return notebooks.command(script, place.from_the_workdir(_NOTEBOOK_COPY))
    if os.access(path, os.X_OK):
        return (f"./{script}",)
    if script.endswith((".sh", ".bash")):
        return "bash", name
    raise UsageError(
        f"{script} is not a .py, .ipynb or .sh file, nor executable; give a command after --"
    )


@dataclass(frozen=True)
class Code:
    root: Path
    workdir: str
    entry: CommandLine
    source: JobSource
    notebook: Notebook | None = None

    @property
    def script(self) -> str | None:
        """Its name in the project, or its absolute path."""
        script = self.entry.script
        return script and posixpath.normpath(posixpath.join(self.workdir, script))

    def name_of(self, path: str) -> str:
        """Return the name in the project of one of the source's paths."""
        if path:
            return Path(os.path.relpath(path, self.root)).as_posix()
        return str(self.script) if self.notebook else "the command"

    def place_of(self, path: str, line: int) -> str:
        in_cell = self.notebook.place_of(line) if self.notebook and not path else None
        return f"{self.name_of(path)}, {in_cell or f'line {line}'}" if line else self.name_of(path)


def read_code(entry: CommandLine, root: Path, workdir: str) -> Code:
    script, folder = entry.script or "", root / workdir
    if script.endswith(".ipynb") and (folder / script).is_file():
        notebook = notebooks.read(script, folder / script)
        source = read_source(Command(code=notebook.code), str((folder / script).parent))
        return Code(root, workdir, entry, source, notebook)
    is_in_project = script.endswith(".py") and not os.path.isabs(script)
    command = Command(
        script=script if is_in_project else None, module=entry.module, code=entry.code
    )
    return Code(root, workdir, entry, read_source(command, str(folder)))


def _for_a_command(place: JobLocation, words: Sequence[str]) -> tuple[str, ...]:
    """Let what was typed as for a shell run: variables in front, or a whole line as one word."""
    if not words:
        raise UsageError("name a script to run, or give a command after --")
    first = words[0]
    if command_line.is_assignment(first) and len(words) > 1:
        return ("env",)
    may_be_a_path = re.fullmatch(r"/[^;&|<>]*/\S*", first) and " /" not in first
    is_a_path = may_be_a_path or os.path.exists(place.root / place.workdir / first)
    if is_a_path or not re.search(r"[\s;&|]", first):
        return ()
    if len(words) > 1:
        raise UsageError(
            "the command's first word is a whole line, and more words follow; write the command "
            "without quotes, or all of it as -- sh -c 'LINE'"
        )
    return "sh", "-c"
