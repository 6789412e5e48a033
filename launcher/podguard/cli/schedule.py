"""`podguard schedule`."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Any

import click

from podguard_entrypoint.errors import UsageError

from ..model.request import check_name
from ..model.run import new_id
from ..model.store import Store
from ..planning import cautions
from ..planning.quote import Quote
from ..service.schedules import calendar, schedulers
from ..service.schedules import slots as ticking
from ..service.schedules.schedule import Schedule, Schedules
from ..service.without_store import sweep_or_stop
from ..supervisor.reports import report_of
from ..system.database import StoreError
from ..system.trace import passing_over
from ..system.units import dollars
from . import options, scheduled_runs
from .display.console import print_json, table
from .watch import watch


@click.group()
def schedule() -> None:
    """Manage recurring runs."""


@schedule.command()
@click.argument("name")
@click.option("--cron", required=True, metavar="EXPR", help="Such as '0 3 * * *'.")
@click.option(
    "--timezone", metavar="ZONE", help="Such as Europe/Berlin; by default, this machine's."
)
@click.option("--notify", type=options.URL, help="Post each slot's report here.")
@options.as_json
@click.argument("arguments", nargs=-1, metavar="-- RUN-ARGUMENTS")
def add(
    name: str,
    cron: str,
    timezone: str | None,
    notify: str | None,
    as_json: bool,
    arguments: tuple[str, ...],
) -> int:
    """Run `podguard run RUN-ARGUMENTS` from this folder whenever EXPR says."""
    check_name(name)
    now, zone = time.time(), timezone or calendar.local_timezone()
    first = calendar.next_slot(cron, zone, now)
    new = Schedule(
        name=name,
        cron=cron,
        timezone=zone,
        folder=os.getcwd(),
        arguments=arguments,
        settings=scheduled_runs.current_settings(),
        created=now,
        handled_until=now,
        notify=notify,
    )
    quote = scheduled_runs.check(new, Store())
    if quote.why_nothing and not quote.why_nothing.waiting_may_help:
        print(quote.why_nothing.conclusion.message, file=sys.stderr)
        return quote.why_nothing.conclusion.exit_code
    new.notify = quote.plan.request.notify
    schedules = Schedules()
    with schedules.exclusively():
        if any(other.name == name for other in schedules.all()):
            raise UsageError(f"there is a schedule called {name} already; remove it first")
        schedules.save(new)
    if quote.why_nothing:
        quote.warnings.append(
            f"A slot would find no pod now. {quote.why_nothing.conclusion.message}"
        )
    for warning in quote.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    worst = _worst_case(quote)
    if as_json:
        print_json({"name": name, "next": first.isoformat(), "worst_case_usd": round(worst, 2)})
    else:
        unbounded = quote.plan.terms.spot and quote.plan.request.budget is None
        caveat = ", and more each time it is outbid; --budget sets a cap" if unbounded else ""
        print(f"{name} first runs at {first:%Y-%m-%d %H:%M %Z}, given `podguard schedule install`.")
        print(f"A slot costs at most {dollars(worst)}, retries included{caveat}.")
    return 0


@schedule.command("list")
@options.as_json
def list_(as_json: bool) -> int:
    """List the schedules, with their next time, last result and spend."""
    store = Store()
    rows = [_describe(entry, store) for entry in Schedules().all()]
    if as_json:
        print_json({"schedules": rows})
        return 0
    cells = [
        (
            row["name"],
            f"{row['cron']} ({row['timezone']})",
            f"{datetime.fromisoformat(row['next']):%Y-%m-%d %H:%M}",
            f"{row['last']['outcome']} ({row['last']['id']})" if row["last"] else "",
            dollars(row["cost_usd"]),
        )
        for row in rows
    ]
    print(table(("NAME", "WHEN", "NEXT", "LAST", "SPENT"), cells, sys.stdout, right=(4,)))
    return 0


@schedule.command()
@click.argument("name")
def remove(name: str) -> int:
    """Remove a schedule. A run that it has started goes on."""
    schedules = Schedules()
    with schedules.exclusively():
        if not schedules.remove(name):
            raise UsageError(f"there is no schedule called {name!r}")
    return 0


@schedule.command("run")
@click.argument("name")
@options.as_json
def run_now(name: str, as_json: bool) -> int:
    """Try a schedule now, as a slot would start it, and watch. Its next slot stays as it is."""
    store = Store()
    entry = next((each for each in Schedules().all() if each.name == name), None)
    if entry is None:
        raise UsageError(f"there is no schedule called {name!r}")
    if live := next(filter(ticking.is_running, store.of_schedule(name)), None):
        raise UsageError(f"{name} is running already; `podguard attach {live.id}` watches it")
    order = ticking.Start.trial(entry, new_id())
    scheduled_runs.use_networks_of([entry])
    scheduled_runs.start(order, store)
    run = store.find(order.run_id)
    notes = [*scheduled_runs.keys_only_in_the_shell(run.plan)] if run.plan.task.command else []
    return watch(store, run, as_json=as_json, notes=notes)


@schedule.command()
@options.as_json
def tick(as_json: bool) -> int:
    """Start what is due, resume runs that lost their owner, and sweep. Safe at any time."""
    with passing_over(StoreError):
        scheduled_runs.use_networks_of(Schedules().all())
    swept = [item for item in sweep_or_stop() if item.action != "spared"]
    store = Store()
    start = partial(scheduled_runs.start, store=store)
    ticked = list(ticking.tick(Schedules(), store, time.time(), start))
    if as_json:
        print_json({"slots": list(map(asdict, ticked)), "swept": list(map(asdict, swept))})
        return 0
    for item in swept:
        print(f"{item.action} {item.pod or item.run or ''}: {item.message}")
    for slot in ticked:
        run = store.find(slot.run)
        how = f" ({run.conclusion.message})" if run.conclusion else ""
        print(f"{slot.schedule}: {slot.action}; run {slot.run}{how}")
    return 0


@schedule.command("install")
@click.option(
    "--scheduler",
    type=click.Choice(["systemd", "launchd", "cron"]),
    help="By default, this system's.",
)
@click.option("--dry-run", is_flag=True, help="Print what would be installed.")
def install_(scheduler: str | None, dry_run: bool) -> int:
    """Have the system call `podguard schedule tick` every minute."""
    scheduler = scheduler or schedulers.usual_scheduler()
    installation = schedulers.describe(scheduler)
    if dry_run:
        texts = [f"# {path}\n{content}" for path, content in installation.files.items()]
        print(installation.cron_line or "\n".join(texts))
    else:
        schedulers.install(installation)
        print(f"{scheduler} now calls `schedule tick` every minute. {installation.note}".strip())
    return 0


def _worst_case(quote: Quote) -> float:
    """Work out the most that a slot can cost.

    Prices will have changed by then, so take the highest that would be accepted.
    """
    plan = quote.plan
    today = max((c.offer.price for c in quote.usable or quote.candidates), default=0)
    price = (plan.gpu_filter.price_ceiling or 0) * plan.terms.gpu_count or today
    return cautions.worst_case(plan, price, runs=len(ticking.RETRY_PAUSES) + 1)


def _describe(entry: Schedule, store: Store) -> dict[str, Any]:
    now = time.time()
    runs = [run for run in store.of_schedule(entry.name) if run.created >= entry.created]
    upcoming = calendar.next_slot(entry.cron, entry.timezone, entry.handled_until)
    retry = ticking.retry_time(entry, store.get(entry.tries[-1]) if entry.tries else None)
    if retry and retry < upcoming.timestamp():
        upcoming = datetime.fromtimestamp(round(retry), upcoming.tzinfo)
    return {
        "name": entry.name,
        "cron": entry.cron,
        "timezone": entry.timezone,
        "next": upcoming.isoformat(),
        "last": report_of(runs[-1], now) if runs else None,
        "cost_usd": round(sum(run.cost(now) for run in runs), 6),
    }
