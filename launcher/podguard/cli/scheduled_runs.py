"""Reads a schedule's arguments as `podguard run` would, in the schedule's folder and settings.

A process has one folder and one environment, so each slot is started by a process of its own,
which runs this module.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace

import click

from podguard_entrypoint.errors import PodguardError, UsageError

from .. import providers
from ..job.buckets.keys import SETTINGS
from ..model.plan import Plan
from ..model.request import Request
from ..model.store import Store
from ..planning.quote import Quote
from ..providers import keys
from ..service import launch
from ..service.schedules import schedulers, slots
from ..service.schedules.schedule import Schedule, Schedules
from ..service.schedules.slots import Start
from ..service.settings import Settings
from ..system import home, locks
from ..system.processes import PYTHON_MODULE
from ..system.transport import NETWORK_VARIABLES
from .run import run, settings_in

_URL_WITH_A_PASSWORD = re.compile(r"(\w+://)?[^/:@]*:[^/]+@")


def current_settings() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if _is_setting(name) or name in SETTINGS
    }


def use_networks_of(schedules: list[Schedule]) -> None:
    """Let a tick's sweep, and the supervisors that it starts, go through the schedules' proxy."""
    for schedule in schedules:
        for name in schedule.settings.keys() & NETWORK_VARIABLES:
            os.environ.setdefault(name, schedule.settings[name])


def check(schedule: Schedule, store: Store) -> Quote:
    """Quote one slot now, and warn of what will be missing when no shell starts it."""
    if keys.is_among((*schedule.arguments, *schedule.settings.values())):
        raise UsageError("the arguments hold your account key, which is never stored")
    asked = _settings_of(schedule)
    request = _request_of(schedule, asked)
    if request.dry_run or request.resume:
        raise UsageError(
            f"--{'resume' if request.resume else 'dry-run'} makes no sense in a schedule"
        )
    if passed_on := [name for name in request.env if "=" not in name]:
        raise UsageError(f"--env {passed_on[0]} will not be set when a slot starts; use --env-file")
    quote = launch.quote_for(request, store)
    stored = "\0".join((*schedule.arguments, schedule.settings.get("PODGUARD_ENV", "")))
    for name in (name for name, value in quote.job.task.secrets.items() if value in stored):
        raise UsageError(
            f"a schedule would store the value of {name} in plain text; put it into an --env-file, "
            "and let the job read the variable"
        )
    if "env" in asked.given:
        quote.warnings.append("The values of --env are stored as plain text; --env-file's are not.")
    if asked.request.keep:
        quote.warnings.append("A schedule never keeps its pod, so --keep does nothing.")
    quote.warnings += keys_only_in_the_shell(quote.plan)
    quote.warnings += _stored_passwords(schedule)
    quote.warnings += schedulers.cautions_for(schedule.folder)
    return quote


def _stored_passwords(schedule: Schedule) -> Iterator[str]:
    for name, value in schedule.settings.items():
        is_an_address = "://" in value or name in NETWORK_VARIABLES
        if is_an_address and _URL_WITH_A_PASSWORD.match(value):
            yield (
                f"The password in {name} is stored in plain text in {home.home()}, since slots "
                f"need it. `podguard schedule remove {schedule.name}` erases it."
            )


def keys_only_in_the_shell(plan: Plan) -> Iterator[str]:
    for key in (providers.named(endpoint.name).key for endpoint in plan.endpoints):
        if key and key.how_to_store and not any(key.from_files()):
            yield f"The key is only in this shell. For slots to find it, {key.how_to_store}."
    if (
        (known := plan.buckets and plan.buckets.keys)
        and known.access
        and known.access.key
        and not known.profile
    ):
        yield "The AWS keys are only in this shell. For slots to find them, put them in a profile."


def start(order: Start, store: Store) -> None:
    """Start a slot's run, and wait until it is stored."""
    schedule = order.schedule
    try:
        if not os.path.isdir(schedule.folder):
            raise UsageError(f"the schedule's folder, {schedule.folder}, is gone")
        subprocess.run(
            [
                *PYTHON_MODULE,
                __name__,
                schedule.name,
                *([order.run_id] if order.is_a_trial else []),
            ],
            cwd=schedule.folder,
            env=_environment_of(schedule),
            stdin=subprocess.DEVNULL,
            check=True,
        )
    except (UsageError, OSError, subprocess.CalledProcessError) as error:
        slots.record_unstarted(order, error, store)


def _start_here(name: str, trial: str | None = None) -> None:
    store = Store()
    with locks.held(home.home() / "slot.lock"):  # a tick that was killed may have left another
        for schedule in (each for each in Schedules().all() if each.name == name):
            if order := Start.trial(schedule, trial) if trial else Start.due(schedule, store):
                try:
                    slots.start(order, _request_of(schedule, _settings_of(schedule)), store)
                except PodguardError as error:
                    slots.record_unstarted(order, error, store)


def _settings_of(schedule: Schedule) -> Settings:
    try:
        return settings_in(run.make_context("run", list(schedule.arguments)))
    except click.ClickException as error:
        raise UsageError(error.format_message()) from None


def _request_of(schedule: Schedule, asked: Settings) -> Request:
    notify = schedule.notify or asked.request.notify
    return replace(asked.request, notify=notify, schedule=schedule.name, keep=0)


def _environment_of(schedule: Schedule) -> dict[str, str]:
    """Return the variables for a slot. A schedule without a proxy of its own uses the tick's."""
    inherited = () if schedule.settings.keys() & NETWORK_VARIABLES else NETWORK_VARIABLES
    ours = {k: v for k, v in os.environ.items() if k in inherited or not _is_setting(k)}
    return ours | schedule.settings | {"PODGUARD_HOME": str(home.home())}


def _is_setting(name: str) -> bool:
    is_ours = name.startswith("PODGUARD_") and name != "PODGUARD_HOME"
    is_provider_variable = any(name in each.variables for each in providers.registered())
    return is_ours or is_provider_variable or name in NETWORK_VARIABLES


if __name__ == "__main__":
    try:
        _start_here(*sys.argv[1:])
    except PodguardError as failure:  # of the store, which the tick will meet and report too
        sys.exit(failure.exit_code)
