"""Settings as the defaults of `run`: from files, or from the arguments of `launch`."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from podguard_entrypoint.errors import UsageError

from ..project.placeholders import Each
from . import settings_files

_TABLES = ("env", "input")
_FILES = "podguard.settings"
_MOST_VALUES = 100_000


def defaults_for(context: click.Context, known: click.Command) -> dict[str, Any]:
    """Return what the files say about a command. Their keys are the options of `known`.

    A nearer file wins, setting by setting and variable by variable.
    """
    defaults: dict[str, Any] = {}
    context.meta[_FILES] = list(settings_files.found(_options_of(known)))
    for file in context.meta[_FILES]:
        typed = as_typed(file.table, known, f"{file.name}: ")
        if "env" in typed:
            typed["env"] = [*defaults.get("env", ()), *typed["env"]]
        defaults |= typed
    return {p.name: defaults[p.name] for p in context.command.params if p.name in defaults}


def files_read(context: click.Context) -> tuple[str, ...]:
    return tuple(map(str, context.meta.get(_FILES, ())))


def is_needed(context: click.Context, arguments: Sequence[str]) -> bool:
    """Whether the file is to be read. Help and completion work even if it has a mistake."""
    return not (context.resilient_parsing or {"-h", "--help"} & set(arguments))


def as_typed(table: Mapping[str, Any], known: click.Command, place: str = "") -> dict[str, Any]:
    """Check settings, and return them by parameter, as they would come from the command line."""
    options, typed = _options_of(known), {}
    for key, value in table.items():
        option = options.get(key.replace("_", "-"))
        if option is None:
            near = difflib.get_close_matches(key, options, n=1)
            hint = f"; did you mean {near[0]}?" if near and not isinstance(value, dict) else ""
            raise UsageError(f"{place}there is no setting {key!r}{hint}")
        try:
            typed[str(option.name)] = _option_value(option, value)
            option.type_cast_value(click.Context(known), typed[str(option.name)])
        except click.BadParameter as error:
            raise UsageError(f"{place}{key}: {error.message}") from None
    return typed


def converted(context: click.Context, typed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that the command's function would get for these settings."""
    options = {str(option.name): option for option in context.command.params}
    return {name: options[name].type_cast_value(context, value) for name, value in typed.items()}


def overridden_tables(context: click.Context) -> Iterator[str]:
    """Name the file's variables and inputs that an option has replaced with other ones."""
    for option in _TABLES:
        in_the_file, given = (
            dict.fromkeys(each.partition("=")[0] for each in values.get(option, ()))
            for values in (context.default_map or {}, context.params)
        )
        if lost := [name for name in in_the_file if name not in given]:
            files = " and ".join(each.name for each in context.meta[_FILES] if option in each.table)
            yield f"--{option} replaces all that {files} gives it, also {', '.join(lost)}."


def misspelt_variables(command: click.Command) -> list[str]:
    """Find the `PODGUARD_*` variables that look like typos.

    A budget that is silently ignored is worse than none.
    """
    known = [
        str(param.envvar).removeprefix("PODGUARD_") for param in command.params if param.envvar
    ]
    given = (name.removeprefix("PODGUARD_") for name in os.environ if name.startswith("PODGUARD_"))
    near = {
        name: difflib.get_close_matches(name, known, 1, 0.8) for name in given if name not in known
    }
    return [
        f"PODGUARD_{name} means nothing; did you mean PODGUARD_{found[0]}?"
        for name, found in near.items()
        if found
    ]


def _options_of(command: click.Command) -> dict[str, click.Option]:
    return {p.opts[-1][2:]: p for p in command.params if isinstance(p, click.Option) and p.envvar}


def _option_value(option: click.Option, value: Any) -> Any:
    if option.name == "each" and isinstance(value, Mapping):
        return [_each(name, values) for name, values in _flattened(value)]
    if option.name in _TABLES and isinstance(value, Mapping):
        value = [f"{name}={as_text(item)}" for name, item in _flattened(value)]
    values = _as_texts(value)
    if option.multiple:
        return values
    if len(values) != 1 and option.name not in ("gpu", "provider"):
        raise click.BadParameter("expected one value, not a list")
    return ",".join(values)


def _each(name: str, values: Any) -> Each | str:
    return f"{name}={values}" if isinstance(values, str) else Each(name, (*_as_texts(values),))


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
        raise click.BadParameter(f"expected at most {_MOST_VALUES:,} values")
    return [*map(as_text, values)]


def as_text(value: Any) -> str:
    is_a_collection = isinstance(value, Iterable) and not isinstance(value, str)
    if is_a_collection or value is None or "\0" in str(value):
        raise click.BadParameter("expected text or a number")
    return str(value).lower() if isinstance(value, bool) else str(value)
