"""The commands that act on existing runs: `ps`, `logs`, `attach`, `cancel` and `sweep`."""

from __future__ import annotations

import sys
import time
from dataclasses import asdict

import click

from podguard_entrypoint.errors import PodguardError, UsageError

from ..exit_codes import EXIT_NOT_GONE, EXIT_PROVIDER
from ..model.batch import Batch
from ..model.notice import Notice
from ..model.run import Run, RunState
from ..model.store import NoSuchRunError, Store
from ..pods.pod import Accounts
from ..service import account, cancellation, watchers, without_store
from ..service import runs as service
from ..service.job_views import JobViews
from ..service.watchers import View
from ..supervisor.emergency import Swept
from . import options
from .display import run_list
from .display.console import print_json
from .display.progress import LastLines, OutputOnly
from .display.summary import closing_warnings, relative_path, warnings_of_batch
from .watch import watch


def _complete(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    everything: list[Run | Batch] = [*Store().all(), *Store().batches()]
    words = (word for each in everything for word in (each.id, each.request.name))
    return [*dict.fromkeys(word for word in words if word and word.startswith(start))]


_PROVIDER = click.option(
    "--provider",
    metavar="NAME[,NAME]",
    help="Whose account to look in.  [default: each for which there is a key]",
)
ANY_RUN = click.argument("run_id", metavar="[RUN]", required=False, shell_complete=_complete)


class TakesRunAndCommand(click.Command):
    """The command follows the run, or `--`. Its options are not ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = "--" in args and self._are_ours(args[: args.index("--")])
        if not ctx.allow_interspersed_args:
            return super().parse_args(ctx, args)
        rest = super().parse_args(ctx, args[: args.index("--")])
        ctx.params["command"] = tuple(args[args.index("--") + 1 :])
        return rest

    @staticmethod
    def _are_ours(words: list[str]) -> bool:
        return sum(not word.startswith("-") for word in words) <= 1


@click.command()
@ANY_RUN
@click.option("-a", "--all", "everything", is_flag=True, help="Include runs that have ended.")
@click.option(
    "--since",
    type=options.MOMENT,
    help="All runs since then, such as 7d or 2026-12-01, and what they have cost in all.",
)
@options.as_json
def ps(run_id: str | None, everything: bool, since: float | None, as_json: bool) -> int:
    """List the runs that have a pod or may get one, and what they have cost.

    Given a run, show only that; given a batch, its jobs.
    """
    store, now = Store(), time.time()
    named = None if run_id is None else store.find_run_or_batch(run_id)
    runs, batches = service.listed(store, named, since, everything=everything)
    if as_json:
        latest_first = run_list.as_json(store, runs[::-1], batches[::-1], now)
        print_json(latest_first | run_list.totals(runs, now))
        return 0
    if isinstance(named, Batch):
        print(run_list.jobs_as_a_table(store, named, runs, now, sys.stdout))
    else:
        print(run_list.as_a_table(store, runs, batches, now, sys.stdout))
    if since is not None:
        print(run_list.total_in_words(runs, now))
    return 0


@click.command()
@ANY_RUN
@click.option("-f", "--follow", is_flag=True, help="Go on until the run has ended.")
@click.option(
    "-n", "--tail", type=click.IntRange(min=0), metavar="N", help="Begin with the last N lines."
)
def logs(run_id: str | None, follow: bool, tail: int | None) -> int:
    """Print the output of a run or batch from its start. Ctrl-C here leaves it alone."""
    store, view = Store(), OutputOnly()
    work, of_a_job = service.named_or_only(store, run_id), JobViews(view)

    def shortened(view: View) -> View:
        return view if tail is None else LastLines(tail, view)

    whole = view if isinstance(work, Batch) else shortened(view)
    watcher = watchers.watcher(store, work, whole, lambda job: shortened(of_a_job(job)))
    watcher.follow(until=lambda: not (follow and view.has_reader))
    return UsageError.exit_code if view.write_failed else 0


@click.command()
@ANY_RUN
@options.as_json
def attach(run_id: str | None, as_json: bool) -> int:
    """Watch a run or batch from where its output stopped, and collect its results.

    A stopped pod is started again for that. Ctrl-C stops watching, and leaves the job alone.
    """
    store = Store()
    work = watchers.reopen(store, service.named_or_only(store, run_id))
    return watch(store, work, as_json=as_json, only_watches=True)


@click.command()
@ANY_RUN
@click.option("--all", "everything", is_flag=True, help="Every run that `podguard ps` lists.")
@click.option("--discard", is_flag=True, help="Delete the pod without collecting anything.")
@_PROVIDER
@options.as_json
def cancel(
    run_id: str | None, everything: bool, discard: bool, provider: str | None, as_json: bool
) -> int:
    """End a run or batch: signal its jobs, collect what there is, and delete even a kept pod.

    With --discard, RUN may be the id of a pod that `podguard sweep --account` lists.
    """
    if everything and run_id is not None:
        raise click.UsageError("name one run, or give --all")
    if not everything:
        name = service.named_or_only(Store(), None).id if run_id is None else run_id
        try:
            run = cancellation.cancel(name, _Quiet(), discard=discard)
        except NoSuchRunError as error:
            swept = discard and account.discard(name, account.to_ask(provider), Accounts())
            if not swept:
                hint = "--discard also takes a pod's id from `podguard sweep --account`"
                raise NoSuchRunError(f"{error}, and {hint}") from None
            return _show_swept([swept], dry_run=False, as_json=as_json)
        if as_json:
            print_json(watchers.report(Store(), run))
        else:
            _print_cancelled(run)
        return _exit_code_after_cancel(run)
    ended, exit_codes = [], [0]
    for each in cancellation.cancel_all(_Quiet(), discard=discard):
        if isinstance(each, Run | Batch):
            ended.append(each)
            exit_codes.append(_exit_code_after_cancel(each))
            if not as_json:
                _print_cancelled(each)
        else:
            print(f"podguard: {each}", file=sys.stderr)
            exit_codes.append(each.exit_code)
    if as_json:
        runs = [each for each in ended if isinstance(each, Run)]
        batches = [each for each in ended if isinstance(each, Batch)]
        print_json(run_list.as_json(Store(), runs, batches, time.time()))
    elif exit_codes == [0]:
        print("There is no run to cancel.")
    return max(exit_codes)


def _print_cancelled(run: Run | Batch) -> None:
    report = watchers.report(Store(), run)
    rest = report["message"] if run.state is RunState.HELD else "No pod is left."
    if isinstance(run, Batch):
        kind, warnings = "Batch", warnings_of_batch(run, Store().jobs_of(run.id))
    else:
        kind, warnings = "Run", closing_warnings(run)
    lines = [f"{kind} {run.id}: {report['outcome']}. {rest}"]
    if isinstance(run, Run) and run.results and run.state is RunState.ENDED:
        lines.append(f"Its results are in {relative_path(run.results)}.")
    print(*lines, *warnings, sep="\n")


def _exit_code_after_cancel(run: Run | Batch) -> int:
    return run.conclusion.exit_code if run.conclusion and run.state is RunState.HELD else 0


@click.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option(
    "--account",
    "whole_account",
    is_flag=True,
    help="Also list podguard's pods from other machines, and stop those that never came up.",
)
@_PROVIDER
@options.as_json
def sweep(dry_run: bool, whole_account: bool, provider: str | None, as_json: bool) -> int:
    """Delete this machine's orphaned pods, and resume runs that have lost their owner.

    It spares live runs, and pods that hold uncollected results. Without --account, it also spares
    every pod that this machine did not create.
    """
    if provider and not whole_account:
        raise click.UsageError("--provider goes with --account")
    swept: list[Swept] = []
    if whole_account:  # first, since it needs no store
        swept += account.sweep(account.to_ask(provider), Accounts(), dry_run=dry_run)
    try:
        swept += without_store.sweep_or_stop(dry_run=dry_run)
    except PodguardError:
        if swept:
            _show_swept(swept, dry_run=dry_run, as_json=as_json)
        raise
    return _show_swept(swept, dry_run=dry_run, as_json=as_json)


def _show_swept(swept: list[Swept], *, dry_run: bool, as_json: bool) -> int:
    if as_json:
        print_json({"dry_run": dry_run, "actions": [asdict(item) for item in swept]})
    else:
        print(run_list.swept_as_a_table(swept, sys.stdout, dry_run=dry_run))
    actions = {item.action for item in swept}
    return EXIT_NOT_GONE if "failed" in actions else EXIT_PROVIDER if "unchecked" in actions else 0


class _Quiet(OutputOnly):
    """Shows only why the results cannot be collected."""

    def __init__(self) -> None:
        self._since = time.time()

    def output(self, stream: int, data: bytes) -> None:
        pass

    def notice(self, notice: Notice) -> None:
        if notice.event == "collect-failed" and notice.time >= self._since:
            print(f"podguard: {notice.text}", file=sys.stderr)
