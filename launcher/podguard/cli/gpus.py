"""`podguard gpus`."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..display.console import print_json
from ..display.plan import offer_json, offers_table
from ..service.offers import list_offers
from ..service.requests import MarketRequest
from . import config, options, run_options
from .run import run


class _SharesRunsDefaults(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        defaults = config.defaults_for(ctx, run) if config.is_needed(ctx, args) else {}
        ctx.default_map = {name: defaults[name] for name in defaults.keys() - {"gpu"}}
        return super().parse_args(ctx, args)


@click.command(cls=_SharesRunsDefaults)
@run_options.market
@options.as_json
def gpus(as_json: bool, **values: Any) -> int:
    """List providers' offers and, given --image, whether each can run it."""
    request = MarketRequest(**values)
    listed = list_offers(request)
    for note in listed.notes:
        print(note, file=sys.stderr)
    if as_json:
        offers = list(map(offer_json, listed.candidates))
        print_json({"simulated": listed.is_simulated, "offers": offers})
    else:
        shown = offers_table(
            listed.candidates,
            sys.stdout,
            verdicts=bool(request.image),
            with_providers="," in request.provider,
            prefer=request.prefer,
        )
        print(shown)
    return 0
