"""`podguard run`."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ..records.run import new_id
from ..records.store import Store
from ..runs import ownership
from . import config, options, run_options

if TYPE_CHECKING:
    from ..service.requests import RunRequest

_COMMAND = "podguard.command"
_FOR_THE_TERMINAL = ("detach", "dry_run", "as_json")


class TakesCommand(options.WithHeadings):
    """What follows `--` belongs to the job. All before it is ours, also after the script."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = tuple(args[split + 1 :])
        if config.is_needed(ctx, args[:split]):
            ctx.default_map = config.defaults_for(ctx, self)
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


@click.command(cls=TakesCommand, options_metavar="[OPTIONS]")
@click.argument(
    "script", required=False, metavar="[SCRIPT] [-- ARGS]", shell_complete=options.files
)
@run_options.market
@run_options.pod_and_job
@options.setting("--detach", "Return once the job has started.", is_flag=True)
@options.setting("--dry-run", "Show the plan, and rent nothing.", is_flag=True)
@options.as_json
@click.pass_context
def run(context: click.Context, /, dry_run: bool, detach: bool, as_json: bool, **_: Any) -> int:
    """Rent a GPU that can run SCRIPT, prove it, run the job, fetch its results, delete the pod.

    ARGS are the script's arguments or, without a script, the command. Each option but --resume
    and --json is also a PODGUARD_* variable, and a key in podguard.toml, [tool.podguard] or
    ~/.config/podguard/config.toml.
    """
    store, run_id = Store(), new_id()
    may_take_a_pod = not dry_run and store.has_a_kept_pod()
    with ownership.supervisor_on_standby(run_id) if may_take_a_pod else contextlib.nullcontext():
        # These take a while to import, in which the supervisor starts.
        from ..service import launching, resuming
        from . import planning, watch

        request, notes = request_of(context), list[str]()
        if request.resume is not None:
            request, notes = resuming.completed(request, given_anew(context), store)
        notes += [*config.overridden_tables(context), *config.misspelt_variables(context.command)]
        plan = planning.shown_plan(request, notes, store, dry_run=dry_run, as_json=as_json)
        if dry_run:
            return plan.why_nothing.conclusion.exit_code if plan.why_nothing else 0
        stored = launching.commit(plan, store, run_id)
    return watch.watch(store, stored, as_json=as_json, detach=detach, notes=plan.notes * as_json)


def request_of(context: click.Context) -> RunRequest:
    """Return the request that a parsed `podguard run` makes."""
    from ..planning import names
    from ..service.requests import RunRequest

    values = {
        name: value for name, value in context.params.items() if name not in _FOR_THE_TERMINAL
    }
    counts_are_from = map(context.get_parameter_source, ("gpu", "gpu_count"))
    if [each is ParameterSource.DEFAULT_MAP for each in counts_are_from] == [False, True]:
        values["gpu_count"] = names.parse(values["gpu"])[1] or values["gpu_count"]
    return RunRequest(
        **values, arguments=context.meta[_COMMAND], settings_files=config.files_read(context)
    )


def given_anew(context: click.Context, also: Container[str] = ()) -> list[str]:
    sources = (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)
    names = (name for name in context.params if name not in _FOR_THE_TERMINAL)
    return [name for name in names if name in also or context.get_parameter_source(name) in sources]
