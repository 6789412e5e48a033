"""`podguard dev`."""

from __future__ import annotations

import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import click

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError

from ..model.request import OPTIONS
from ..model.run import Run, RunState
from ..model.store import Store
from ..service import dev as service
from ..service import ssh, watchers
from ..service.settings import Settings
from ..supervisor import ownership
from ..system.text import plain
from ..system.units import at_price, counted, first_few, size
from . import options, watch
from .display import progress, summary
from .display.console import print_json
from .request_options import RequestCommand, given_in
from .run import begin, exit_code_of_a_dry_run
from .ssh import tell_of_fetch

_MOST_NAMED = 10
_OWN_HELP = {
    "idle_timeout": "End the pod after so long without a session or work.  [default: 30m]",
    "timeout": "End the pod after so long.  [default: 24h, or none with --budget]",
    "detach": "Print the run's id, and open no shell.",
}
_OPTIONS = [
    each._replace(help=_OWN_HELP.get(each.name, each.help))
    for each in OPTIONS
    if each.name not in service.ONLY_FOR_JOBS
]


@click.command(cls=RequestCommand, fields=_OPTIONS)
@options.as_json
@click.pass_context
def dev(context: click.Context, /, as_json: bool, **_: Any) -> int:
    """Open a shell on a proven pod that has the project and its packages.

    Run again in the same folder, it sends your changes to that pod. When the pod ends, what was
    written there comes home like a job's results.
    """
    asked, store = service.settings_for(given_in(context)), Store()
    enter = partial(_enter, store, as_json=as_json, detach=as_json or asked.request.detach)
    while True:
        with service.alone_in_this_folder():
            if asked.request.dry_run or not (run := _going_on(store, asked, as_json=as_json)):
                quote, stored = begin(asked, store, as_json=as_json)
                break
        if opened := _once_open(store, run, as_json=as_json):
            _send_changes(opened, as_json=as_json)
            return enter(run.id)
    if stored is None:
        return exit_code_of_a_dry_run(quote)
    notes = quote.notes if as_json else ()
    return watch.watch(
        store, stored, as_json=as_json, on_start=partial(enter, stored.id), notes=notes
    )


def _going_on(store: Store, asked: Settings, *, as_json: bool) -> Run | None:
    """Return the folder's dev run. Tell of any whose pod is stopped with work."""
    ssh.require_a_client()
    for run in service.of_this_folder(store, asked.request.name):
        if run.state is RunState.ACTIVE:
            service.refuse_other_options(run, asked, store)
            return run
        if run.conclusion:
            progress.view_for(run, as_json=as_json).note(f"Run {run.id}: {run.conclusion.message}")
    return None


def _once_open(store: Store, run: Run, *, as_json: bool) -> Run | None:
    """Return the run once its pod is open. One that is ending is seen to its end."""
    ownership.OwnerCheck(store, run).ensure()
    if not service.is_open(run):
        view = progress.view_for(run, as_json=as_json)
        watcher = watchers.watcher(store, run, view, resume=True)
        watcher.follow(until=lambda: service.is_open(store.find(run.id)))
    if (run := store.find(run.id)).state is RunState.ACTIVE:
        return run
    if not as_json:
        print(summary.closing_words(run), file=sys.stderr)
    return None


def _send_changes(run: Run, *, as_json: bool) -> None:
    view = progress.view_for(run, as_json=as_json)
    try:
        changes = service.send_changes(
            run, lambda done, total: view.activity(f"Uploading: {size(done)} of {size(total)}")
        )
    finally:
        view.close()
    for text in _in_words(run, changes):
        view.note(text)


def _in_words(run: Run, changes: service.Changes) -> Iterator[str]:
    def named(names: list[str]) -> str:
        return first_few([*map(plain, names)], _MOST_NAMED)

    removed = f", and removed {len(changes.removed):,}" if changes.removed else ""
    yield f"Sent {counted(len(changes.sent), 'changed file')} to run {run.id}{removed}."
    if changes.conflicts:
        yield (
            f"Changed on both sides, and left as the pod has it: {named(changes.conflicts)}. "
            f"`podguard cp` copies either way, such as `podguard cp FILE {run.id}:FILE`."
        )
    if changes.for_setup:
        yield f"Setup is not run again for {named(changes.for_setup)}; install that in the shell."


def _enter(store: Store, run_id: str, *, as_json: bool, detach: bool) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    run = store.find(run_id)
    view = progress.view_for(run, as_json=as_json)
    try:
        host = ssh.prepare(run, tell_of_fetch)
    except UsageError as error:
        raise UsageError(f"{error}. {_how_it_ends(run)}") from None
    view.note(
        f"VS Code, once `podguard ssh --config` is in ~/.ssh/config: {ssh.editor_link(run, host)}"
    )
    exit_code = 0
    if not detach:
        exit_code = subprocess.call(ssh.command_for(run, host, (), terminal=False))
    if detach or service.is_open(run := store.find(run_id)):
        view.note(_how_it_ends(run))
    elif not _once_open(store, run, as_json=False):
        conclusion = store.find(run_id).conclusion
        return conclusion.exit_code if conclusion else exit_code
    if as_json:
        print_json(watchers.report(store, run))
    elif detach:
        print(run.id)
    return exit_code


def _how_it_ends(run: Run) -> str:
    idle, price = durations.show(run.request.idle_timeout or 0), run.main_attempts[-1].lease.price
    return (
        f"The pod goes on{at_price(price)}, until it has had no "
        f"session and no work for {idle}. `podguard dev` opens it again, and "
        f"`podguard cancel {run.id}` brings the work home now."
    )
