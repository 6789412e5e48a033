"""Completes a request to resume a run or batch with its command and options."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from podguard_entrypoint.errors import UsageError

from .. import providers
from ..job import variables
from ..job.buckets import urls
from ..model import secrets
from ..model.batch import Batch
from ..model.option_values import Each
from ..model.outcome import Outcome
from ..model.request import OPTIONS, Option, Request, Retry, Trait
from ..model.run import Run, RunState
from ..model.store import Store
from ..supervisor import checkpoints
from .settings import Settings, variables_of_job


def completed(settings: Settings, store: Store) -> tuple[Request, list[str]]:
    """Return the whole request, and what to warn of. One without --resume stays as it is."""
    request, anew, warnings = settings
    if request.resume is None:
        return request, warnings
    run = store.find_run_or_batch(request.resume)
    _refuse_unless_resumable(run)
    earlier = run.request
    was_stored = earlier.folder.is_absolute()  # the first release stored no request
    if not (was_stored or request.script or request.arguments):
        raise UsageError(f"the options of run {run.id} were not stored; give them and its script")
    resumed = (each for each in OPTIONS if Trait.NOT_RESUMED not in each.traits)
    names = [each.name for each in resumed] if was_stored else ["checkpoint_dir"]
    options = {name: getattr(earlier, name) for name in names if name not in anew}
    has_only_a_host = "host" in anew and "provider" not in anew
    if has_only_a_host and not any(each.hosts for each in providers.listed(earlier.provider)):
        request, anew = replace(request, provider=providers.FOR_HOSTS), anew | {"provider"}
        options.pop("provider", None)
    notes = [*_drop_what_is_of_another_provider(options, earlier, request, anew), *warnings]
    is_elsewhere = earlier.folder.is_dir() and not request.folder.samefile(earlier.folder)
    if is_elsewhere and not request.script:  # this folder's settings file is another project's
        given = {each.name: _absolute(each, request) for each in OPTIONS if each.name in anew}
        request = Request(**given, arguments=request.arguments, folder=earlier.folder)
    script = request.script or earlier.script
    passed_on = [each for each in earlier.env if not secrets.names_in(each)]
    if earlier.saved_job and not (is_elsewhere or "env" in anew or request.saved_job):
        request = replace(request, env=(*request.env, *variables_of_job(earlier.saved_job)))
    result = replace(
        replace(request, **options),
        script=script,
        arguments=request.arguments or (earlier.arguments if script == earlier.script else ()),
        env=(*_not_among(passed_on, request.env), *request.env),
        resume=run.id,
        each=request.each if "each" in anew else (),
        saved_job=request.saved_job or (None if request.script else earlier.saved_job),
    )
    is_on_the_volume = checkpoints.is_on_a_volume_of_both(run.plan, result.volume_and_path()[0])
    if isinstance(run, Batch):
        result = _for_its_unsuccessful_jobs(result, run, store, anew)
    elif not (is_on_the_volume or _has_a_checkpoint(run)):
        place = run.checkpoint or run.results_folder
        raise UsageError(f"run {run.id} has no whole checkpoint in {place}")
    result = _with_variables(result, run)
    if earlier.notify is not None and not result.notify:
        notes.append(f"Run {run.id} had a --notify URL. That is not stored, so nothing is posted.")
    return result, notes


def _for_its_unsuccessful_jobs(
    request: Request, batch: Batch, store: Store, anew: Collection[str]
) -> Request:
    if "each" in anew:
        raise UsageError("--each cannot be used here, since --resume has the batch's own values")
    runs, before = {run.id: run for run in store.jobs_of(batch.id)}, batch.request.retries
    retries = []
    for number, settings in enumerate(batch.variations.settings(), 1):
        run = runs.get(batch.job_id(number))
        if not (run and run.conclusion and run.conclusion.outcome is Outcome.SUCCEEDED):
            inherited = before[number - 1].checkpoint_of if before else None
            own = run.id if run and _has_a_checkpoint(run) else None
            retries.append(Retry(tuple(settings.values()), own or inherited))
    if not retries:
        raise UsageError(f"every job of batch {batch.id} has succeeded, so there is none to resume")
    parallel = request.parallel if "parallel" in anew else batch.variations.parallel
    each = tuple(Each(*named) for named in batch.variations.values.items())
    return replace(request, each=each, parallel=parallel, retries=tuple(retries))


def _has_a_checkpoint(run: Run) -> bool:
    return bool(checkpoints.in_a_bucket(run) or checkpoints.at_home(run))


def _refuse_unless_resumable(run: Run | Batch) -> None:
    folder = run.plan.results.checkpoint_dir
    if run.state is RunState.ACTIVE:
        raise UsageError(f"run {run.id} has not ended; `podguard cancel {run.id}` ends it")
    if run.state is RunState.HELD:
        raise UsageError(f"run {run.id} still has its pod; first `podguard attach {run.id}`")
    if not folder and isinstance(run, Run):
        raise UsageError(f"run {run.id} has no checkpoint, since it had no --checkpoint-dir")


def _drop_what_is_of_another_provider(
    options: dict[str, Any], earlier: Request, request: Request, anew: Collection[str]
) -> Iterator[str]:
    had, has = (set(each.provider.split(",")) for each in (earlier, request))
    if "provider" in anew and not had & has:
        for option in (each for each in OPTIONS if Trait.OF_ONE_PROVIDER in each.traits):
            if options.pop(option.name, None):
                yield f"--{option.key} is dropped, since it was meant for {earlier.provider}."


def _absolute(option: Option, request: Request) -> Any:
    def in_full(path: str) -> str:
        return (
            path
            if urls.is_url(path)
            else str((request.folder / os.path.expanduser(path)).absolute())
        )

    value = getattr(request, option.name)
    if Trait.PATH_AT_HOME not in option.traits or value is None:
        return value
    return tuple(map(in_full, value)) if option.is_repeatable else in_full(value)


def _not_among(names: Collection[str], assignments: Collection[str]) -> list[str]:
    given = {each.partition("=")[0] for each in assignments}
    return [name for name in names if name.partition("=")[0] not in given]


def _with_variables(request: Request, run: Run | Batch) -> Request:
    """Put the secrets back into the commands, or refuse if a variable cannot be had."""
    files = [request.folder / name for name in request.env_file]
    at_hand = [each for each in request.env if "=" in each or variables.at_home(each) is not None]
    env = variables.gather(files, at_hand)
    missing = _not_among([each.partition("=")[0] for each in run.request.env], env)

    def revealed(text: str) -> str:
        missing.extend(_not_among(secrets.names_in(text), os.environ | env))
        return secrets.revealed(text, os.environ | env)

    request = request.with_commands(revealed)
    if missing:
        flags = " ".join(f"--env {name}=..." for name in dict.fromkeys(missing))
        raise UsageError(f"the values of run {run.id}'s variables are not stored; add {flags}")
    return request
