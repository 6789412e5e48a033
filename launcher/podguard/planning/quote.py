"""A quote: the plan for a request, the offers that meet it, and the most that it can cost."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import is_within
from podguard_entrypoint.gate.command_line import split_names

from .. import providers
from ..images import facts as images
from ..job import variations
from ..job.assembly import Job
from ..job.buckets import keys
from ..job.checks import preflight
from ..job.fingerprints import fingerprints_of, with_what_depends_on_them
from ..job.resolution.solution import Resolution
from ..model import secrets
from ..model.batch import Variations
from ..model.offer import Endpoint, Terms
from ..model.option_values import NEVER
from ..model.plan import NO_TIMEOUT, USUAL_TIMEOUT, Buckets, GpuFilter, Plan
from ..model.request import Request
from ..model.run import Run
from ..model.store import Store
from . import (
    buckets,
    cautions,
    default_images,
    gpu_names,
    installation,
    kept_pods,
    nothing_to_rent,
    ranking,
    search,
)
from .constraints import for_each_provider
from .downloads import sources_of
from .software import expected_software, facts_for_the_plan, resolve_for, with_torch_choice

_UNPACKED_OVER_DOWNLOAD = 2.5
_OTHER_VOLUME_PATH = "/volume"


@dataclass
class Quote:
    plan: Plan
    job: Job
    titles: dict[Endpoint, str]
    """Of the providers that have answered."""
    candidates: list[ranking.Candidate]
    why_nothing: nothing_to_rent.NothingToRent | None
    warnings: list[str] = field(default_factory=list)
    resolution: Resolution = field(default_factory=Resolution)
    variations: Variations | None = None

    @property
    def usable(self) -> list[ranking.Candidate]:
        return [candidate for candidate in self.candidates if candidate.obstacle is None]

    @property
    def notes(self) -> list[str]:
        """What someone must be told who does not get to see the plan."""
        buckets = self.plan.buckets
        return [*self.warnings, *([f"Keys: {keys.disclosure(buckets.keys)}."] if buckets else [])]

    @property
    def worst_case(self) -> float:
        offers = [candidate.offer for candidate in self.usable]
        price = max((offer.price for offer in offers), default=0)
        if self.plan.takes_from:  # the market was not searched, and may be needed after all
            price = max(
                price, (self.plan.gpu_filter.price_ceiling or 0) * self.plan.terms.gpu_count
            )
        traffic = max((offer.traffic_cost for offer in offers), default=0)
        return cautions.worst_case(self.plan, price, traffic, self.jobs)

    @property
    def jobs(self) -> int:
        return self.variations.count if self.variations else 1


def gpu_filter_of(request: Request) -> GpuFilter:
    names = gpu_names.parse(request.gpu)[0]
    return GpuFilter(names, request.min_vram, request.max_price, request.prefer)


def terms_of(request: Request) -> Terms:
    volume, path = request.volume_and_path()
    counts = set(filter(None, [gpu_names.parse(request.gpu)[1], request.gpu_count]))
    if len(counts) > 1:
        raise UsageError(f"--gpu {request.gpu} and --gpu-count {request.gpu_count} disagree")
    return Terms(
        gpu_count=max(counts, default=1),
        cloud=request.cloud,
        regions=split_names(request.region),
        volume=volume,
        volume_path=path,
        registry_auth=request.registry_auth,
        spot=request.spot,
        min_ram_gb=request.min_ram or 0,
        min_cpus=request.min_cpus or 0,
        min_download=request.min_download,
        nodes=request.nodes,
        sbatch=request.sbatch,
        names_an_image=bool(request.image),
        python=request.python,
    )


def make_quote(request: Request, job: Job, store: Store) -> Quote:
    """Ask the providers, the registry and the index. Raises PodguardError, and rents nothing."""
    fitted = buckets.fitted(job)
    admitted = search.admit(request, gpu_filter_of(request), terms_of(request))
    warnings = [*admitted.notes, *_slips_in(request, job), *job.warnings]
    plan, resolution = _make_plan(request, job, fitted, admitted, store, warnings)
    kept, why_not = kept_pods.choose(plan, store, time.time())
    warnings += why_not
    read = fitted.inputs if fitted and fitted.setup_needs_inputs else ()
    digests = fingerprints_of(
        job, plan.task, may_swap_torch=request.may_swap_torch, fetched=[e.digest for e in read]
    )
    task = replace(plan.task, fingerprints=digests)
    plan = replace(plan, task=task, takes_from=kept.run.id if kept else None)
    constraints = for_each_provider(Run("", plan, 0), store, time.time())[: len(admitted.providers)]
    if kept:
        market = search.Market([kept.candidate])
    else:
        market = search.market(admitted.providers.__getitem__, plan.gpu_filter, constraints)
    warnings += [search.left_out(*failure) for failure in market.failures.items()]
    titles = {endpoint: provider.title for endpoint, provider in admitted.providers.items()}
    quote = Quote(plan, job, titles, market.candidates, None, warnings, resolution)
    if job.variations:
        quote.variations = with_what_depends_on_them(job.variations, job, plan.task)
    if quote.usable:
        first = quote.usable[0]
        provider = admitted.providers.get(first.endpoint)  # a kept pod's may be down
        balance = provider.balance() if provider else None
        warnings += cautions.cautions_for(plan, job, first, balance)
    else:
        quote.why_nothing = nothing_to_rent.explain(
            market.candidates, plan.gpu_filter, constraints[0]
        )
    return _with_masks(quote)


def _make_plan(
    request: Request,
    job: Job,
    fitted: Buckets | None,
    admitted: search.Admitted,
    store: Store,
    warnings: list[str],
) -> tuple[Plan, Resolution]:
    """Work out what the job needs of any pod, and add to the warnings."""
    (endpoint, *others), terms = [*admitted.providers, *admitted.down], admitted.terms
    abilities = [providers.capabilities(each) for each in (endpoint, *others)]
    timeout = request.timeout or USUAL_TIMEOUT
    if request.budget and not (request.timeout or any(each.is_free for each in abilities)):
        timeout = NO_TIMEOUT
    image, elsewhere, resolution = _images_for(request, job, admitted, store, warnings)
    warnings += image.warnings
    if fitted:
        buckets.refuse_out_of_reach(fitted.keys, (endpoint, *others))
        warnings += buckets.cautions(fitted.keys, request.timeout or USUAL_TIMEOUT)
    if image.private and not terms.registry_auth and not abilities[0].uses_local_images:
        provider = next(iter(admitted.renting().values()))
        raise UsageError(
            f"{image.name} needs a login, and podguard never uploads yours; store one with "
            f"{provider.title} and pass its id to --registry-auth"
        )
    disk_gb, volume_path = (
        _disk(request, job, fitted, [image, *elsewhere.values()], warnings),
        _volume_path(request, job, image),
    )
    terms = replace(terms, disk_gb=disk_gb, volume_path=volume_path)
    resolution = resolution or resolve_for(job, image, may_swap_torch=request.may_swap_torch)
    warnings += preflight.check(job, image.contents, resolution, force=request.force)
    warnings += resolution.troubles[:3]
    warnings += preflight.paths_left_at_home(job, _made_in_the_pod(job, fitted, terms))
    software = expected_software(image, job, resolution, request)
    software = replace(
        software,
        download_gb=software.download_gb + _fetched_gb(fitted),
        other_images={name: facts_for_the_plan(each) for name, each in elsewhere.items()},
    )
    task = replace(job.task, install=installation.planned(job, image, resolution, software))
    if terms.min_download and not all(each.is_free for each in abilities):
        sources = sources_of(job, resolution, may_swap_torch=request.may_swap_torch)
        task = replace(task, sources=tuple(sources))
    if request.may_swap_torch:
        software = with_torch_choice(software, resolution)
    plan = Plan(
        secrets.for_the_store(request, task.secrets),
        endpoint,
        terms,
        gpu_filter_of(request),
        software,
        task,
        job.results,
        timeout,
        other_endpoints=tuple(others),
        project=str(job.selection.root),
        buckets=fitted,
    )
    return plan, resolution


def _images_for(
    request: Request, job: Job, admitted: search.Admitted, store: Store, warnings: list[str]
) -> tuple[images.ImageFacts, dict[str, images.ImageFacts], Resolution | None]:
    """Return the first provider's image, those of others that differ, and any resolution.

    Only a resolution shows whether the job brings its own torch, so one is made against the
    image that has torch.
    """
    renting = admitted.renting()
    if request.image or not renting:
        return search.image_for(request, admitted), {}, None
    kept = kept_pods.of_project(str(job.selection.root), store, time.time())
    in_use = {run.plan.software.at(run.endpoint).image for run in kept}
    whole = default_images.smallest(next(iter(renting.values())), default_images.ALL, [], in_use)
    resolution = resolve_for(job, whole, may_swap_torch=request.may_swap_torch)
    software = expected_software(whole, job, resolution, request)
    needs = {
        need
        for each in job.with_each_script()
        for need in default_images.needs_of(request, each, whole, resolution, software)
    }
    chosen = {
        endpoint.name: default_images.smallest(provider, needs, warnings, in_use, known=whole)
        for endpoint, provider in renting.items()
    }
    first = next(iter(chosen.values()))
    elsewhere = {name: each for name, each in chosen.items() if each.name != first.name}
    still_holds = first.contents.lacks_torch or first.build.torch == whole.build.torch
    return first, elsewhere, resolution if still_holds else None


def _slips_in(request: Request, job: Job) -> Iterator[str]:
    """Point out what is allowed, and may not be what the user means."""
    if job.buckets:
        yield from job.buckets.warnings
        yield from buckets.mixed_into_inputs(job.buckets.buckets.inputs, job)
    if job.variations:
        yield from variations.warnings_of(job.variations)
    elif request.parallel:
        yield "--parallel does nothing without --each."
    if request.hedge is not None and request.hedge < NEVER:
        if request.volume_and_path()[0]:
            yield "--hedge does nothing with a network volume, which a second host would see."
        elif request.max_attempts == 1:
            yield "--hedge does nothing with --max-attempts 1, which allows one pod."
        elif request.hedge >= request.boot_timeout:
            yield "--hedge does nothing unless it is shorter than --boot-timeout."
    yield from preflight.limits_after_the_dashes(job, request.budget, request.max_price)


def _with_masks(quote: Quote) -> Quote:
    hidden = partial(secrets.masked, secrets=quote.plan.task.secrets)
    if quote.variations:
        quote.variations = replace(
            quote.variations, arguments=tuple(map(hidden, quote.variations.arguments))
        )
    quote.warnings = [*map(hidden, quote.warnings)]
    quote.plan = replace(quote.plan, task=secrets.with_masks(quote.plan.task))
    return quote


def _made_in_the_pod(job: Job, fitted: Buckets | None, terms: Terms) -> list[str]:
    results, inputs = job.results, fitted.inputs if fitted else ()
    fetched = [each.path for each in inputs if not each.is_of_a_run]
    fetched += {name.partition("/")[0] for name in (job.buckets.inherited if job.buckets else ())}
    paths = (results.checkpoint_dir, *results.cache, *results.collect, *fetched)
    return [os.path.normpath(path) for path in (*paths, terms.volume_path) if path]


def _volume_path(request: Request, job: Job, image: images.ImageFacts) -> str:
    """Return where to mount the volume, so that it hides none of the image's own files.

    A user who counts on the usual place keeps it, unless the image's programs lie there.
    """
    (volume, usual), contents, task = request.volume_and_path(), image.contents, job.task
    texts = (*task.command, *task.env.values(), task.setup, *job.results.collect)
    texts += (job.results.checkpoint_dir, *job.results.cache)
    is_counted_on = volume or any(usual in text for text in texts if text)
    hidden = (*contents.software_folders, *(() if is_counted_on else contents.own_folders))
    is_in_the_way = any(is_within(folder, usual) for folder in hidden)
    return _OTHER_VOLUME_PATH if is_in_the_way and ":" not in (request.volume or "") else usual


def _disk(
    request: Request,
    job: Job,
    fitted: Buckets | None,
    any_of: list[images.ImageFacts],
    warnings: list[str],
) -> int:
    """Return the size of disk to ask for.

    A pod whose image does not fit never starts, and bills all the same.
    """
    download = max(each.download_bytes or 0 for each in any_of) / 1e9
    upload = 0 if request.volume_and_path()[0] else job.selection.size / 1e9
    unpacking = fitted.checkpoint_size / 1e9 if fitted else 0
    inputs = 0 if request.volume_and_path()[0] else _fetched_gb(fitted) + unpacking
    enough = math.ceil(download * _UNPACKED_OVER_DOWNLOAD + 2 * upload + inputs)
    if request.disk is None:
        return max(Terms().disk_gb + round(inputs), enough + 10)
    asked = max(1, math.ceil(request.disk))
    if asked < max(download, 2 * upload + inputs):
        raise UsageError(f"--disk {asked} is too small; this needs about {enough} GB")
    if asked < enough:
        what = "The image and the inputs may take" if inputs else "The image may unpack to"
        warnings.append(f"{what} {enough} GB, more than --disk {asked}.")
    return asked


def _fetched_gb(fitted: Buckets | None) -> float:
    return fitted.size / 1e9 if fitted else 0
