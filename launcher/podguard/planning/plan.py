"""A plan: what a job needs, the offers that meet that, and the most that it can cost."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import is_within

from .. import providers
from ..buckets import access
from ..checks import arguments, before_renting
from ..images import facts as images
from ..project.fingerprints import fingerprints_of, with_what_depends_on_them
from ..project.job import Job
from ..providers.base import Terms
from ..providers.registration import Endpoint
from ..records import secrets
from ..records.batch import Variations
from ..records.run import Run
from ..records.spec import Buckets, GpuFilter, Invocation, Limits, ResultOptions, Spec
from ..records.store import Store
from ..resolving.packages import Resolution
from . import admission, buckets, costs, installation, kept_pods, nothing_to_rent, ranking, search
from .cautions import cautions_for
from .constraints import for_each_provider
from .resolution import resolve_for
from .software import expected_software, with_torch_choice
from .sources import sources_of

_UNPACKED_OVER_DOWNLOAD = 2.5
_OTHER_VOLUME_PATH = "/volume"


@dataclass(frozen=True)
class PlanInput:
    """A request that has been checked, with its project read."""

    provider: str
    image: str
    terms: Terms
    disk_gb: int | None
    gpu_filter: GpuFilter
    job: Job
    results: ResultOptions
    limits: Limits
    invocation: Invocation
    schedule: str | None = None
    may_swap_torch: bool = False
    force: bool = False
    name: str | None = None
    resumes: str | None = None
    buckets: Buckets | None = None
    warnings: Sequence[str] = ()
    variations: Variations | None = None
    """For a batch. The rest is its first job's."""
    settings_files: tuple[str, ...] = ()
    names_the_volumes_path: bool = False


@dataclass
class Plan:
    spec: Spec
    job: Job
    titles: dict[Endpoint, str]
    """Of the providers that have answered."""
    candidates: list[ranking.Candidate]
    why_nothing: nothing_to_rent.NothingToRent | None
    warnings: list[str] = field(default_factory=list)
    resolution: Resolution = field(default_factory=Resolution)
    variations: Variations | None = None
    settings_files: tuple[str, ...] = ()

    @property
    def usable(self) -> list[ranking.Candidate]:
        return [candidate for candidate in self.candidates if candidate.obstacle is None]

    @property
    def notes(self) -> list[str]:
        """What someone must be told who does not get to see the plan."""
        buckets = self.spec.buckets
        return [*self.warnings, *([f"Keys: {access.disclosure(buckets.keys)}."] if buckets else [])]

    @property
    def worst_case(self) -> float:
        offers = [candidate.offer for candidate in self.usable]
        price = max((offer.price for offer in offers), default=0)
        if self.spec.takes_from:  # the market was not searched, and may be needed after all
            price = max(
                price, (self.spec.gpu_filter.price_ceiling or 0) * self.spec.terms.gpu_count
            )
        traffic = max((offer.traffic_cost for offer in offers), default=0)
        return costs.worst_case(self.spec, price, traffic, self.jobs)

    @property
    def jobs(self) -> int:
        return self.variations.count if self.variations else 1


def make_plan(asked: PlanInput, store: Store) -> Plan:
    admitted = admission.admit(asked.provider, asked.gpu_filter, asked.terms)
    (endpoint, *others), terms = [*admitted.providers, *admitted.down], admitted.terms
    is_local = providers.named(endpoint.name).uses_local_images
    image = search.learn_image(asked.image, admitted.first, try_engine=is_local)
    warnings = [*admitted.notes, *asked.warnings, *asked.job.warnings, *image.warnings]
    if asked.buckets:
        buckets.refuse_out_of_reach(asked.buckets.keys, (endpoint, *others))
        warnings += buckets.cautions(asked.buckets.keys, asked.limits.planned_time)
    if image.private and not terms.registry_auth and not is_local:
        raise UsageError(
            f"{asked.image} needs a login, and podguard never uploads yours; store one with "
            f"{admitted.first.title} and pass its id to --registry-auth"
        )
    terms = replace(
        terms, disk_gb=_disk(asked, image, warnings), volume_path=_volume_path(asked, image)
    )
    job = asked.job
    resolution = resolve_for(job, image, may_swap_torch=asked.may_swap_torch)
    warnings += before_renting.check(job, image.contents, resolution, force=asked.force)
    warnings += resolution.troubles[:3]
    warnings += arguments.left_at_home(job, _made_in_the_pod(asked, terms))
    software = expected_software(image, job, resolution, force=asked.force)
    software = replace(software, download_gb=software.download_gb + _fetched_gb(asked))
    task = replace(job.task, install=installation.planned(job, image, resolution, software))
    if terms.min_download and not is_local:
        sources = sources_of(job, resolution, may_swap_torch=asked.may_swap_torch)
        task = replace(task, sources=tuple(source._asdict() for source in sources))
    if asked.may_swap_torch:
        software = with_torch_choice(software, resolution)
    spec = Spec(
        endpoint,
        terms,
        asked.gpu_filter,
        software,
        task,
        asked.results,
        _with_a_limit(asked.limits) if is_local else asked.limits,
        asked.schedule,
        tuple(others),
        asked.name,
        str(job.selection.root),
        asked.invocation,
        resumes=asked.resumes,
        buckets=asked.buckets,
    )
    kept, why_not = kept_pods.choose(spec, store, time.time())
    warnings += why_not
    if kept or asked.limits.keep or asked.variations:
        read = asked.buckets.inputs if asked.buckets and asked.buckets.setup_needs_inputs else ()
        digests = fingerprints_of(
            job,
            task,
            may_swap_torch=asked.may_swap_torch,
            fetched=[each.digest for each in read],
        )
        task = replace(task, fingerprints=digests._asdict())
        spec = replace(spec, task=task, takes_from=kept.run.id if kept else None)
    constraints = for_each_provider(Run("", spec, 0), store, time.time())[: len(admitted.providers)]
    if kept:
        market = search.Market([kept.candidate])
    else:
        market = search.market(admitted.providers.__getitem__, spec.gpu_filter, constraints)
    warnings += [admission.left_out(*failure) for failure in market.failures.items()]
    titles = {endpoint: provider.title for endpoint, provider in admitted.providers.items()}
    result = Plan(spec, asked.job, titles, market.candidates, None, warnings, resolution)
    result.settings_files = asked.settings_files
    if asked.variations:
        result.variations = with_what_depends_on_them(asked.variations, job, task)
    if result.usable:
        first = result.usable[0]
        provider = admitted.providers.get(first.endpoint)  # a kept pod's may be down
        balance = provider.balance() if provider else None
        warnings += cautions_for(spec, job, first, balance, asked.variations)
    else:
        result.why_nothing = nothing_to_rent.explain(
            market.candidates, spec.gpu_filter, constraints[0]
        )
    return _with_masks(result)


def _with_masks(plan: Plan) -> Plan:
    hidden = partial(secrets.masked, secrets=plan.spec.task.secrets)
    if plan.variations:
        plan.variations = replace(
            plan.variations, arguments=tuple(map(hidden, plan.variations.arguments))
        )
    plan.warnings = [*map(hidden, plan.warnings)]
    plan.spec = replace(plan.spec, task=secrets.with_masks(plan.spec.task))
    return plan


def _with_a_limit(limits: Limits) -> Limits:
    """A budget never ends a pod that costs nothing."""
    return replace(limits, timeout=limits.planned_time)


def _made_in_the_pod(asked: PlanInput, terms: Terms) -> list[str]:
    results, inputs = asked.results, asked.buckets.inputs if asked.buckets else ()
    paths = (results.checkpoint_dir, *results.cache, *results.collect, *(i.path for i in inputs))
    return [os.path.normpath(path) for path in (*paths, terms.volume_path) if path]


def _volume_path(asked: PlanInput, image: images.ImageFacts) -> str:
    """Return where to mount the volume, so that it hides none of the image's own files.

    A user who counts on the usual place keeps it, unless the image's programs lie there.
    """
    usual, contents, task = asked.terms.volume_path, image.contents, asked.job.task
    texts = (*task.command, *task.env.values(), task.setup, *asked.results.collect)
    texts += (asked.results.checkpoint_dir, *asked.results.cache)
    is_counted_on = asked.terms.volume or any(usual in text for text in texts if text)
    hidden = (*contents.software_folders, *(() if is_counted_on else contents.own_folders))
    is_in_the_way = any(is_within(folder, usual) for folder in hidden)
    return _OTHER_VOLUME_PATH if is_in_the_way and not asked.names_the_volumes_path else usual


def _disk(asked: PlanInput, image: images.ImageFacts, warnings: list[str]) -> int:
    """Return the size of disk to ask for.

    A pod whose image does not fit never starts, and bills all the same.
    """
    download = (image.download_bytes or 0) / 1e9
    upload = asked.job.selection.size / 1e9
    unpacking = asked.buckets.checkpoint_size / 1e9 if asked.buckets else 0
    inputs = 0 if asked.terms.volume else _fetched_gb(asked) + unpacking
    enough = math.ceil(download * _UNPACKED_OVER_DOWNLOAD + 2 * upload + inputs)
    if asked.disk_gb is None:
        return max(Terms().disk_gb + round(inputs), enough + 10)
    if asked.disk_gb < max(download, 2 * upload + inputs):
        raise UsageError(f"--disk {asked.disk_gb} is too small; this needs about {enough} GB")
    if asked.disk_gb < enough:
        what = "The image and the inputs may take" if inputs else "The image may unpack to"
        warnings.append(f"{what} {enough} GB, more than --disk {asked.disk_gb}.")
    return asked.disk_gb


def _fetched_gb(asked: PlanInput) -> float:
    return asked.buckets.size / 1e9 if asked.buckets else 0
