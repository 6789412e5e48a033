"""What planning asks of the world: who takes a request, their offers, and an image's facts."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from podguard_entrypoint.errors import PodguardError, UsageError
from podguard_entrypoint.gate.tables import gpus
from podguard_entrypoint.versions import show

from .. import providers
from ..images import facts as images
from ..images.guess import Contents
from ..images.image import NoSuchImageError
from ..model.offer import Endpoint, Terms
from ..model.plan import GpuFilter
from ..model.request import Request
from ..providers.errors import BadHostError, OutageError
from ..providers.provider import Hints, Provider
from ..system import trace
from . import gpu_names, ranking
from .constraints import Constraints
from .ranking import Candidate

if TYPE_CHECKING:
    from podguard_entrypoint.protocol.machine import OwnSoftware

T = TypeVar("T")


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

    def renting(self) -> dict[Endpoint, Provider]:
        """Return those whose pods need an image, also if they are down."""
        endpoints = (*self.providers, *self.down)
        return {
            each: self.providers.get(each) or providers.connect(each)
            for each in endpoints
            if not providers.capabilities(each).is_a_machine
        }


def admit(
    request: Request, gpu_filter: GpuFilter, terms: Terms, *, to_rent: bool = True
) -> Admitted:
    """Prove the keys and the terms. Raises if no provider is left, or a host is of no use."""
    endpoints = _endpoints_of(request)
    _check_names(endpoints, gpu_filter, terms)
    result, errors = Admitted(terms), []

    def accept(endpoint: Endpoint) -> Provider:
        provider = providers.connect(endpoint)
        if to_rent and provider.capabilities.needs_certificate and not shutil.which("openssl"):
            raise UsageError(
                f"{provider.title} needs the openssl command, to secure the pod's port"
            )
        completed = provider.accept(result.terms)
        if not provider.capabilities.is_a_machine:
            result.terms = completed
        return provider

    for endpoint, answer in _asking(endpoints, accept):
        try:
            result.providers[endpoint] = answer()
        except BadHostError:
            raise
        except PodguardError as error:
            errors.append(error)
            result.notes.append(left_out(endpoint, error))
            if isinstance(error, OutageError):
                result.down[endpoint] = error
    if not result.providers:
        raise as_one(errors)
    return result


def _endpoints_of(request: Request) -> list[Endpoint]:
    chosen = providers.listed(request.provider)
    if request.nodes > 1 and not all(each.capabilities.spans_nodes for each in chosen):
        raise UsageError(
            f"--nodes needs --provider slurm; {request.provider} gives a job one machine, "
            "with up to --gpu-count GPUs"
        )
    folder = request.volume_and_path()[1] if (request.volume or "").startswith(":") else ""
    return [e for each in chosen for e in each.endpoints(os.environ, request.hosts, folder)]


def _asking(
    endpoints: Sequence[Endpoint], ask: Callable[[Endpoint], T]
) -> Iterator[tuple[Endpoint, Callable[[], T]]]:
    """Yield each with what gives its answer. Machines are many and slow, so all are asked now."""
    machines = [each for each in endpoints if providers.capabilities(each).is_a_machine]
    with ThreadPoolExecutor(len(machines) or 1) as pool:
        asked = {each: pool.submit(trace.carried(ask), each) for each in machines if endpoints[1:]}
        for each in endpoints:
            yield each, asked[each].result if each in asked else partial(ask, each)


def left_out(endpoint: Endpoint, error: PodguardError) -> str:
    for_now = " for now" if isinstance(error, OutageError) else ""
    return f"Going on without {endpoint.label}{for_now}: {error}."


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
    by_endpoint = {each.endpoint: each for each in constraints}

    def search(is_loose: bool, endpoint: Endpoint) -> list[Candidate]:
        provider, constraint = connect(endpoint), by_endpoint[endpoint]
        if is_loose and not provider.capabilities.hides_doubtful_offers:
            return []
        hints = replace(ranking.hints(gpu_filter, constraint), is_loose=is_loose)
        return ranking.rank(provider.offers(constraint.terms, hints), gpu_filter, constraint)

    for is_loose in (False, True):
        left = [each for each in by_endpoint if each not in result.failures]
        for endpoint, ranked in _asking(left, partial(search, is_loose)):
            try:
                found |= {(endpoint, each.offer.id): each for each in ranked()}
            except PodguardError as error:
                result.failures[endpoint] = error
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


def learn_image(name: str, provider: Provider) -> images.ImageFacts:
    if name.rpartition(":")[2] in provider.own_tags:
        warning = f"{provider.title} picks this tag for each host, so only the gate can judge it."
        return images.ImageFacts(name, key="", warnings=(warning,))
    try:
        try_engine = provider.capabilities.uses_local_images
        return images.learn(name, try_engine=try_engine, registry_url=provider.registry)
    except PodguardError as error:
        raise UsageError(str(error)) from None


def image_for(request: Request, admitted: Admitted) -> images.ImageFacts:
    """Return the image that the user has named or, if nothing may be rented, a machine's own."""
    if not (name := request.image):
        return _as_an_image(admitted.first.own_software(request.python), admitted.first.title)
    if provider := next(iter(admitted.renting().values()), None):
        return learn_image(name, provider)
    try:  # its Docker has logins and images of its own
        is_here = not next(iter(admitted.providers)).url
        return replace(images.learn(name, try_engine=is_here), private=False)
    except NoSuchImageError as error:
        return images.ImageFacts(name, key="", warnings=(f"Unless Docker has it there: {error}.",))


def _as_an_image(own: OwnSoftware, title: str) -> images.ImageFacts:
    build = own.build
    contents = Contents(show(build.python_version[:2]), own.glibc, env=dict(own.variables))
    return images.ImageFacts(
        name="",
        key="",
        build=build,
        basis="read",
        source=f"{build.python} on {title}",
        cpu=build.platform.partition("-")[2],
        contents=replace(contents, lacks_torch=not build.torch),
    )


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
