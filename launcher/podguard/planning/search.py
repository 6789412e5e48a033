"""What planning asks of the world: who takes a request, their offers, and an image's facts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from podguard_entrypoint.errors import PodguardError, UsageError
from podguard_entrypoint.gate.tables import gpus

from .. import providers
from ..images import facts as images
from ..model.offer import Endpoint, Terms
from ..model.plan import GpuFilter
from ..providers.errors import OutageError
from ..providers.provider import Hints, Provider
from ..system import trace
from . import gpu_names, ranking
from .constraints import Constraints
from .ranking import Candidate


@dataclass
class Admitted:
    terms: Terms
    """As the providers have completed them."""
    providers: dict[Endpoint, Provider] = field(default_factory=dict)
    down: dict[Endpoint, PodguardError] = field(default_factory=dict)
    """Those that do not answer now, and may do so later in the run."""
    notes: list[str] = field(default_factory=list)

    @property
    def first(self) -> Provider:
        return next(iter(self.providers.values()))


def admit(listed: str, gpu_filter: GpuFilter, terms: Terms, *, to_rent: bool = True) -> Admitted:
    """Prove the keys and the terms. Raises only if no provider is left."""
    registrations = providers.listed(listed)
    endpoints = [registration.locate(os.environ) for registration in registrations]
    _check_names(endpoints, gpu_filter, terms)
    result, errors = Admitted(terms), []
    for endpoint in endpoints:
        try:
            provider = providers.connect(endpoint)
            if to_rent and provider.capabilities.needs_certificate and not shutil.which("openssl"):
                raise UsageError(
                    f"{provider.title} needs the openssl command, to secure the pod's port"
                )
            result.terms = provider.accept(result.terms)
            result.providers[endpoint] = provider
        except PodguardError as error:
            errors.append(error)
            result.notes.append(left_out(endpoint, error))
            if isinstance(error, OutageError):
                result.down[endpoint] = error
    if not result.providers:
        raise as_one(errors)
    return result


def left_out(endpoint: Endpoint, error: PodguardError) -> str:
    for_now = " for now" if isinstance(error, OutageError) else ""
    return f"Going on without {endpoint.name}{for_now}: {error}."


@dataclass
class Market:
    candidates: list[Candidate] = field(default_factory=list)
    """The best first, each with what speaks against it."""
    failures: dict[Endpoint, PodguardError] = field(default_factory=dict)
    """Of the providers that could not be searched."""

    @property
    def usable(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.obstacle is None]


def market(
    connect: Callable[[Endpoint], Provider],
    gpu_filter: GpuFilter,
    constraints: Sequence[Constraints],
    *,
    with_doubtful: bool = False,
) -> Market:
    """Search every provider, and raise only if none can be searched.

    Offers with doubts are asked for only if there is no sound one, or `with_doubtful` says so.
    """
    found: dict[tuple[Endpoint, str], Candidate] = {}
    result = Market()
    for is_loose in (False, True):
        for constraint in (
            constraint for constraint in constraints if constraint.endpoint not in result.failures
        ):
            try:
                provider = connect(constraint.endpoint)
                if provider.capabilities.hides_doubtful_offers or not is_loose:
                    hints = replace(ranking.hints(gpu_filter, constraint), is_loose=is_loose)
                    ranked = ranking.rank(
                        provider.offers(constraint.terms, hints), gpu_filter, constraint
                    )
                    found |= {(constraint.endpoint, c.offer.id): c for c in ranked}
            except PodguardError as error:
                result.failures[constraint.endpoint] = error
        result.candidates = ranking.in_order(found.values(), gpu_filter)
        if not with_doubtful and any(not candidate.is_poor for candidate in result.usable):
            break
    if len(result.failures) == len(constraints) and not result.usable:
        raise as_one(result.failures.values())
    return result


def as_one(errors: Iterable[PodguardError]) -> PodguardError:
    """Return one error for those of several providers. It is an outage if any of them is."""
    first, *others = sorted(
        errors, key=lambda error: (not isinstance(error, OutageError), -error.exit_code)
    )
    return type(first)("; and ".join(map(str, (first, *others)))) if others else first


def learn_image(name: str, provider: Provider, *, try_engine: bool = False) -> images.ImageFacts:
    if name.rpartition(":")[2] in provider.own_tags:
        warning = f"{provider.title} picks this tag for each host, so only the gate can judge it."
        return images.ImageFacts(name, key="", warnings=(warning,))
    try:
        return images.learn(name, try_engine=try_engine, registry_url=provider.registry)
    except PodguardError as error:
        raise UsageError(str(error)) from None


def _check_names(endpoints: list[Endpoint], gpu_filter: GpuFilter, terms: Terms) -> None:
    """Refuse a GPU name that means nothing.

    A name that the table lacks may be a card newer than the table, so ask the providers too.
    """
    for name in gpu_filter.names:
        try:
            gpu_names.check(name)
        except gpus.UnknownGpuError:
            if not any(_offers(endpoint, name, terms) for endpoint in endpoints):
                raise


def _offers(endpoint: Endpoint, name: str, terms: Terms) -> bool:
    try:
        offers = providers.connect(endpoint).offers(terms, Hints(is_loose=True))
    except PodguardError as error:
        trace.note_error(error)
        return False
    return any(gpu_names.is_named(offer, name) for offer in offers)
