"""`podguard run`."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from podguard_entrypoint.errors import PodguardError

from ..model.batch import Batch
from ..model.request import OPTIONS, Request
from ..model.run import Run, new_id
from ..model.store import Store
from ..providers.errors import ProviderError
from ..service import settings
from ..service.settings import Settings
from ..supervisor import ownership
from ..system import trace
from . import options
from .display.console import print_json
from .request_options import RequestCommand, given_in

if TYPE_CHECKING:
    from ..planning.quote import Quote

_COMMAND = "podguard.command"


class TakesCommand(RequestCommand):
    """What follows `--` belongs to the job. All before it is ours, also after the script."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = tuple(args[split + 1 :])
        try:
            return super().parse_args(ctx, args[:split])
        except click.UsageError as error:
            if isinstance(error, click.NoSuchOption) or "extra argument" in error.message:
                hint = self._right_form(args[:split])
                raise click.UsageError(f"{error.format_message().rstrip('.')}. {hint}") from None
            raise

    def _right_form(self, words: list[str]) -> str:
        lenient = {"ignore_unknown_options": True, "allow_extra_args": True}
        context = click.Context(self, resilient_parsing=True, **lenient)  # type: ignore[arg-type]
        given, rest, _ = self.make_parser(context).parse_args(list(words))
        first = given.get("script")
        if isinstance(first, str) and not os.path.exists(first) and not first.startswith("-"):
            return (
                f"A command goes after --, as in: podguard run -- {shlex.join([first, *rest[:1]])}"
            )
        return "The script's own arguments go after --."


@click.command(cls=TakesCommand, fields=OPTIONS, options_metavar="[OPTIONS]")
@click.argument(
    "script", required=False, metavar="[SCRIPT|JOB] [-- ARGS]", shell_complete=options.files
)
@options.as_json
@click.pass_context
def run(context: click.Context, /, as_json: bool, **_: Any) -> int:
    """Rent a GPU that can run SCRIPT, prove it, run the job, fetch its results, delete the pod.

    ARGS are the script's arguments or, without a script, the command. JOB is one that the project
    has saved as [jobs.JOB]. Each option but --resume and --json is also a PODGUARD_* variable, and
    a key in podguard.toml, [tool.podguard] or ~/.config/podguard/config.toml.
    """
    asked, store = settings_in(context), Store()
    quote, stored = begin(asked, store, as_json=as_json)
    if stored is None:
        return exit_code_of_a_dry_run(quote)
    from . import watch

    notes = quote.notes if as_json else ()
    detach = partial(watch.detach, store, stored, as_json=as_json) if asked.request.detach else None
    return watch.watch(store, stored, as_json=as_json, on_start=detach, notes=notes)


def begin(asked: Settings, store: Store, *, as_json: bool) -> tuple[Quote, Run | Batch | None]:
    """Show the plan, and store it unless that is all that was asked for."""
    run_id = new_id()
    may_take_a_pod = not asked.request.dry_run and store.has_a_kept_pod()
    standby = (
        ownership.supervisor_on_standby(run_id) if may_take_a_pod else contextlib.nullcontext()
    )
    with trace.recording(), standby:
        # These take a while to import, in which the supervisor starts.
        from ..service import launch, resume
        from . import watch  # noqa: F401

        request, warnings = resume.completed(asked, store)
        request = replace(request, dry_run=asked.request.dry_run)
        quote = _quote_for(request, store, as_json=as_json)
        quote.warnings += warnings
        _show(quote, as_json=as_json)
        return quote, None if request.dry_run else launch.commit(quote, store, run_id)


def exit_code_of_a_dry_run(quote: Quote) -> int:
    return quote.why_nothing.conclusion.exit_code if quote.why_nothing else 0


def settings_in(context: click.Context) -> Settings:
    """Return what a parsed `podguard run` asks for."""
    command = {"script": context.params["script"], "arguments": context.meta[_COMMAND]}
    return settings.resolve(given_in(context) | command)


def _quote_for(request: Request, store: Store, *, as_json: bool) -> Quote:
    """Where a provider or podguard itself fails, the run is stored with its debug log."""
    from ..service import launch
    from ..supervisor.reports import report_of

    try:
        return launch.quote_for(request, store)
    except Exception as error:
        is_ours = not isinstance(error, PodguardError | OSError)
        if not (is_ours or (isinstance(error, ProviderError) and not request.dry_run)):
            raise
        failed = launch.unplanned(new_id(), request)
        launch.record_failure(store, failed, error)
        if as_json:
            print_json(report_of(failed, failed.created))
        if is_ours and failed.conclusion:
            raise PodguardError(failed.conclusion.message) from error
        raise


def _show(quote: Quote, *, as_json: bool) -> None:
    from .display import plan

    dry_run = quote.plan.request.dry_run
    if not as_json:
        stream = sys.stdout if dry_run else sys.stderr
        print(plan.describe(quote, stream), file=stream, flush=True)
    elif dry_run:
        print_json(plan.as_json(quote))
    if dry_run and quote.why_nothing:
        print(quote.why_nothing.conclusion.message, file=sys.stderr)
