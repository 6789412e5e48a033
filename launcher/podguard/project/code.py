"""The Python that a job runs, as far as it can be read at home."""

from __future__ import annotations

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path

from podguard_entrypoint.command_line import CommandLine
from podguard_entrypoint.probes.command import Command
from podguard_entrypoint.probes.sources import JobSource, read_source

from . import notebooks
from .notebooks import Notebook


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
    is_ours = script.endswith(".py") and not os.path.isabs(script)
    command = Command(script=script if is_ours else None, module=entry.module, code=entry.code)
    return Code(root, workdir, entry, read_source(command, str(folder)))
