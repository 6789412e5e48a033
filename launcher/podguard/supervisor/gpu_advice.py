"""After a job has run out of GPU memory, or used little of it: the offers that would suit it."""

from __future__ import annotations

import math
from dataclasses import replace

from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.gate.facts import GIB
from podguard_entrypoint.gate.rules.signatures import OUT_OF_GPU_MEMORY
from podguard_entrypoint.gate.tables.gpus import NOTABLY_MORE

from .. import providers
from ..model.attempt import Attempt, Reason
from ..model.offer import Offer
from ..model.plan import GpuFilter
from ..planning import search
from .context import RunContext

_ANY_PRICE = 1000
_SHOWN = 3
_HEADROOM = 1.25  # samples may miss the very peak
_LONG_ENOUGH = 10


def suggest(context: RunContext) -> None:
    """Put better-sized GPUs into the closing lines.

    It asks the providers, so call it only when no pod bills any more. In a batch, only the last job
    suggests a smaller GPU.
    """
    job = context.plan.job
    last = context.run.last_rented
    if last is None or providers.capabilities(last.lease.endpoint).is_free:
        return
    if last.error_id in OUT_OF_GPU_MEMORY:
        _suggest_larger(context, last.lease.offer.vram_gb)
    elif last.reason is Reason.FINISHED and last.job_exit_code == 0 and (not job or job.is_last):
        _suggest_smaller(context, last)


def _suggest_smaller(context: RunContext, attempt: Attempt) -> None:
    used, had = attempt.usage, attempt.lease.offer
    if not (used and used.gpus_used and used.peak_gpu_memory and used.seconds >= _LONG_ENOUGH):
        return
    needed = used.peak_gpu_memory * _HEADROOM / GIB
    if needed * NOTABLY_MORE > had.vram_gb:
        return
    offers = _in_stock(context, GpuFilter(min_vram_gb=needed, max_price=_ANY_PRICE)) or []
    smaller = (offer for offer in offers if needed <= offer.vram_gb <= had.vram_gb / NOTABLY_MORE)
    if offer := next((offer for offer in smaller if offer.price < had.price), None):
        context.run.advice = (
            f"A smaller card would have done, if perhaps more slowly: the {_described(offer)}."
        )


def _suggest_larger(context: RunContext, had: float) -> None:
    larger = GpuFilter(min_vram_gb=had * NOTABLY_MORE, max_price=_ANY_PRICE)
    offers = _in_stock(context, larger)
    if offers is None:
        return
    steps = offers[:1]
    for offer in offers:
        if offer.vram_gb >= steps[-1].vram_gb * NOTABLY_MORE:
            steps.append(offer)
    named = [_described(offer) for offer in steps[:_SHOWN]]
    context.warn_at_the_end(
        f"In stock with more than these {had:.0f} GB: {', '.join(named)}. Name one with --gpu."
        if named
        else f"No suitable GPU in stock has more than these {had:.0f} GB."
    )


def _in_stock(context: RunContext, gpu_filter: GpuFilter) -> list[Offer] | None:
    """Return the offers that would run the job, the cheapest first, or None if nobody answers."""
    constraints = context.constraints()
    unbounded = [replace(each, dollars_left=math.inf) for each in constraints]
    try:
        market = search.market(context.accounts.to, gpu_filter, unbounded)
    except PodguardError:
        return None
    return sorted((each.offer for each in market.usable), key=lambda offer: offer.price)


def _described(offer: Offer) -> str:
    return f"{offer.gpu} ({offer.vram_gb:.0f} GB, ${offer.price:.2f} an hour)"
