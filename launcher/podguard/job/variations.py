"""The values of `--each`, where `{NAME}` stands for them, and the checks of a batch."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate import command_line

from ..model.batch import Variations
from ..model.option_values import Each
from ..model.request import OPTIONS, Request
from ..providers import keys

MOST_JOBS = 1000
MOST_AT_ONCE = 50
_PLACES = {"script": "the script's name", "env": "a variable's name"}
_BRACKETS = (("(", ")"), ("[", "]"), ("{", "}"))
_QUOTED_OR_NOT = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?:\\.|[^'"\\])+""", re.S)
_SPECIAL_WITHIN = {"'": "'", '"': r'["$`\\]'}
_OF_RESULTS = ("collect", "checkpoint_dir", "output")
_NAME = r"[^\W\d][\w.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_NAME})\}}")  # ${NAME} is the shell's, or Hydra's


def is_a_name(text: str) -> bool:
    return bool(re.fullmatch(_NAME, text))


def names_in(text: str, names: Collection[str]) -> set[str]:
    return {name for name in _PLACEHOLDER.findall(text) if name in names}


def lookalikes_in(text: str, names: Collection[str]) -> list[str]:
    """Return what may have been meant to stand for a value, such as {sead} or {lr:.0e}."""
    found = re.finditer(rf"(?<!\$)\{{({_NAME})([:!][^{{}}]*)?\}}", text)
    return [each[0] for each in found if (each[1] in names) == bool(each[2])]


def fill(text: str, settings: Mapping[str, str]) -> str:
    """Put in the values. They are not searched for names in turn, and other braces stay."""
    return _PLACEHOLDER.sub(lambda found: settings.get(found[1], found[0]), text)


def read(request: Request) -> Variations | None:
    """Return how the jobs of a batch differ, or None for a single job. Raises UsageError."""
    if not request.each:
        return None
    if request.schedule or (request.resume and not request.retries):
        why = "a schedule starts one run" if request.schedule else "--resume goes on with one job"
        raise UsageError(f"--each cannot be used here, since {why}")
    values, parallel, arguments = _values(request.each), request.parallel or 1, request.arguments
    assigned = {text.partition("=")[0]: text.partition("=")[2] for text in request.env}
    variables = {n: text for n, text in assigned.items() if names_in(text, values)}
    variations = Variations(
        values,
        parallel,
        tuple(arguments),
        variables,
        only=tuple(each.values for each in request.retries),
    )
    if variations.count > MOST_JOBS:
        raise UsageError(
            f"--each makes {variations.count:,} jobs, and a batch can have {MOST_JOBS:,}"
        )
    if parallel > MOST_AT_ONCE:
        raise UsageError(f"--parallel can be {MOST_AT_ONCE} at most")
    _refuse_names_elsewhere(values, request)
    used = names_in(" ".join((*arguments, *variables.values())), values)
    if unused := [name for name in values if name not in used]:
        raise UsageError(
            f"--each {unused[0]} is never used, so its jobs would be the same; write "
            f"{{{unused[0]}}} in the arguments after --, or in --env NAME={{{unused[0]}}}"
        )
    if request.volume and os.path.isabs(request.checkpoint_dir or ""):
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
            for name in sorted(names_in(part, variations.values)):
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
    for text in dict.fromkeys(lookalikes_in(texts, values)):
        yield f"{text} stands for no value of --each, and reaches every job as it is."
    for name, listed in values.items():
        if cut := next(
            (v for v in listed if any(v.count(a) > v.count(b) for a, b in _BRACKETS)), None
        ):
            yield f"--each {name} has the value {cut!r}. Write a comma inside a value as \\,"


def _values(each: Sequence[Each]) -> dict[str, tuple[str, ...]]:
    values: dict[str, tuple[str, ...]] = {}
    for name, listed in each:
        if not is_a_name(name):
            raise UsageError(f"--each takes NAME=A,B, and {name!r} is not a name")
        if name in values:
            raise UsageError(f"--each {name} is given twice; list its values as {name}=A,B")
        if not listed:
            raise UsageError(f"--each {name} has no values")
        if keys.is_among(listed):
            raise UsageError(f"--each {name} holds your account key, which must not enter a pod")
        values[name] = listed
    return values


def _refuse_names_elsewhere(values: Mapping[str, object], request: Request) -> None:
    """Refuse a name that would stay as it is. In --collect, that would lose the results."""
    for option, text in _texts(request):
        fixed = text.partition("=")[0] if option == "env" else text
        if names := names_in(fixed, values):
            place = _PLACES.get(option) or f"--{option.replace('_', '-')}"
            if option in _OF_RESULTS:
                place += "; each job has a folder and results of its own"
            raise UsageError(
                f"{{{min(names)}}} stands for a value only after -- and in --env, not in {place}"
            )


def _texts(request: Request) -> Iterator[tuple[str, str]]:
    for option in ("script", *(each.name for each in OPTIONS)):
        value = getattr(request, option)
        items = value if isinstance(value, tuple) else (value,)
        yield from ((option, item) for item in items if isinstance(item, str))
