"""`.gitignore` and `.podguardignore` files, each ruling its own folder and those below."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pathspec

from podguard_entrypoint.errors import UsageError

from ..plumbing import text

_FILES = (".git/info/exclude", ".gitignore", ".podguardignore")


@dataclass(frozen=True)
class Ignores:
    rules: tuple[tuple[Path, pathspec.GitIgnoreSpec], ...] = ()

    @classmethod
    def above(cls, root: Path) -> Ignores:
        """Return the rules that a project inherits from the repository around it."""
        top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
        ignores = cls()
        for folder in reversed(root.parents):
            if folder.is_relative_to(top):
                ignores = ignores.entering(folder)
        return cls() if ignores.hide(root, is_folder=True) else ignores

    def entering(self, folder: Path) -> Ignores:
        files = [folder / name for name in _FILES if (folder / name).is_file()]
        if not files:
            return self
        lines = [line for file in files for line in text.read(file, lossy=True).split("\n")]
        try:
            return Ignores((*self.rules, (folder, pathspec.GitIgnoreSpec.from_lines(lines))))
        except ValueError as error:
            raise UsageError(f"an ignore file in {folder} has a bad pattern: {error}") from None

    def hide(self, path: Path, *, is_folder: bool) -> bool:
        """The nearest file with a matching pattern decides, as in git."""
        for folder, spec in reversed(self.rules):
            relative = path.relative_to(folder).as_posix() + ("/" if is_folder else "")
            if (ignored := spec.check_file(relative).include) is not None:
                return ignored
        return False
