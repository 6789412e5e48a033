"""The packages that a job imports and that its Python cannot find."""

from __future__ import annotations

from itertools import islice
from typing import Sequence

from ...child import Child, Send
from ..tables import packages
from .files import entries
from .needs import prepares_its_imports
from .pythons import Python
from .sources import Chance, Import, JobSource

_DEADLINE = 60
_MAX_FOLDERS = 500


def absent(source: JobSource, python: Python, folders: Sequence[str]) -> list[Import]:
    """Return the first import of each absent package that is sure to run or that is for the GPU.

    `folders` are those of the job. One that may change its own path is sure of nothing.
    """
    wanted: dict[str, Import] = {}
    for imported in sorted(source.imports, key=lambda each: -each.chance):
        is_for_the_gpu = imported.chance is Chance.LIKELY and packages.is_known(imported.name)
        if not imported.is_local and (imported.chance is Chance.SURE or is_for_the_gpu):
            wanted.setdefault(imported.name, imported)
    listed = {e.name.partition(".")[0] for f in (*folders, *python.paths) for e in entries(f)}
    doubtful = [name for name in wanted if name not in listed and name != "__main__"]
    lacking = [wanted[name] for name in _not_found_by(python, doubtful)]
    own = _modules_under(".") if lacking else set()
    if lacking and prepares_its_imports(source):
        for_the_gpu = (e for e in lacking if packages.is_known(e.name) and e.name not in own)
        return [imported._replace(chance=Chance.LIKELY) for imported in for_the_gpu]
    return [
        imported
        for imported in lacking
        if packages.is_known(imported.name) or imported.name not in own
    ]


def work(names: list[str], send: Send) -> None:
    """Be the child that asks the job's Python, whose import hooks may find more."""
    import importlib.util

    send({"lacking": [name for name in names if importlib.util.find_spec(name) is None]})


def _modules_under(top: str) -> set[str]:
    """Return the names of the job's own files and folders, to which it may find a way."""
    folders = [top]
    names: set[str] = set()
    for folder in islice(folders, _MAX_FOLDERS):  # which grows meanwhile, the nearest first
        visible = [entry for entry in entries(folder) if not entry.name.startswith(".")]
        names.update(entry.name.partition(".")[0] for entry in visible)
        folders += [entry.path for entry in visible if entry.is_dir(follow_symlinks=False)]
    return names


def _not_found_by(python: Python, names: list[str]) -> list[str]:
    if not names:
        return []
    try:
        with Child.of_module("gate.probes.imports", names, python=python.executable) as child:
            return list((child.receive(_DEADLINE) or {}).get("lacking", ()))
    except OSError:  # TimeoutError is one
        return []
