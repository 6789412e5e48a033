"""From no pod to one that is created: the best offer there is now, a wait for one, or the end."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace

from podguard_entrypoint import durations, versions
from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.gate import targets

from ... import providers
from ...model.attempt import Attempt
from ...model.lease import Lease, LeaseState
from ...model.option_values import NEVER
from ...model.outcome import Conclusion, Outcome
from ...model.run import Run
from ...planning import nothing_to_rent, ranking, search
from ...planning.cautions import last_resort
from ...planning.constraints import Constraints, dropped_by, keeps_declining
from ...planning.ranking import Candidate
from ...pods import acquisition, names
from ...pods.pod import UnconfirmedError
from ...providers import errors
from ...providers.errors import OutageError
from ...system.units import counted
from .. import ending, events, late_pods, limits, orders
from ..context import AttemptContext, HoldError, RunContext
from ..decisions import for_error

_PRICE_TOLERANCE = 1.1  # a pod's price may include its disks
_SOONER_ON_OWN_MACHINES = 6


def rent(context: RunContext) -> None:
    late_pods.delete_any(context)
    # On the user's machines, all jobs of a batch would reach for the same GPU.
    takes_turns = any(providers.capabilities(each).is_a_machine for each in context.plan.endpoints)
    with context.group.turn_to_choose if takes_turns else contextlib.nullcontext():
        failure = _rent_the_best(context)
    if failure:
        wait_or_end(context, *failure)


def _rent_the_best(context: RunContext) -> tuple[Conclusion, float] | None:
    """Return why there is nothing to rent, if so, and for how long to wait for that to change."""
    run, plan = context.run, context.run.plan
    constraints = context.constraints()
    try:
        market = search.market(context.to_rent_from, plan.gpu_filter, constraints)
    except PodguardError as error:
        return for_error(error), _wait_for_outage(context, [error])
    _tell_what_changed(context, market.candidates, constraints[0])
    for failure in market.failures.items():
        context.say_once("provider-left-out", search.left_out(*failure))
    for candidate in market.usable:
        if not keeps_declining(run, candidate.endpoint):
            if warning := last_resort(candidate):
                context.say_once("last-resort", warning)
            create(context, candidate, constraints[0])
            return None
    why_nothing = nothing_to_rent.after_refusals(
        run, nothing_to_rent.explain(market.candidates, plan.gpu_filter, constraints[0])
    )
    conclusion = why_nothing.conclusion
    for absent in _absences(run, market):
        conclusion = conclusion.adding(absent)
    wait = plan.request.wait if why_nothing.waiting_may_help else 0
    return conclusion, _wait_for_outage(context, market.failures.values()) or wait


def _wait_for_outage(context: RunContext, errors: Iterable[PodguardError]) -> float:
    """Return how long to wait for providers that could not be searched."""
    is_outage = any(isinstance(error, OutageError) for error in errors)
    return max(context.timeouts.outage, context.request.wait) if is_outage else 0


def _absences(run: Run, market: search.Market) -> list[str]:
    """Return why each provider that has no part in a search is missing from it."""
    ends = (dropped_by(run, endpoint) for endpoint in run.plan.endpoints)
    return [*(end.message for end in ends if end), *(f"{e}." for e in market.failures.values())]


def _tell_what_changed(
    context: RunContext, candidates: list[ranking.Candidate], constraints: Constraints
) -> None:
    run = context.run
    last = run.last_attempt if run.waiting_since is None else None
    unfit = [c.offer for c in candidates if c.obstacle is ranking.Obstacle.BUILD]
    if last and last.blame == "gpu" and unfit:
        archs = ", ".join(targets.ordered(offer.arch or "unknown" for offer in unfit))
        text = f"Dropped {counted(len(unfit), 'offer')} that would fail too ({archs})."
        context.say("replanned", text)
    elif last and last.blame and providers.capabilities(constraints.endpoint).spans_nodes:
        nodes = ", ".join(sorted(constraints.faulty_machines))
        context.say("replanned", f"Submitting again{f', without {nodes}' if nodes else ''}.")
    elif last and last.blame == "driver":
        level = versions.show(constraints.min_cuda)
        context.say("replanned", f"Asking for a host whose driver has CUDA {level} or later.")
    elif last and last.lease.offer.bid and not constraints.terms.spot:
        context.say("replanned", "Renting on demand from now on, as --on-demand-after asks.")


def wait_or_end(context: RunContext, conclusion: Conclusion, seconds: float) -> None:
    """Wait for a pod, for so long in all. A job also waits for as long as its batch has one."""
    run, clock, group = context.run, context.clock, context.group
    since = run.waiting_since or clock.now()
    left = math.inf if group.may_pass_a_pod_to(run) else since + seconds - clock.now()
    if left <= 0:
        ending.end(context, conclusion)
        return
    if run.waiting_since is None:
        how = "for another job's pod" if left == math.inf else f"up to {durations.show(left)}"
        context.say("waiting", f"{conclusion.message} Waiting {how}.")
    context.doing("Waiting for a GPU")
    # Vast.ai counts the rows that an account reads in a day, so a long wait asks less often.
    pause = min(max(context.timeouts.stock_poll, (clock.now() - since) / 10), left)
    if all(providers.capabilities(each).is_a_machine for each in run.plan.endpoints):
        pause = min(pause / _SOONER_ON_OWN_MACHINES, context.timeouts.stock_poll)
    run.waiting_since, run.offers_valid_from = since, clock.now() + pause
    context.save()
    until = clock.awake() + pause
    while True:
        limits.renew(context)
        clock.sleep(min(0.25, pause))
        is_left_alone = left == math.inf and not group.may_pass_a_pod_to(run)
        if clock.awake() >= until or context.cancellation or group.spare_for(run) or is_left_alone:
            return


def create(owner: RunContext, candidate: Candidate, constraints: Constraints) -> None:
    """Begin an attempt by renting its pod."""
    run, number = owner.run, len(owner.run.attempts) + 1
    is_free = providers.capabilities(candidate.endpoint).is_free
    up_by = owner.clock.now() + min(run.request.boot_timeout, NEVER)
    lease = Lease(
        name=names.new(run.id, number, None if is_free else up_by),
        holder=run.id,
        endpoint=candidate.endpoint,
        offer=candidate.offer,
        began=owner.clock.now(),
        price=candidate.offer.price,
        min_cuda=candidate.min_cuda,
    )
    # On a network volume, the job goes on in the folder in which it began.
    folder = next((each.pod_folder for each in run.attempts if each.job_started), None)
    run.attempts.append(Attempt(run.id, number, lease, pod_folder=folder))
    context = owner.of(run.attempts[-1])
    terms = replace(constraints.terms, regions=candidate.regions)
    try:
        loader = orders.for_the_loader(context)
        request = acquisition.prepare(context.pod, context.software.image, terms, loader)
    except BaseException:
        run.attempts.pop()  # nothing has been stored or sent
        raise
    try:
        avoided = tuple(filter(None, constraints.faulty_machines))
        request = replace(request, seconds=constraints.seconds, avoided_machines=avoided)
        acquisition.create(context.pod, request)
    except errors.UnclearCreateError as error:
        context.say("unclear", f"{error}; looking for the pod by its name.", "warning")
    except errors.ProviderError as error:
        context.report(events.CreateRefused(error))
        if isinstance(error, OutageError):
            context.clock.sleep(context.timeouts.retry * 10)
    else:
        _rented(context)


def resolve_unclear_create(context: AttemptContext) -> None:
    if context.rival:  # which must not wait
        late_pods.watch_for(context)
        problem = f"A second pod, {context.lease.name}, may exist; podguard deletes it if so."
        context.report(events.CreateUnanswered(problem))
        return
    try:
        exists = acquisition.recover(context.pod)
    except UnconfirmedError as problem:
        if not context.plan.other_endpoints:
            raise HoldError(Conclusion.of(Outcome.POD_NOT_GONE, str(problem))) from None
        late_pods.watch_for(context)
        context.report(events.CreateUnanswered(str(problem)))
        return
    if exists:
        _rented(context)
    else:
        context.report(events.CreateUnanswered())


def _rented(context: AttemptContext) -> None:
    plan, lease = context.plan, context.lease
    how = "Won a bid for" if lease.offer.bid else "Rented"
    how = "Queued for" if lease.state is LeaseState.QUEUED else how
    where, price = f" in {lease.region}" if lease.region else "", lease.price
    if plan.other_endpoints:
        where += f" from {context.pod.provider.title}"
    text = f"{how} {lease.offer.gpu}{where} at ${price:.2f}/h: pod {lease.pod_id}."
    if context.pod.provider.capabilities.is_a_machine:
        text = _taken(context)
    elif context.pod.provider.capabilities.is_free:
        text = f"Started {lease.offer.gpu}{where}: pod {lease.pod_id}."
    context.say("rented", text)
    context.run.waiting_since = None
    ceiling = plan.gpu_filter.price_ceiling
    if ceiling and price > ceiling * plan.terms.gpu_count * _PRICE_TOLERANCE:
        context.report(events.Overpriced())


def _taken(context: AttemptContext) -> str:
    offer, terms, title = context.lease.offer, context.plan.terms, context.pod.provider.title
    gpus = f"{terms.gpu_count} x {offer.gpu}" if terms.gpu_count > 1 else offer.gpu
    if offer.machine:
        return f"Took {gpus} on {title}, GPU {offer.machine.rpartition(':')[2]}."
    nodes = f" on each of {terms.nodes} nodes" if terms.nodes > 1 else ""
    return f"Queued for {gpus}{nodes} with {title}: job {context.lease.name}."
