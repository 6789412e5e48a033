"""Completes a request to resume a run with that run's command and options."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from podguard_entrypoint.errors import UsageError

from .. import providers
from ..buckets import urls
from ..project import variables
from ..records import secrets
from ..records.run import Run, RunState
from ..records.spec import Invocation
from ..records.store import Store
from ..runs import checkpoints
from .requests import RunRequest

_OF_ONE_PROVIDER = ("spot", "on_demand_after", "region", "volume", "registry_auth")
_PATHS = ("output", "report", "env_file", "include")


def completed(
    request: RunRequest, anew: Collection[str], store: Store
) -> tuple[RunRequest, list[str]]:
    """Return the whole request, and what to warn of. `anew` names the options that were given."""
    run = store.find(request.resume or "")
    _refuse_unless_resumable(run)
    earlier = run.spec.invocation
    if not (earlier.folder or request.script or request.arguments):
        raise UsageError(f"the options of run {run.id} were not stored; give them and its script")
    options = dict(_options_of(earlier))
    notes = [*_drop_what_is_of_another_provider(options, request, anew)]
    is_elsewhere = os.path.isdir(earlier.folder) and not request.folder.samefile(earlier.folder)
    if is_elsewhere and not request.script:  # this folder's settings file is another project's
        given = {name: _absolute(name, getattr(request, name), request.folder) for name in anew}
        request = RunRequest(**given, arguments=request.arguments, folder=Path(earlier.folder))
    script = request.script or earlier.script
    kept = {name: value for name, value in options.items() if name not in anew}
    result = replace(
        replace(request, **kept),
        script=script,
        arguments=request.arguments or (earlier.arguments if script == earlier.script else ()),
        env=(*_not_among(options.get("env", ()), request.env), *request.env),
        resume=run.id,
        each=request.each if "each" in anew else (),
    )
    is_on_the_volume = checkpoints.is_on_a_volume_of_both(run.spec, result.terms().volume)
    if not (is_on_the_volume or checkpoints.in_a_bucket(run) or checkpoints.at_home(run)):
        place = run.checkpoint or run.results_folder
        raise UsageError(f"run {run.id} has no whole checkpoint in {place}")
    result = _with_variables(result, earlier, run)
    if earlier.had_notify and not result.notify:
        notes.append(f"Run {run.id} had a --notify URL. That is not stored, so nothing is posted.")
    return result, notes


def _refuse_unless_resumable(run: Run) -> None:
    folder = run.spec.results.checkpoint_dir
    if run.state is RunState.ACTIVE:
        raise UsageError(f"run {run.id} has not ended; `podguard cancel {run.id}` ends it")
    if run.state is RunState.HELD:
        raise UsageError(f"run {run.id} still has its pod; first `podguard attach {run.id}`")
    if not folder:
        raise UsageError(f"run {run.id} has no checkpoint, since it had no --checkpoint-dir")


def _options_of(earlier: Invocation) -> Iterator[tuple[str, Any]]:
    for each in fields(RunRequest):
        if each.name in earlier.options:
            value = earlier.options[each.name]
            yield each.name, tuple(value) if isinstance(value, list) else value


def _drop_what_is_of_another_provider(
    options: dict[str, Any], request: RunRequest, anew: Collection[str]
) -> Iterator[str]:
    had = str(options.get("provider", providers.DEFAULT))
    if "provider" in anew and not set(had.split(",")) & set(request.provider.split(",")):
        for name in _OF_ONE_PROVIDER:
            if options.pop(name, None) and name not in anew:
                yield f"--{name.replace('_', '-')} is dropped, since it was meant for {had}."


def _absolute(name: str, value: Any, folder: Path) -> Any:
    if name not in _PATHS or value is None or urls.is_url(str(value)):
        return value
    if isinstance(value, tuple):
        return tuple(_absolute(name, each, folder) for each in value)
    return str((folder / os.path.expanduser(value)).absolute())


def _not_among(names: Collection[str], assignments: Collection[str]) -> list[str]:
    given = {each.partition("=")[0] for each in assignments}
    return [name for name in names if name not in given]


def _with_variables(request: RunRequest, earlier: Invocation, run: Run) -> RunRequest:
    """Put the secrets back into the commands, or refuse if a variable cannot be had."""
    files = [request.folder / name for name in request.env_file]
    at_hand = [each for each in request.env if "=" in each or variables.at_home(each) is not None]
    env = variables.gather(files, at_hand)
    missing = _not_among([*earlier.variables, *earlier.options.get("env", ())], env)

    def revealed(text: str) -> str:
        missing.extend(_not_among(secrets.names_in(text), os.environ | env))
        return secrets.revealed(text, os.environ | env)

    request = request.with_commands(revealed)
    if missing:
        flags = " ".join(f"--env {name}=..." for name in dict.fromkeys(missing))
        raise UsageError(f"the values of run {run.id}'s variables are not stored; add {flags}")
    return request
