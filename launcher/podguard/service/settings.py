"""Makes a request from what the user has given, the `PODGUARD_*` variables and the settings files.

That is also their order of rank. A saved job goes before the files, and a nearer file before one
further up, setting by setting.
"""

from __future__ import annotations

import difflib
import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from podguard_entrypoint.errors import UsageError

from .. import providers
from ..model import option_values as kinds
from ..model.request import OPTIONS, Option, Request, Trait
from ..planning import gpu_names
from . import settings_files

_MOST_VALUES = 100_000
_SETTINGS = {each.key: each for each in OPTIONS if Trait.NO_SETTING not in each.traits}


class Settings(NamedTuple):
    request: Request
    given: frozenset[str]
    """The options that were given for this very command, directly or as variables."""
    warnings: list[str]


def resolve(given: Mapping[str, Any], not_from_files: Collection[str] = ()) -> Settings:
    """Return the request for values by field, which have been parsed. Raises UsageError."""
    files = list(settings_files.found(_SETTINGS))
    of_files: dict[str, Any] = {}
    layers = [from_table(file.table, f"{file.name}: ") for file in files]
    if job := _saved_job(given.get("script"), files):
        arguments = (*job.pop("arguments"), *given.get("arguments", ()))
        given = {**given, "script": job.pop("script"), "arguments": arguments}
        layers.append(job)
    for values in layers:
        if "env" in values:
            values["env"] = (*of_files.get("env", ()), *values["env"])
        of_files |= {name: value for name, value in values.items() if name not in not_from_files}
    anew = {**_from_variables(given), **given}
    if "gpu" in anew and "gpu_count" not in anew and gpu_names.parse(anew["gpu"])[1]:
        of_files.pop("gpu_count", None)  # the count in --gpu is the nearer one
    if "host" in of_files | anew and not {"provider", "resume"} & (of_files | anew).keys():
        (anew if "host" in anew else of_files)["provider"] = providers.FOR_HOSTS
    request = Request(**of_files | anew, settings_files=tuple(map(str, files)))
    if "provider" in of_files | anew or not request.resume:
        _refuse_what_its_providers_lack(request, given)
    warnings = [*_overridden_tables(of_files, anew, files), *_misspelt_variables()]
    return Settings(request, frozenset(anew), warnings)


def _refuse_what_its_providers_lack(request: Request, given: Collection[str]) -> None:
    """A settings file may hold these for another day, but who types one means it."""
    chosen = providers.listed(request.provider)
    if "host" in given and not any(each.hosts for each in chosen):
        raise UsageError(f"--host is for --provider ssh or slurm, not {request.provider}")
    if "sbatch" in given and not any(each.capabilities.spans_nodes for each in chosen):
        raise UsageError(f"--sbatch is for --provider slurm, not {request.provider}")


def variables_of_job(name: str) -> tuple[str, ...]:
    """Return a saved job's --env, if this folder still has that job."""
    files = [file for file in settings_files.found(_SETTINGS) if file.is_here and name in file.jobs]
    return tuple(_saved_job(name, files).get("env", ())) if files else ()


def _saved_job(name: str | None, files: list[settings_files.SettingsFile]) -> dict[str, Any]:
    """Return the fields of the job that has this name, or none if it names a script."""
    known = {job: file for file in files for job in file.jobs}
    if name is None or name not in known:
        if (
            known
            and name
            and not (os.path.lexists(name) or os.path.splitext(name)[1] or "/" in name)
        ):
            raise UsageError(
                f"there is no saved job or file {name!r}; the jobs are {', '.join(known)}"
            )
        return {}
    file, place = known[name], f"{known[name].name}, job {name}: "
    if not file.is_here:
        raise UsageError(f"the job {name} is saved in {file.name}; run it from that folder")
    table = dict(file.jobs[name])
    script, arguments = table.pop("script", None), table.pop("args", [])
    if script is None and not arguments:
        raise UsageError(f"{place}give it a script, or a command as args")
    try:
        words = shlex.split(arguments) if isinstance(arguments, str) else _as_texts(arguments)
        command = {"script": None if script is None else as_text(script), "arguments": words}
    except ValueError as error:
        raise UsageError(f"{place}script or args: {str(error).lower()}") from None
    return {"name": name, **from_table(table, place), **command, "saved_job": name}


def parse(option: Option, text: str) -> Any:
    if option.name == "provider":
        return ",".join(each.name for each in providers.listed(text))
    return option.kind.parse(text)


def from_table(table: Mapping[str, Any], place: str = "") -> dict[str, Any]:
    """Parse the settings of a file, or the arguments of `launch`, and return them by field."""
    values = {}
    for key, value in table.items():
        option = _SETTINGS.get(key.removesuffix("_").replace("_", "-"))
        if option is None:
            near = difflib.get_close_matches(key, _SETTINGS, n=1)
            hint = f"; did you mean {near[0]}?" if near and not isinstance(value, dict) else ""
            raise UsageError(f"{place}there is no setting {key!r}{hint}")
        try:
            values[option.name] = _from_a_table(option, value)
        except UsageError as error:
            raise UsageError(f"{place}{key}: {error}") from None
    return values


def as_text(value: Any) -> str:
    is_a_collection = isinstance(value, Iterable) and not isinstance(value, str)
    if is_a_collection or value is None or "\0" in str(value):
        raise UsageError("expected text or a number")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _from_variables(but: Collection[str]) -> dict[str, Any]:
    """A variable holds one value even of a repeatable option, since a path may have spaces."""
    values = {}
    for option in (each for each in _SETTINGS.values() if each.name not in but):
        if text := os.environ.get(option.variable):
            try:
                value = parse(option, text)
            except UsageError as error:
                raise UsageError(f"{option.variable}, for --{option.key}: {error}") from None
            values[option.name] = (value,) if option.is_repeatable else value
    return values


def _from_a_table(option: Option, value: Any) -> Any:
    if option.kind is kinds.EACH and isinstance(value, Mapping):
        return tuple(_each(name, values) for name, values in _flattened(value))
    if Trait.TABLE in option.traits and isinstance(value, Mapping):
        value = [f"{name}={as_text(item)}" for name, item in _flattened(value)]
    texts = _as_texts(value)
    if option.is_repeatable:
        return tuple(parse(option, text) for text in texts)
    if len(texts) != 1 and option.kind is not kinds.NAMES:
        raise UsageError("expected one value, not a list")
    return parse(option, ",".join(texts))


def _each(name: str, values: Any) -> Any:
    if isinstance(values, str):
        return kinds.EACH.parse(f"{name}={values}")
    return kinds.Each(name, (*_as_texts(values),))


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each key and value. To TOML, a key such as model.pt is a table within the table."""
    for name, item in table.items():
        if isinstance(item, Mapping):
            yield from _flattened(item, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", item


def _as_texts(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple | range) else [value]
    if values[_MOST_VALUES:]:
        raise UsageError(f"expected at most {_MOST_VALUES:,} values")
    return [*map(as_text, values)]


def _overridden_tables(
    of_files: Mapping[str, Any], anew: Mapping[str, Any], files: list[settings_files.SettingsFile]
) -> Iterator[str]:
    """Name the files' variables and inputs that an option has replaced with other ones."""
    for option in (each for each in OPTIONS if Trait.TABLE in each.traits and each.name in anew):
        in_files, given = (
            dict.fromkeys(each.partition("=")[0] for each in values.get(option.name, ()))
            for values in (of_files, anew)
        )
        if lost := [name for name in in_files if name not in given]:
            names = " and ".join(each.name for each in files if option.key in each.table)
            yield f"--{option.key} replaces all that {names} gives it, also {', '.join(lost)}."


def _misspelt_variables() -> Iterator[str]:
    """A budget that is silently ignored is worse than none."""
    known = [option.variable.removeprefix("PODGUARD_") for option in _SETTINGS.values()]
    given = (name.removeprefix("PODGUARD_") for name in os.environ if name.startswith("PODGUARD_"))
    for name in (name for name in given if name not in known):
        for meant in difflib.get_close_matches(name, known, 1, 0.8):
            yield f"PODGUARD_{name} means nothing; did you mean PODGUARD_{meant}?"
