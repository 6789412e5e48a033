"""Plans a run in this process, for those who then drive it themselves."""

import io
from types import SimpleNamespace

import pytest

from podguard.cli.display import plan as display
from podguard.cli.run import run, settings_in
from podguard.model.store import Store
from podguard.service import launch
from podguard_entrypoint.errors import UsageError


def dry_run(*arguments):
    """Return what `run --dry-run --json` would print, with its text and why nothing is rented."""
    quote = quote_for(arguments, Store())
    shown = display.as_json(quote)
    gpus = [offer["gpu"] for offer in shown["offers"]]
    why = quote.why_nothing and quote.why_nothing.conclusion
    return SimpleNamespace(**shown, gpus=gpus, text=display.describe(quote, io.StringIO()), why=why)


def refusal(*arguments):
    with pytest.raises(UsageError) as raised:
        quote_for(arguments, Store())
    return str(raised.value)


def quote_for(arguments, store):
    return launch.quote_for(request_for(arguments), store)


def request_for(arguments):
    return settings_in(run.make_context("run", list(arguments))).request
