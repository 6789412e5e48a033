"""Checks the part of a request that makes it a batch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from podguard_entrypoint import command_line
from podguard_entrypoint.errors import UsageError

from ..project import placeholders
from ..project.placeholders import Each
from ..providers import keys
from ..records.batch import Variations

MOST_JOBS = 1000
MOST_AT_ONCE = 50
_PLACES = {"script": "the script's name", "env": "a variable's name"}
_BRACKETS = (("(", ")"), ("[", "]"), ("{", "}"))
_QUOTED_OR_NOT = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?:\\.|[^'"\\])+""", re.S)
_SPECIAL_WITHIN = {"'": "'", '"': r'["$`\\]'}
_OF_RESULTS = ("collect", "checkpoint_dir", "output")


def read(
    each: Sequence[Each], parallel: int, arguments: Sequence[str], options: Mapping[str, Any]
) -> Variations:
    """Return how the jobs differ, or raise UsageError. `options` are the request's others."""
    values = _values(each)
    assigned = {text.partition("=")[0]: text.partition("=")[2] for text in options["env"]}
    variables = {n: text for n, text in assigned.items() if placeholders.names_in(text, values)}
    variations = Variations(values, parallel, tuple(arguments), variables)
    if variations.count > MOST_JOBS:
        raise UsageError(
            f"--each makes {variations.count:,} jobs, and a batch can have {MOST_JOBS:,}"
        )
    if parallel > MOST_AT_ONCE:
        raise UsageError(f"--parallel can be {MOST_AT_ONCE} at most")
    _refuse_names_elsewhere(values, options)
    used = placeholders.names_in(" ".join((*arguments, *variables.values())), values)
    if unused := [name for name in values if name not in used]:
        raise UsageError(
            f"--each {unused[0]} is never used, so its jobs would be the same; write "
            f"{{{unused[0]}}} in the arguments after --, or in --env NAME={{{unused[0]}}}"
        )
    if options["volume"] and os.path.isabs(options["checkpoint_dir"] or ""):
        raise UsageError(
            "all jobs would share this --checkpoint-dir on the volume; give a relative path, of "
            "which each job has its own"
        )
    return variations


def refuse_values_as_code(variations: Variations, command: Sequence[str]) -> None:
    """Refuse a value that a shell would split, expand or run. `command` is the first job's."""
    written = (*variations.start_of(tuple(command)), *variations.arguments)
    for line in command_line.shell_lines(written):
        for part in _QUOTED_OR_NOT.findall(line):
            special = re.compile(_SPECIAL_WITHIN.get(part[0], r"[^\w@%+=:,./-]"))
            for name in sorted(placeholders.names_in(part, variations.values)):
                for value in filter(special.search, variations.values[name]):
                    variable = re.sub(r"\W", "_", name.upper())
                    raise UsageError(
                        f"a shell would take {value!r} of --each {name} for code; pass it with "
                        f"--env '{variable}={{{name}}}', and write \"${variable}\" in its line"
                    )


def refuse_secrets(variations: Variations, secrets: Mapping[str, str]) -> None:
    for name, values in variations.values.items():
        for variable in (each for each in secrets if secrets[each] in "\0".join(values)):
            raise UsageError(
                f"--each {name} holds the value of {variable}, and a batch shows and stores its "
                f"values; pass it with --env {variable}"
            )


def warnings_of(variations: Variations) -> Iterator[str]:
    """Point out what is allowed, but would waste a whole batch if it is a slip."""
    values = variations.values
    texts = " ".join((*variations.arguments, *variations.variables.values()))
    for text in dict.fromkeys(placeholders.lookalikes_in(texts, values)):
        yield f"{text} stands for no value of --each, and reaches every job as it is."
    for name, listed in values.items():
        if cut := next(
            (v for v in listed if any(v.count(a) > v.count(b) for a, b in _BRACKETS)), None
        ):
            yield f"--each {name} has the value {cut!r}. Write a comma inside a value as \\,"


def _values(each: Sequence[Each]) -> dict[str, tuple[str, ...]]:
    values: dict[str, tuple[str, ...]] = {}
    for name, listed in each:
        if not placeholders.is_a_name(name):
            raise UsageError(f"--each takes NAME=A,B, and {name!r} is not a name")
        if name in values:
            raise UsageError(f"--each {name} is given twice; list its values as {name}=A,B")
        if not listed:
            raise UsageError(f"--each {name} has no values")
        if keys.is_among(listed):
            raise UsageError(f"--each {name} holds your account key, which must not enter a pod")
        values[name] = listed
    return values


def _refuse_names_elsewhere(values: Mapping[str, object], options: Mapping[str, Any]) -> None:
    """Refuse a name that would stay as it is. In --collect, that would lose the results."""
    for option, text in _texts(options):
        fixed = text.partition("=")[0] if option == "env" else text
        if names := placeholders.names_in(fixed, values):
            place = _PLACES.get(option) or f"--{option.replace('_', '-')}"
            raise UsageError(
                f"{{{min(names)}}} stands for a value only after -- and in --env, not in {place}"
                + "; each job has a folder and results of its own" * (option in _OF_RESULTS)
            )


def _texts(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for option, value in options.items():
        items = value if isinstance(value, tuple) else (value,)
        yield from ((option, item) for item in items if isinstance(item, str))
