"""Lists what providers have on offer."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from .. import providers
from ..model.plan import ExpectedSoftware
from ..model.request import Request
from ..planning import ranking, search
from ..planning.constraints import Constraints
from ..planning.quote import gpu_filter_of, terms_of
from ..planning.ranking import Candidate, Obstacle

_FILTERED = (Obstacle.NOT_NAMED, Obstacle.VRAM, Obstacle.MACHINE)


@dataclass(frozen=True)
class OfferList:
    candidates: list[Candidate]
    """In the preferred order. They have verdicts only if an image was named."""
    notes: list[str]
    is_simulated: bool


def list_offers(request: Request) -> OfferList:
    """List all that the request allows, without the floor and ceiling that `run` adds to it."""
    max_price = request.max_price or math.inf
    gpu_filter = replace(
        gpu_filter_of(request), min_vram_gb=request.min_vram or 0, max_price=max_price
    )
    admitted = search.admit(request, gpu_filter, terms_of(request), to_rent=False)
    terms, is_simulated = admitted.terms, any(map(providers.is_simulated, admitted.providers))
    software, notes = ExpectedSoftware(request.image or ""), list(admitted.notes)
    if is_simulated:
        notes.append("SIMULATED offers: no real GPU, no real money")
    # The image's needs are no part of the search, so that offers which fail it are listed too.
    constraints = [Constraints(software, terms, endpoint) for endpoint in admitted.providers]
    market = search.market(
        admitted.providers.__getitem__, gpu_filter, constraints, with_doubtful=True
    )
    notes += [search.left_out(*failure) for failure in market.failures.items()]
    if request.image:
        image = search.image_for(request, admitted)
        build, floor = image.build, image.required_cuda
        software = ExpectedSoftware(image.name, build=build, basis=image.basis, required_cuda=floor)
        notes += image.warnings
        if image.source:
            notes.append(f"{image.build.label}, {image.basis} from {image.source}")
    judged = [
        ranking.consider(found.offer, gpu_filter, Constraints(software, terms, found.endpoint))
        for found in market.candidates
    ]
    listed = [
        replace(c, verdict="fail") if c.obstacle is Obstacle.DRIVER else c
        for c in judged
        if c.obstacle not in _FILTERED and c.offer.price <= max_price * terms.gpu_count
    ]
    listed.sort(key=lambda each: (-ranking.merit(each, gpu_filter.prefer), each.offer.price))
    return OfferList(listed, notes, is_simulated)
