"""A Jupyter notebook as a job: its code, the shell lines in it, and the command that runs it."""

from __future__ import annotations

import json
import posixpath
import re
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.errors import UsageError

from ..system import text

RUNNER = ("papermill", "ipykernel")
MAX_BYTES = 500_000_000  # outputs may hold many pictures
_MAGIC = re.compile(r"(?m)^([ \t]*)(?:(?:[\w, ]+=\s*)?[!%](?:.*\\\n)*.*|[\w.]+\?+$|\?.*)")
_INSTALL = re.compile(r"(?m)^[!%]\s*((?:uv |python3? -m )?(?:pip3?|conda) install(?:.*\\\n)*.*)")


class Notebook(NamedTuple):
    cells: list[str]
    """The Python in each code cell, with `pass` for what only IPython understands."""
    installs: str
    """The shell lines with which it installs packages, but for those under a condition."""

    @property
    def code(self) -> str:
        return "\n".join(self.cells)

    def place_of(self, line: int) -> str:
        """Return the cell that holds a line of `code`, as people count them."""
        for number, cell in enumerate(self.cells, 1):
            if line <= (length := cell.count("\n") + 1):
                return f"code cell {number}, line {line}"
            line -= length
        return "last cell"


def read(name: str, path: Path) -> Notebook:
    content = text.read(path, limit=MAX_BYTES)
    try:
        document = json.loads(content)
        cells = ["".join(c["source"]) for c in document["cells"] if c["cell_type"] == "code"]
        language = document.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    except json.JSONDecodeError as error:
        raise UsageError(f"{name}, line {error.lineno}: not a notebook: {error.msg}") from None
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{name} is not a notebook of format 4: it has no list of cells") from None
    if not str(language).lower().startswith("python"):
        raise UsageError(f"{name} is a notebook in {language}; only Python ones can be run")
    cells = [cell.replace("\r\n", "\n") for cell in cells]
    installs = _INSTALL.findall("\n".join(cells))
    script = "".join(f"{line}\ntrue\n" for line in installs)  # a failed line ends no notebook
    return Notebook([_python_of(cell) for cell in cells], script)


def executed(name: str) -> str:
    return f"{name.removesuffix('.ipynb')}.executed.ipynb"


def command(name: str, source: str) -> tuple[str, ...]:
    """Return the command that runs `source` as the notebook `name`, in that one's folder."""
    options = ("--kernel", "python3", "--log-output", "--no-progress-bar")
    folder = ("--cwd", posixpath.dirname(name)) if "/" in name else ()
    return "python", "-m", "papermill", f"./{source}", f"./{executed(name)}", *options, *folder


def _python_of(cell: str) -> str:
    if re.match(r"\s*%%(?!time|capture)", cell):
        return ""
    return _MAGIC.sub(lambda magic: f"{magic[1]}pass" + "\n" * magic[0].count("\n"), cell)
