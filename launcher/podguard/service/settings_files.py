"""The files that hold settings: the user's own, those above this folder, and this folder's."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from podguard_entrypoint.errors import UsageError

from ..model.request import OPTIONS, Trait
from ..system import text

_NAMES = ("pyproject.toml", "podguard.toml")
_OF_ONE_FOLDER = [each.key for each in OPTIONS if Trait.OF_ONE_FOLDER in each.traits]
_PATHS_AT_HOME = [each.key for each in OPTIONS if Trait.PATH_AT_HOME in each.traits]


class SettingsFile(NamedTuple):
    name: str
    table: dict[str, Any]
    jobs: dict[str, Any]
    """The table of each saved job."""
    is_here: bool = False
    """Whether it lies in the current folder."""
    passed_over: tuple[str, ...] = ()

    def __str__(self) -> str:
        passed_over = ", ".join(self.passed_over)
        return f"{self.name} (but for its {passed_over})" if passed_over else self.name


def found(settings: Collection[str]) -> Iterator[SettingsFile]:
    """Yield those that say anything, the weakest first. `settings` are the names of all."""
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "podguard/config.toml")
    if table := _read(own, settings):
        if "jobs" in table:
            raise UsageError(f"{own}: a saved job belongs in its project's settings")
        yield SettingsFile(str(own), table, {})
    for folder in reversed(list(_folders_up_to_the_top())):
        for path in (Path(os.path.relpath(folder / name)) for name in _NAMES):
            if table := _read(path, settings):
                jobs = table.pop("jobs", {})
                if not (isinstance(jobs, dict) and all(type(e) is dict for e in jobs.values())):
                    raise UsageError(f"{path}: write a saved job as a table, such as [jobs.train]")
                here = SettingsFile(str(path), table, jobs, is_here=True)
                yield _inherited(path, table, jobs) if path.parent.parts else here


def _folders_up_to_the_top() -> Iterator[Path]:
    """Yield this folder and those above, up to the checkout's top or the user's home.

    Outside a checkout, a folder that anyone may write to, such as /tmp, ends the search.
    """
    here = Path.cwd()
    for folder in (here, *here.parents):
        is_the_top = (folder / ".git").is_dir()
        if folder != here and not is_the_top and folder.stat().st_mode & 0o002:
            return
        yield folder
        if is_the_top or folder == Path.home():
            return


def _read(path: Path, settings: Collection[str]) -> dict[str, Any]:
    """Return a file's settings. A number with a point stays as it is written."""
    content = text.read(path) if os.path.isfile(path) else ""
    is_shared = path.name == "pyproject.toml"
    if is_shared and "podguard" not in content:
        return {}
    document = text.parse_toml(content, str(path), parse_float=str)
    tools = document.pop("tool", {})
    tables = [] if is_shared else [document.pop("podguard", {}), document]
    tables.append(tools.get("podguard", {}) if isinstance(tools, dict) else tools)
    if not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{path}: podguard's settings must be a table")
    table = {key.replace("_", "-"): value for each in tables for key, value in each.items()}
    jobs = table["jobs"].values() if isinstance(table.get("jobs"), dict) else ()
    envs = (each.get("env") for each in (table, *jobs) if isinstance(each, dict))
    if re.search(r"(?m)^\s*\[([\w-]+\.)*env\]", content):
        names = (name for env in envs if isinstance(env, dict) for name in env)
        for name in (name for name in names if name.replace("_", "-") in settings):
            raise UsageError(
                f"{path}: {name} stands below [env], so it would be a variable of the job; "
                "move it above that line"
            )
    return table


def _inherited(path: Path, table: dict[str, Any], jobs: dict[str, Any]) -> SettingsFile:
    def from_here(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(from_here, value)]
        is_relative = isinstance(value, str) and not re.match(r"~|\w+:/", value)
        return str(path.parent / value) if is_relative else value

    kept = {
        key: from_here(value) if key in _PATHS_AT_HOME else value
        for key, value in table.items()
        if key not in _OF_ONE_FOLDER
    }
    return SettingsFile(
        str(path), kept, jobs, passed_over=tuple(key for key in table if key not in kept)
    )
