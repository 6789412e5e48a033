"""Imports that nothing in the pod will provide."""

from __future__ import annotations

import posixpath
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping

from packaging.utils import canonicalize_name

from podguard_entrypoint.probes.needs import prepares_its_imports
from podguard_entrypoint.probes.sources import Chance, Import

from .. import data
from ..project.job import Job
from ..requirements.steps import Problem

_SHOWN = 4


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
    for each in code.source.imports:
        beside, under_src = (
            any(map(job.selection.has, (path, f"{path}.py")))
            for path in (
                posixpath.join(home, each.name),
                posixpath.normpath(f"{code.workdir}/src/{each.name}"),
            )
        )
        if each.is_local and each.chance >= Chance.LIKELY and under_src and not beside:
            yield Problem(
                f"{code.place_of(each.path, each.line)}: {each.name} lies under src, and nothing "
                "installs it. Add --after-setup 'pip install -e .' or --env PYTHONPATH=src."
            )
            return


def foreign(job: Job, at_least: Chance = Chance.LIKELY) -> list[Import]:
    """Return the first import of each package that is neither Python's nor the project's."""
    known = {"", "__main__", *job.selection.stems, *job.selection.links, *sys.stdlib_module_names}
    found: dict[str, Import] = {}
    for each in job.code.source.imports:
        if each.chance >= at_least and not each.is_local and each.name not in known:
            found.setdefault(each.name, each)
    return list(found.values())


def package_names(module: str) -> list[str]:
    """Return the names that the package of a module is known to have, or likely has."""
    name = canonicalize_name(module.strip("_"))
    return [name, *data.load("packages")["imported_as"].get(name, ())]


def unprovided(job: Job, packages: Collection[str]) -> Iterator[Problem]:
    """`packages` are all that the pod is known to have."""
    sure = () if prepares_its_imports(job.code.source) else foreign(job, Chance.SURE)
    missing = [each for each in sure if not _seems_provided(each.name, packages)]
    if missing:
        listed = [f"{each.name} ({job.code.place_of(each.path, each.line)})" for each in missing]
        more = f" and {len(listed) - _SHOWN} more" if len(listed) > _SHOWN else ""
        doubt = "" if job.lock else "Unless the image does, the job fails at the import."
        yield Problem(
            f"No requirement seems to provide {', '.join(listed[:_SHOWN])}{more}. "
            + (doubt or "A job with a uv.lock gets none of the image's packages.")
        )


def _seems_provided(module: str, packages: Collection[str]) -> bool:
    """Whether some package's name holds the module's. Names often differ, so this is generous."""
    letters = [re.sub(r"^py(?=...)|-", "", name) for name in package_names(module)]
    return any(each in package.replace("-", "") for package in packages for each in letters)
