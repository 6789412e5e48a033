"""What the next pod must be like and whom to ask for it, given the request and the attempts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.gate.rules import libraries
from podguard_entrypoint.gate.rules.fatal_error import MACHINE_BLAMES
from podguard_entrypoint.gate.tables import cuda
from podguard_entrypoint.versions import Version

from .. import providers
from ..model.attempt import Attempt, Reason
from ..model.offer import Endpoint, Terms
from ..model.plan import ExpectedSoftware
from ..model.run import Run
from ..model.store import Store
from ..system.safeguards import safeguard

_FAULTS_OF_ONE_MODEL = 2
_TURNED_DOWN = (Reason.NO_CAPACITY, Reason.DECLINED)
_NOWHERE = Endpoint("")

Places = frozenset[tuple[str, str | None]]
"""Pairs of an offer and a data centre, for providers that cannot exclude one machine."""
_UNANSWERED_IN_A_ROW = 3
_DECLINES_IN_A_ROW = 8


@dataclass(frozen=True)
class Constraints:
    """What an offer must meet at one provider, since offers and machines have ids only there."""

    software: ExpectedSoftware
    terms: Terms
    endpoint: Endpoint = _NOWHERE
    seconds: float = 0
    """How long a pod may be needed."""
    min_cuda: Version = ()
    dollars_left: float = math.inf
    unfit_archs: frozenset[str] = frozenset()
    unfit_offers: frozenset[str] = frozenset()
    sold_out: frozenset[str] = frozenset()
    faulty_machines: frozenset[str] = frozenset()
    faulty_places: Places = frozenset()
    poor_machines: frozenset[str] = frozenset()
    poor_places: Places = frozenset()
    outbid_on: frozenset[str] = frozenset()
    did_not_answer: bool = False
    """Whether the latest request for a pod there went unanswered."""


def for_each_provider(
    run: Run, store: Store, now: float, others: Sequence[Attempt] = ()
) -> list[Constraints]:
    """Return the constraints at each provider still worth asking, with what other runs found.

    `others` are attempts of the same batch, which count as if they were the run's own.
    """
    found = [constraints_of(run, endpoint, others) for endpoint in providers_left(run)]
    return [
        replace(
            each,
            faulty_machines=each.faulty_machines | store.faulty_machines(each.endpoint.url, now),
            poor_machines=each.poor_machines | store.poor_machines(each.endpoint.url, now),
        )
        for each in found
    ]


def constraints_of(run: Run, endpoint: Endpoint, others: Sequence[Attempt] = ()) -> Constraints:
    plan, request = run.plan, run.request
    attempts = [*others, *run.attempts]
    here = [attempt for attempt in attempts if attempt.lease.endpoint == endpoint]
    if providers.capabilities(endpoint).spans_nodes:
        return _for_a_cluster(run, endpoint, others)
    # Without an image, a machine's software is its own, and says nothing of another's.
    is_bare = providers.capabilities(endpoint).is_a_machine and not plan.terms.names_an_image
    alike = here if is_bare else [each for each in attempts if each.lease.offer.build is None]
    faulty = [attempt for attempt in here if attempt.found_a_faulty_host]
    poor = [attempt.lease for attempt in here if attempt.reason is Reason.POOR_HOST]
    outbid = [attempt for attempt in attempts if attempt.reason is Reason.OUTBID]
    gives_up = request.on_demand_after is not None and len(outbid) >= request.on_demand_after
    sold_out, poor_places = _sold_out_and_poor(here, run.offers_valid_from)
    return Constraints(
        software=software_of(run, others).at(endpoint),
        terms=replace(plan.terms, spot=plan.terms.spot and not gives_up),
        endpoint=endpoint,
        seconds=request.boot_timeout + plan.planned_time,
        dollars_left=math.inf if run.budget is None else run.budget - run.cost(0),
        min_cuda=max((_floor_after(a) for a in alike if a.blame == "driver"), default=()),
        unfit_archs=frozenset(filter(None, (_arch(a) for a in alike if a.blame == "gpu"))),
        unfit_offers=frozenset(a.lease.offer.id for a in here if a.blame == "gpu"),
        sold_out=sold_out,
        faulty_machines=frozenset(attempt.lease.offer.machine or "" for attempt in faulty),
        faulty_places=_faulty_places(faulty, [a for a in others if a.job_started and not a.blame]),
        poor_machines=frozenset(filter(None, (lease.offer.machine for lease in poor))),
        poor_places=poor_places,
        outbid_on=frozenset(attempt.lease.offer.id for attempt in outbid[-1:]),
        did_not_answer=bool(here) and here[-1].reason is Reason.UNANSWERED,
    )


def _for_a_cluster(run: Run, endpoint: Endpoint, others: Sequence[Attempt]) -> Constraints:
    """Its nodes differ in ways that it does not show, so one that will not do is excluded."""
    attempts, request = [*others, *run.attempts], run.request
    blamed = (each for each in attempts if each.blame in MACHINE_BLAMES)
    nodes = (node for each in blamed for node in each.blamed_nodes or [each.lease.region])
    waits = request.keep + request.keep_on_failure
    return Constraints(
        software=software_of(run, others),
        terms=run.plan.terms,
        endpoint=endpoint,
        seconds=request.boot_timeout + run.plan.planned_time + waits,
        sold_out=_sold_out_and_poor(attempts, run.offers_valid_from)[0],
        faulty_machines=frozenset(filter(None, nodes)),
    )


def uuids(attempt: Attempt) -> set[str]:
    return {gpu.uuid for gpu in attempt.survey.gpus if gpu.uuid}


def software_of(run: Run, others: Sequence[Attempt] = ()) -> ExpectedSoftware:
    """Return the job's software, as the latest gate saw it.

    A gate that checked the job's own torch has seen the build that the next pod will have.
    """
    software = run.plan.software
    for attempt in (*others, *run.attempts):
        gate = attempt.gate
        saw_job_software = run.plan.task.runs_images_torch or gate != attempt.first_gate
        if attempt.swapped_torch:  # the next pod may need none, or another
            gate, saw_job_software = attempt.first_gate, not software.replaces_torch
        build = gate.survey.build if gate else Build()
        has_own_torch = attempt.lease.offer.build is not None and not software.replaces_torch
        if saw_job_software and not has_own_torch and (build.targets or build.libraries):
            software = replace(
                software,
                build=build,
                basis="read",
                source=f"the gate of attempt {attempt.number}"
                if attempt.run == run.id
                else f"the gate of job {attempt.run}",
                may_change=False,
                is_unresolved=False,
            )
    return software


@safeguard("another provider is asked")
def providers_left(run: Run) -> list[Endpoint]:
    """Return the providers that have neither refused the account nor stopped answering.

    Only refusals since the run's last pod count: a balance may have been topped up meanwhile.
    """
    return [endpoint for endpoint in run.plan.endpoints if not dropped_by(run, endpoint)]


def dropped_by(run: Run, endpoint: Endpoint) -> Attempt | None:
    """Return the attempt after which a provider is no longer asked, if there is one."""
    tries = _since_the_last_pod(run, endpoint)
    unanswered = [*takewhile(lambda attempt: attempt.reason is Reason.UNANSWERED, tries)]
    is_refused = bool(tries) and tries[0].reason in (Reason.REFUSED, Reason.REJECTED)
    return tries[0] if is_refused or len(unanswered) >= _UNANSWERED_IN_A_ROW else None


def keeps_declining(run: Run, endpoint: Endpoint) -> bool:
    """Whether so many creates in a row were declined that no more are worth trying.

    A market of single machines has no last offer, so some refusals in a row stand for all.
    """
    latest = _since_the_last_pod(run, endpoint)[:_DECLINES_IN_A_ROW]
    return len(latest) == _DECLINES_IN_A_ROW and all(
        attempt.reason is Reason.DECLINED
        and attempt.lease.offer.machine
        and attempt.lease.began >= run.offers_valid_from
        for attempt in latest
    )


def _arch(attempt: Attempt) -> str | None:
    seen = attempt.survey.gpus
    return seen[0].arch if seen else attempt.lease.offer.arch


def _floor_after(attempt: Attempt) -> Version:
    """Return the CUDA level that the next host needs, after this one's driver was too old."""
    reported, software = attempt.survey.driver.cuda, attempt.survey.build
    # With a compat library in the way, the level that libcuda reports is not the host's.
    had = attempt.lease.host_cuda or reported or attempt.lease.min_cuda
    next_level = min((level for level in cuda.levels() if level > had), default=had) if had else ()
    toolkit = software.cuda
    enough = cuda.floor_level(toolkit) if had < cuda.floor_level(toolkit) else toolkit
    blamed = {finding.subject for finding in attempt.gate.failures} if attempt.gate else set()
    of_packages = (
        libraries.driver_for(library, _arch(attempt) or "")
        for library in software.libraries
        if library.path in blamed
    )
    return max(next_level, enough, attempt.needed_cuda, *of_packages)


def _sold_out_and_poor(attempts: list[Attempt], valid_from: float) -> tuple[frozenset[str], Places]:
    """Return the offers that gave no pod, and the places that gave a poor one.

    After a poor host, a request leaves its data centre out. If that request is turned down, the
    offer is not sold out yet: the poor place is all that it has left.
    """
    sold_out: set[str] = set()
    poor: set[tuple[str, str | None]] = set()
    for attempt in attempts:
        offer = attempt.lease.offer
        everywhere = {(offer.id, region) for region in offer.regions}
        is_turned_down = attempt.reason in _TURNED_DOWN and attempt.lease.began >= valid_from
        if attempt.reason is Reason.POOR_HOST:
            poor.add((offer.id, attempt.lease.region))
        elif is_turned_down and everywhere & poor and everywhere - poor:
            poor |= everywhere
        elif is_turned_down or attempt.reason is Reason.OVERPRICED:
            sold_out.add(offer.id)
    return frozenset(sold_out), frozenset(poor)


def _faulty_places(faults: list[Attempt], sound: list[Attempt]) -> Places:
    """Return where faults repeat. In a batch, each sound pod of a model makes up for one."""
    places = set()
    counts: Counter[str] = Counter()
    counts.subtract(attempt.lease.offer.id for attempt in sound)
    seen: set[str] = set()
    for attempt in faults:
        counts[attempt.lease.offer.id] += 1
        if counts[attempt.lease.offer.id] >= _FAULTS_OF_ONE_MODEL or uuids(attempt) & seen:
            places.add((attempt.lease.offer.id, attempt.lease.region))
        seen |= uuids(attempt)
    return frozenset(places)


def _since_the_last_pod(run: Run, endpoint: Endpoint) -> list[Attempt]:
    """Return the attempts at a provider since the run last had a pod, the latest first."""
    since = takewhile(lambda attempt: not attempt.lease.pod_id, reversed(run.main_attempts))
    return [attempt for attempt in since if attempt.lease.endpoint == endpoint]
