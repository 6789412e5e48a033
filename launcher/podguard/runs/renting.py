"""Between attempts: takes the best offer there is now, waits for one, or gives up."""

from __future__ import annotations

import math
from collections.abc import Iterable

from podguard_entrypoint import durations, targets, versions
from podguard_entrypoint.errors import PodguardError

from ..planning import admission, nothing_to_rent, ranking, refusals, search
from ..planning.cautions import last_resort
from ..planning.constraints import Constraints
from ..plumbing.units import counted
from ..providers.errors import OutageError
from ..records.conclusion import Conclusion
from ..records.run import Run
from . import closing, late_pods, shares
from .context import Context
from .next_step import for_error
from .phases.creating import create


def rent(context: Context) -> None:
    run, spec = context.run, context.run.spec
    late_pods.delete_any(context)
    constraints = context.constraints()
    try:
        market = search.market(context.proven, spec.gpu_filter, constraints)
    except PodguardError as error:
        return wait_or_end(context, for_error(error), _wait_for_outage(context, [error]))
    _tell_what_changed(context, market.candidates, constraints[0])
    for failure in market.failures.items():
        context.say_once("provider-left-out", admission.left_out(*failure))
    for candidate in market.usable:
        if not refusals.keeps_declining(run, candidate.endpoint):
            if warning := last_resort(candidate):
                context.say_once("last-resort", warning)
            return create(context, candidate, constraints[0].terms)
    why_nothing = nothing_to_rent.after_refusals(
        run, nothing_to_rent.explain(market.candidates, spec.gpu_filter, constraints[0])
    )
    conclusion = why_nothing.conclusion
    for absent in _absences(run, market):
        conclusion = conclusion.adding(absent)
    wait = spec.limits.wait if why_nothing.waiting_may_help else 0
    return wait_or_end(
        context, conclusion, _wait_for_outage(context, market.failures.values()) or wait
    )


def _wait_for_outage(context: Context, errors: Iterable[PodguardError]) -> float:
    """Return how long to wait for providers that could not be searched."""
    is_outage = any(isinstance(error, OutageError) for error in errors)
    return max(context.timeouts.outage, context.run.spec.limits.wait) if is_outage else 0


def _absences(run: Run, market: search.Market) -> list[str]:
    """Return why each provider that has no part in a search is missing from it."""
    ends = (refusals.dropped_by(run, endpoint) for endpoint in run.spec.endpoints)
    return [*(end.message for end in ends if end), *(f"{e}." for e in market.failures.values())]


def _tell_what_changed(
    context: Context, candidates: list[ranking.Candidate], constraints: Constraints
) -> None:
    run = context.run
    last = run.last_attempt if run.waiting_since is None else None
    unfit = [c.offer for c in candidates if c.obstacle is ranking.Obstacle.BUILD]
    if last and last.blame == "gpu" and unfit:
        archs = ", ".join(targets.ordered(offer.arch or "unknown" for offer in unfit))
        text = f"Dropped {counted(len(unfit), 'offer')} that would fail too ({archs})."
        context.say("replanned", text)
    elif last and last.blame == "driver":
        level = versions.show(constraints.min_cuda)
        context.say("replanned", f"Asking for a host whose driver has CUDA {level} or later.")
    elif last and last.lease.offer.bid and not constraints.terms.spot:
        context.say("replanned", "Renting on demand from now on, as --on-demand-after asks.")


def wait_or_end(context: Context, conclusion: Conclusion, seconds: float) -> None:
    """Wait for a pod, for so long in all. A job also waits for as long as its batch has one."""
    run, clock, siblings = context.run, context.clock, context.siblings
    since = run.waiting_since or clock.now()
    left = math.inf if siblings.may_pass_a_pod_to(run) else since + seconds - clock.now()
    if left <= 0:
        return closing.end(context, conclusion)
    if run.waiting_since is None:
        how = "for another job's pod" if left == math.inf else f"up to {durations.show(left)}"
        context.say("waiting", f"{conclusion.message} Waiting {how}.")
    context.doing("Waiting for a GPU")
    # Vast.ai counts the rows that an account reads in a day, so a long wait asks less often.
    pause = min(max(context.timeouts.stock_poll, (clock.now() - since) / 10), left)
    run.waiting_since, run.offers_valid_from = since, clock.now() + pause
    context.save()
    until = clock.awake() + pause
    while clock.awake() < until and not (context.cancellation or siblings.promised_to(run)):
        if left == math.inf and not siblings.may_pass_a_pod_to(run):
            break
        shares.renew(context)
        clock.sleep(min(0.25, pause))
    return None
