"""`podguard gpus`."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..model.request import OPTIONS, Request, Topic
from ..service import settings
from ..service.offers import list_offers
from . import options
from .display.console import print_json
from .display.plan import offer_json, offers_table
from .request_options import RequestCommand, given_in


@click.command(cls=RequestCommand, fields=[each for each in OPTIONS if each.topic is Topic.GPU])
@options.as_json
@click.pass_context
def gpus(context: click.Context, /, as_json: bool, **_: Any) -> int:
    """List providers' offers and, given --image, whether each can run it."""
    whole = settings.resolve(given_in(context), not_from_files=["gpu"]).request
    request = Request(
        **{name: getattr(whole, name) for name in context.params if name != "as_json"}
    )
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
