"""Digests of what a job's setup and its gate depend on, so that a kept pod can skip them."""

from __future__ import annotations

import fnmatch
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from podguard_entrypoint.gate import command_line
from podguard_entrypoint.protocol.messages import Fingerprints, Install

from ..model.batch import Variations
from ..model.plan import Task
from . import variations as placeholders
from .assembly import Job

_FOR_BUILDS = re.compile(
    r"(^|/)((requirements|constraints)([^/]*|/[^/]+)\.(txt|in)|environment[^/]*\.ya?ml"
    r"|pyproject\.toml|setup\.(py|cfg)|(uv|pip)\.(toml|conf)|\.python-version|Pipfile|Cargo\.toml"
    r"|(GNU)?[Mm]akefile|CMakeLists\.txt|meson\.build)$"
    r"|\.(lock|whl|c|cc|cpp|cu|cuh|h|hpp|pyx|pxd|rs|cmake)$"
)
_FOR_TOOLS = re.compile(
    r"(PIP|UV|CONDA|CMAKE|CUDA|CUDNN|CUBLAS|NVIDIA|NCCL|HIP|HSA|ROCR?M?|LD|(PY)?TORCH|TRITON|XLA|JAX|TF)_"
    r"|PYTHON|(PATH|CC|CXX|\w*FLAGS)$"
)
_NAMES_OTHER_FILES = (".sh", ".bash", ".txt", ".in")
_WORD = re.compile(r"((?:-e|--editable|--find-links)[ =]+)?([\w./@+*?-]+)")
_COPIED_BY_UV = re.compile(
    r"""^(?!.*editable).*(?:\bpath *= *["']|@ *file:(?://)?)([^"']+)""", re.M
)
_COMMENT = re.compile(r"(?<!\S)#.*")
_QUOTED = re.compile(r"""["']([\w./ -]+)["']""")
_MAY_READ_ANYTHING = r"[$`]|\bcd\b|(?<!-e) \./?([\s;]|$)"
_LARGEST_READ = 1 << 20


def fingerprints_of(
    job: Job,
    task: Task,
    *,
    may_swap_torch: bool,
    fetched: Sequence[str] = (),
) -> Fingerprints:
    """Return the digests of what the job's setup and gate depend on.

    `fetched` has a digest for each input from a bucket that setup may read.
    """
    inputs = _inputs_of_setup(job, task)
    # The rest of the order follows from these, or changes with the index and what is known.
    install = task.install or Install()
    inherited = install.inherited_packages if install.python else ()
    asked = (install.arguments, install.lock, install.without_uv, install.python, inherited)
    of_setup = (asked, task.setup, task.python, task.workdir, may_swap_torch)
    made_here = {n: text for n, text in job.selection.generated.items() if not n.endswith(".ipynb")}
    setup = _digest(of_setup, made_here, fetched, inputs.contents(), inputs.variables())
    inputs.follow(" ".join((*task.command[:1], *task.require)))
    if task.smoke:
        inputs.add_folder(".")
    of_the_gate = (job.needs, task.command[:1], task.require, task.smoke)
    return Fingerprints(setup, _digest(setup, of_the_gate, inputs.contents()))


def is_for_builds(name: str) -> bool:
    return bool(_FOR_BUILDS.search(name))


def with_what_depends_on_them(variations: Variations, job: Job, task: Task) -> Variations:
    """Find the names of a batch whose values may change setup, or what the gate has to prove."""

    def names_in(variables: Iterable[str]) -> set[str]:
        texts = (variations.variables.get(name, "") for name in variables)
        return placeholders.names_in(" ".join(texts), variations.values)

    def program(settings: dict[str, str]) -> object:
        arguments = [placeholders.fill(word, settings) for word in variations.arguments]
        command = (*variations.start_of(task.command), *arguments)
        return command[0], command_line.parse(command).entry

    first = {name: values[0] for name, values in variations.values.items()}
    of_setup = names_in(_inputs_of_setup(job, task).variables())
    of_the_gate = of_setup | names_in(variations.variables if task.smoke else ())
    for name, values in variations.values.items():
        if len({program(first | {name: value}) for value in values}) > 1:
            of_the_gate.add(name)
    return replace(
        variations,
        variables={name: text for name, text in variations.variables.items() if name in task.env},
        of_setup=tuple(sorted(of_setup)),
        of_the_gate=tuple(sorted(of_the_gate)),
    )


def for_other_values(
    first: Fingerprints, of_setup: Sequence[str], of_the_gate: Sequence[str]
) -> Fingerprints:
    """Return the fingerprints of a batch's job, from the first job's and its own values."""
    return Fingerprints(
        _digest(first.setup, of_setup) if of_setup else first.setup,
        _digest(first.gate, of_the_gate) if of_the_gate else first.gate,
    )


class _Inputs:
    """The project's files that some commands may read."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._names: set[str] = set()
        self._whole_folders: set[str] = set()
        self._texts: list[str] = []

    def follow(self, text: str, folder: str = "") -> None:
        """Add the files and folders that commands name, but not a package installed as editable."""
        self._texts.append(text)
        bases = (self._job.task.workdir, folder or self._job.task.workdir)
        for line in _COMMENT.sub("", text).split("\n"):
            copies_it = re.search(r"install|build|pip|^\s*\.(\[|\s*$)", line)
            quoted = (("", word) for word in _QUOTED.findall(line))
            for option, word in (*_WORD.findall(line), *quoted):
                places = {posixpath.normpath(posixpath.join(base, word)) for base in bases}
                for name in places if not option and (copies_it or word != ".") else ():
                    self._add_place(name)

    def add(self, names: Iterable[str]) -> None:
        for name in set(names):
            if name in self._names:
                continue
            self._names.add(name)
            if name.endswith("pyproject.toml"):
                paths = _COPIED_BY_UV.findall(self._text(name))
                for place in {posixpath.normpath(f"{name}/../{path}") for path in paths} - {"."}:
                    self.add_folder(place)
            elif name.endswith(_NAMES_OTHER_FILES):
                self.follow(self._text(name), posixpath.dirname(name))

    def contents(self) -> dict[str, str]:
        """Tell small files by their content, so that saving one unchanged changes nothing."""
        stamps, folders = self._job.selection.stamps, self._whole_folders
        starts = tuple("" if folder == "." else f"{folder}/" for folder in folders)
        below = {name: stamp for name, stamp in stamps.items() if name.startswith(starts)}
        return below | {name: self._text(name) or stamps[name] for name in self._names}

    def variables(self) -> dict[str, str]:
        text = "\n".join(self._texts)
        env = self._job.task.env
        return {
            name: env[name]
            for name in env
            if self._job.task.setup or _FOR_TOOLS.match(name) or name in text
        }

    def _add_place(self, name: str) -> None:
        selection, name = self._job.selection, self._job.selection.behind_links(name)
        if "*" in name or "?" in name:
            self.add(fnmatch.filter(selection.stamps, name) if name.strip("*?") else ())
        elif name in selection.stamps:
            self.add([name])
        else:
            self.add_folder(name)

    def add_folder(self, name: str) -> None:
        if not name.startswith(("/", "..")) and os.path.isdir(self._job.selection.root / name):
            self._whole_folders.add(name)

    def _text(self, name: str) -> str:
        path = self._job.selection.path_of(name)
        is_small = path.stat().st_size <= _LARGEST_READ
        return path.read_text("utf-8", "surrogateescape") if is_small else ""


def _inputs_of_setup(job: Job, task: Task) -> _Inputs:
    """Return what setup may read. Only pip and plain commands such as `wget` can be followed."""
    inputs = _Inputs(job)
    inputs.follow(f"install {' '.join(task.install.arguments if task.install else ())}")
    inputs.follow(task.setup or "")
    if job.unknown_installer or re.search(_MAY_READ_ANYTHING, task.setup or ""):
        inputs.add_folder(".")
    if task.install or task.setup:
        own = job.selection.stamps.keys() - job.selection.inherited
        inputs.add(filter(is_for_builds, own))
    return inputs


def _digest(*values: Any) -> str:
    def plain(value: Any) -> Any:
        return dict(value) if hasattr(value, "items") else sorted(value)

    return hashlib.sha256(json.dumps(values, sort_keys=True, default=plain).encode()).hexdigest()
