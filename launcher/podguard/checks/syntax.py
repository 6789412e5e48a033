"""Whether the job's script is there, and whether it and the modules that it imports compile."""

from __future__ import annotations

import ast
import difflib
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from podguard_entrypoint import versions
from podguard_entrypoint.probes.sources import LARGEST_PARSED, Chance
from podguard_entrypoint.versions import Version

from ..project.job import Job
from ..requirements.steps import Problem

_F_STRING_WITH_QUOTES = r"""\b[rR]?[fF][rR]?(?P<quote>["']).*\{[^}]*((?P=quote)|\\|#|$)"""
_NEWER_SYNTAX = {
    (3, 12): rf"^\s*(type \w+|(async )?def \w+\[|class \w+\[)|{_F_STRING_WITH_QUOTES}",
    (3, 14): r"""\b[rR]?[tT][rR]?["']|^\s*except\*? [\w.]+,""",
    (3, 15): r"^\s*lazy |[\[{(]\*.* for ",
}


def missing_script(job: Job) -> Iterator[Problem]:
    name, selection = job.code.script, job.selection
    if not name or name == "." or os.path.isabs(name) or selection.has(name):
        return
    if name.startswith("../"):
        why = "which lies outside the folder that is uploaded"
    elif (selection.root / name).exists():
        why = f"which is ignored and stays at home; add --include {shlex.quote(name)}"
    else:
        near = difflib.get_close_matches(name, list(selection.files)[:5000], n=1, cutoff=0.75)
        why = (
            f"but there is no such file; did you mean {near[0]}?"
            if near
            else "but there is no such file"
        )
    message = f"The command names {name}, {why}{'' if why.endswith('?') else '.'}"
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


def _error_in(source: str | bytes, older_python: Version = ()) -> SyntaxError | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if older_python:
                ast.parse(source, feature_version=(older_python[0], older_python[1]))
            else:
                awaits = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT * isinstance(
                    source, str
                )  # as in a notebook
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
