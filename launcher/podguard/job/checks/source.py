"""Whether the job's script is there and compiles, and whether the pod will have what it imports."""

from __future__ import annotations

import ast
import difflib
import os
import posixpath
import re
import shlex
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from packaging.utils import canonicalize_name

from podguard_entrypoint import versions
from podguard_entrypoint.gate.probes.needs import prepares_its_imports
from podguard_entrypoint.gate.probes.sources import LARGEST_PARSED, Chance, Import
from podguard_entrypoint.versions import Version

from ... import data
from ...system.units import first_few
from ..assembly import Job
from ..requirements.steps import Problem

_F_STRING_WITH_QUOTES = r"""\b[rR]?[fF][rR]?(?P<quote>["']).*\{[^}]*((?P=quote)|\\|#|$)"""
_NEWER_SYNTAX = {
    (3, 12): rf"^\s*(type \w+|(async )?def \w+\[|class \w+\[)|{_F_STRING_WITH_QUOTES}",
    (3, 14): r"""\b[rR]?[tT][rR]?["']|^\s*except\*? [\w.]+,""",
    (3, 15): r"^\s*lazy |[\[{(]\*.* for ",
}
_SHOWN = 4


def missing_script(job: Job) -> Iterator[Problem]:
    name, selection = job.code.script, job.selection
    if not name or name == "." or os.path.isabs(name) or selection.has(name):
        return
    if name.startswith("../"):
        why = "which lies outside the folder that is uploaded."
    elif (selection.root / name).exists():
        why = f"which is ignored and stays at home; add --include {shlex.quote(name)}."
    else:
        near = difflib.get_close_matches(name, list(selection.files)[:5000], n=1, cutoff=0.75)
        hint = f"; did you mean {near[0]}?" if near else "."
        why = f"but there is no such file{hint}"
    message = f"The command names {name}, {why}"
    yield Problem(message, job.code.entry.is_sure and not job.setup_makes_files)


def missing_module(job: Job) -> Iterator[Problem]:
    """Point out a `python -m` that names no module of one of the project's own packages."""
    module, start = job.code.entry.module or "", f"{job.code.workdir}/".removeprefix("./")
    files = [name.removeprefix(start) for name in job.selection.files if name.startswith(start)]
    path, top = module.replace(".", "/"), module.partition(".")[0]
    own = [
        name.removesuffix(".py")
        for name in files
        if name.startswith(f"{top}/") and name.endswith(".py")
    ]
    if own and not any(name.startswith((f"{path}.", f"{path}/")) for name in files):
        near = difflib.get_close_matches(path, own[:5000], n=1, cutoff=0.75)
        hint = f"; did you mean {near[0].replace('/', '.')}?" if near else "."
        is_certain = f"{top}/__init__" in own and not job.setup_makes_files
        yield Problem(f"The command names {module}, but {top} has no such module{hint}", is_certain)


def syntax_errors(job: Job, python: str) -> Iterator[Problem]:
    """`python` is the pod's version, or empty if that is unknown."""
    code, pods = job.code, versions.parse(python)
    may_be_patched = bool(job.unknown_installer or code.notebook)
    for path, text in code.source.texts.items():
        if len(text) > LARGEST_PARSED or (path and not job.selection.has(code.name_of(path))):
            continue
        if error := _error_in(Path(path).read_bytes() if path else text):
            place = code.place_of(path, error.lineno or 0)
            is_run = code.source.chances[path] is Chance.SURE and code.entry.is_sure
            if (needed := _python_that_may_accept(error, text)) is None or () < pods < needed:
                yield Problem(f"{place}: {_words(error)}.", is_run and not may_be_patched)
            elif not pods:
                doubt = f"It may need Python {versions.show(needed)}"
                yield Problem(f"{place}: {_words(error)}. {doubt}, and the pod's is not known.")
        elif (3, 7) <= pods < sys.version_info[:2] and (error := _error_in(text, pods)):
            place = code.place_of(path, error.lineno or 0)
            yield Problem(f"{place}: {_words(error)}, and the pod has Python {python}.")


def left_at_home(job: Job) -> Iterator[Problem]:
    """Point out the job's own modules that are imported and not uploaded."""
    code = job.code
    for path, chance in code.source.chances.items():
        name = code.name_of(path)
        if path and name != code.script and chance >= Chance.LIKELY and not job.selection.has(name):
            advice = "" if name.startswith("../") else f" Add --include {shlex.quote(name)}."
            yield Problem(f"{name} is imported, but stays at home.{advice}")


def not_on_the_path(job: Job, pod_env: Mapping[str, str]) -> Iterator[Problem]:
    """Point out a package under src/ that the job imports, and that nothing installs."""
    code = job.code
    is_installed = job.unknown_installer or any(step.local_packages for step in job.steps)
    sets_its_path = (
        "src" in pod_env.get("PYTHONPATH", "")
        or "PYTHONPATH" in " ".join(job.task.command)
        or any("sys.path" in line for _, line, _ in job.lines())
    )
    if is_installed or sets_its_path or str(code.entry.script).startswith("src/"):
        return
    home = posixpath.dirname(code.script or "")
    for imported in code.source.imports:
        beside, under_src = (
            any(map(job.selection.has, (path, f"{path}.py")))
            for path in (
                posixpath.join(home, imported.name),
                posixpath.normpath(f"{code.workdir}/src/{imported.name}"),
            )
        )
        if imported.is_local and imported.chance >= Chance.LIKELY and under_src and not beside:
            place = code.place_of(imported.path, imported.line)
            yield Problem(
                f"{place}: {imported.name} lies under src, and nothing "
                "installs it. Add --after-setup 'pip install -e .' or --env PYTHONPATH=src."
            )
            return


def foreign(job: Job, at_least: Chance = Chance.LIKELY) -> list[Import]:
    """Return the first import of each package that is neither Python's nor the project's."""
    known = {"", "__main__", *job.selection.stems, *job.selection.links, *sys.stdlib_module_names}
    found: dict[str, Import] = {}
    for imported in job.code.source.imports:
        if imported.chance >= at_least and not imported.is_local and imported.name not in known:
            found.setdefault(imported.name, imported)
    return list(found.values())


def package_names(module: str) -> list[str]:
    """Return the names that the package of a module is known to have, or likely has."""
    name = canonicalize_name(module.strip("_"))
    return [name, *data.load("packages")["imported_as"].get(name, ())]


def unprovided(job: Job, packages: Collection[str]) -> Iterator[Problem]:
    """`packages` are all that the pod is known to have."""
    sure = () if prepares_its_imports(job.code.source) else foreign(job, Chance.SURE)
    missing = [imported for imported in sure if not _seems_provided(imported.name, packages)]
    if missing:
        listed = [
            f"{imported.name} ({job.code.place_of(imported.path, imported.line)})"
            for imported in missing
        ]
        doubt = "" if job.lock else "Unless the image does, the job fails at the import."
        yield Problem(
            f"No requirement seems to provide {first_few(listed, _SHOWN)}. "
            + (doubt or "A job with a uv.lock gets none of the image's packages.")
        )


def _error_in(source: str | bytes, older_python: Version = ()) -> SyntaxError | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if older_python:
                ast.parse(source, feature_version=(older_python[0], older_python[1]))
            else:
                is_a_notebook = isinstance(source, str)
                awaits = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if is_a_notebook else 0
                compile(source, "", "exec", awaits, dont_inherit=True)
    except SyntaxError as error:
        return error
    except ValueError as error:
        return SyntaxError(str(error))
    except (RecursionError, MemoryError):
        pass
    return None


def _python_that_may_accept(error: SyntaxError, text: str) -> Version | None:
    """Return a Python, newer than ours, with syntax like that of the line at fault."""
    line = "".join(text.split("\n")[(error.lineno or 0) - 1 : error.lineno or 0])
    for python, pattern in _NEWER_SYNTAX.items():
        is_f_string = python == (3, 12) and error.msg.startswith("f-string")
        if python > sys.version_info[:2] and (is_f_string or re.search(pattern, line)):
            return python
    return None


def _words(error: SyntaxError) -> str:
    if re.search(r"null bytes|unicode error.*codec can't decode byte 0x|Non-UTF-8", error.msg):
        return "Python cannot read this encoding; save the file as UTF-8"
    return f"{type(error).__name__}: {error.msg.rstrip('.?')}"


def _seems_provided(module: str, packages: Collection[str]) -> bool:
    """Whether some package's name holds the module's. Names often differ, so this is generous."""
    letters = [re.sub(r"^py(?=...)|-", "", name) for name in package_names(module)]
    return any(letter in package.replace("-", "") for package in packages for letter in letters)
