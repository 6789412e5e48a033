"""What a run is about to do, shown before anything is rented."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from podguard_entrypoint import durations, versions
from podguard_entrypoint.gate import targets

from ... import providers
from ...job.buckets import keys
from ...job.resolution.solution import Package, Packages
from ...job.selection import Selection, Stays
from ...model import secrets
from ...model.offer import DEFAULT_VOLUME_PATH
from ...model.plan import Buckets
from ...model.request import Request
from ...planning import ranking, swaps
from ...planning.quote import Quote
from ...planning.ranking import Candidate, Obstacle
from ...planning.software import packages_of, worth_naming
from ...system.text import plain
from ...system.units import counted, dollars, first_few, size
from .console import paint, table, width_of, wrapped

_SHOWN, _SHOWN_SECRETS = 5, 20


def describe(quote: Quote, stream: IO[str]) -> str:
    plan, selection = quote.plan, quote.job.selection
    width = width_of(stream)
    facts = [
        ("Provider", _provider_line(quote)),
        ("Settings", ", ".join(reversed(plan.request.settings_files))),
        ("Pod", plan.takes_from and f"The one that run {plan.takes_from} has kept"),
        ("Resumes", _resumes_line(plan.request)),
        ("Image", _image_line(quote)),
        ("Build", _build_line(quote)),
        ("Packages", ", ".join(map(_package_words, _gpu_packages(quote).items())) or None),
        ("Python", _python_line(quote)),
        ("Needs", _needs_line(quote)),
        ("Setup", quote.job.setup_command),
        ("Unjudged", "; ".join(_unjudged(quote)[:3])),
        ("Workdir", plan.task.workdir != "." and plan.task.workdir),
        (
            "Command",
            shlex.join(plan.task.command) + (" (the first job's)" if quote.jobs > 1 else ""),
        ),
        ("Jobs", _jobs_line(quote)),
        ("Upload", _upload_line(selection)),
        ("From", _from_line(quote)),
        ("Left out", "; ".join(_left_out(quote)) or None),
        *_bucket_lines(plan.buckets),
        (
            "Volume",
            plan.terms.volume_path != DEFAULT_VOLUME_PATH and f"At {plan.terms.volume_path}",
        ),
        ("Limits", _limits_line(quote)),
        ("At most", _worst_case_line(quote) if quote.usable else None),
    ]
    lines = [
        f"{paint(name.ljust(9), 'bold', stream)} {wrapped(str(value), width, 10, first=10)}"
        for name, value in facts
        if value
    ]
    if quote.usable:
        several, prefer = bool(plan.other_endpoints), plan.gpu_filter.prefer
        shown = quote.usable[:_SHOWN]
        lines += ["", offers_table(shown, stream, with_providers=several, prefer=prefer)]
    hidden = quote.candidates[min(len(quote.usable), _SHOWN) :]
    counts = Counter(candidate.obstacle or "further down" for candidate in hidden)
    counts.pop(Obstacle.NOT_NAMED, None)
    if others := ", ".join(f"{number} {why}" for why, number in counts.items()):
        lines.append(paint(wrapped(f"Others: {others}", width, 2), "dim", stream))
    lines += [
        paint(wrapped(f"Warning: {warning}", width, 2), "yellow", stream)
        for warning in quote.warnings
    ]
    return "\n".join(lines) + "\n"


def offers_table(
    candidates: list[Candidate],
    stream: IO[str],
    *,
    verdicts: bool = True,
    with_providers: bool = False,
    prefer: str = "price",
) -> str:
    offers = [candidate.offer for candidate in candidates]
    columns = {
        "GPU": [offer.gpu for offer in offers],
        "ARCH": [offer.arch or "unknown" for offer in offers],
        "VRAM": [f"{offer.vram_gb:g} GB" if offer.vram_gb else "" for offer in offers],
        "$/H": [f"{offer.price:.2f}" for offer in offers],
    }
    if prefer != "price":
        estimates = (ranking.estimate(offer.gpu) for offer in offers)
        columns["SPEED"] = [f"~{speed:.2f}" if speed else "unknown" for speed in estimates]
    if with_providers:
        columns["PROVIDER"] = [candidate.endpoint.name for candidate in candidates]
    if not (offers and all(offer.machine and offer.stock != "none" for offer in offers)):
        columns["STOCK"] = [offer.stock for offer in offers]
    if any(offer.machine for offer in offers):
        columns["MACHINE"] = [
            " ".join((o.machine, *o.regions)) if o.machine else "" for o in offers
        ]
    if verdicts:
        columns["VERDICT"] = [candidate.verdict for candidate in candidates]
    if any(candidate.swap for candidate in candidates):
        columns["TORCH"] = [_swap_words(candidate) for candidate in candidates]
    if any(offer.doubts for offer in offers):
        columns["DOUBTS"] = ["; ".join(doubt.text for doubt in offer.doubts) for offer in offers]
    text = table(list(columns), zip(*columns.values(), strict=True), stream, right=(2, 3))
    note = f"SPEED is an estimate from vendors' figures; the {ranking.REFERENCE} has 1."
    return f"{text}\n{paint(note, 'dim', stream)}" if "SPEED" in columns else text


def offer_json(candidate: Candidate) -> dict[str, Any]:
    offer, speed = candidate.offer, ranking.estimate(candidate.offer.gpu)
    return {
        "provider": candidate.endpoint.name,
        "gpu": offer.gpu,
        "arch": offer.arch,
        "vram_gb": offer.vram_gb,
        "price_usd_per_hour": round(offer.price, 4),
        "stock": offer.stock,
        "verdict": candidate.verdict,
        "min_cuda": versions.show(candidate.min_cuda) or None,
        "estimated_speed": speed and round(speed, 2),
        "doubts": [doubt.text for doubt in offer.doubts],
    }


def as_json(quote: Quote) -> dict[str, Any]:
    plan, selection = quote.plan, quote.job.selection
    endpoint = quote.usable[0].endpoint if quote.usable else plan.endpoint
    return {
        "provider": endpoint.name,
        "simulated": providers.is_simulated(plan.endpoint),
        "takes_pod_of": plan.takes_from,
        "image": plan.software.at(endpoint).image,
        "torch": plan.software.build.torch,
        "basis": plan.software.basis,
        "torch_pinned_by": list(quote.resolution.torch_pinned_by),
        "python": quote.resolution.python or None,
        "packages": {n: p.version or None for n, p in sorted(quote.resolution.packages.items())},
        "setup": quote.job.setup_command,
        "command": list(plan.task.command),
        "from": plan.request.from_,
        "jobs": quote.variations and quote.variations.settings(),
        "upload_bytes": selection.size - selection.size_of(selection.on_the_volume),
        "left_out": sorted(quote.job.selection.left_out),
        "settings_files": list(plan.request.settings_files),
        "unjudged": _unjudged(quote),
        "gpu_count": plan.terms.gpu_count,
        "nodes": plan.terms.nodes,
        "budget_usd": plan.request.budget,
        "timeout_seconds": plan.timeout if plan.has_a_timeout else None,
        "inputs": [
            {"path": source.path, "url": source.url, "files": source.files, "bytes": source.size}
            for source in (plan.buckets.inputs if plan.buckets else ())
        ],
        "disk_gb": plan.terms.disk_gb,
        "bucket_keys": plan.buckets and keys.disclosure(plan.buckets.keys),
        "worst_case_usd": round(quote.worst_case, 2),
        "offers": [offer_json(candidate) | _swap_json(candidate) for candidate in quote.usable],
        "warnings": quote.warnings,
    }


def _resumes_line(request: Request) -> str | None:
    if not request.retries:
        return request.resume and f"Run {request.resume}, from its last whole checkpoint"
    text = (
        f"The {counted(len(request.retries), 'job')} of batch {request.resume} that did not succeed"
    )
    count = sum(each.checkpoint_of is not None for each in request.retries)
    return f"{text}, {count} from a checkpoint" if count else text


def _upload_line(selection: Selection) -> str:
    own = {*selection.files, *selection.links} - selection.inherited
    text = f"{counted(len(own), 'file')}, {size(selection.size_of(own))}, from {selection.root}"
    there = selection.size_of(own.intersection(selection.on_the_volume))
    return f"{text}; {size(there)} of that is on the volume already" if there else text


def _from_line(quote: Quote) -> str | None:
    selection, buckets, run = quote.job.selection, quote.plan.buckets, quote.plan.request.from_
    files, total, where = len(selection.inherited), selection.size_of(selection.inherited), ""
    for source in (each for each in (buckets.inputs if buckets else ()) if each.is_of_a_run):
        files, total, where = source.files, source.size, f", in {source.url}"
    where = "; what its kept pod has does not travel" if run == quote.plan.takes_from else where
    return run and f"The results of run {run}: {counted(files, 'file')}, {size(total)}{where}"


def _bucket_lines(buckets: Buckets | None) -> Iterator[tuple[str, str]]:
    if buckets is None:
        return
    for source in (each for each in buckets.inputs if not each.is_of_a_run):
        amount = f"{counted(source.files, 'file')}, {size(source.size)}"
        yield "Input", f"{source.path}: {amount}, from {source.url}"
    if buckets.output:
        yield "Output", f"{buckets.output}/RUN-ID"
    yield "Keys", keys.disclosure(buckets.keys)


def _jobs_line(quote: Quote) -> str | None:
    if (batch := quote.variations) is None:
        return None
    lists, jobs = [], batch.settings()
    for name in batch.values:
        values = dict.fromkeys(job[name] for job in jobs) if batch.only else batch.values[name]
        shown = [*map(plain, values)]
        shown = shown if len(shown) <= _SHOWN + 1 else [*shown[: _SHOWN - 1], "...", shown[-1]]
        lists.append(f"{name} = {', '.join(shown)}")
    return f"{batch.count:,}, {min(batch.parallel, batch.count)} at a time: {'; '.join(lists)}"


def _provider_line(quote: Quote) -> str:
    titles = " or ".join(quote.titles.values())
    if providers.is_simulated(quote.plan.endpoint):
        return f"SIMULATED {titles}: no real GPU, no real money"
    return titles


def _image_line(quote: Quote) -> str:
    plan = quote.plan
    has_a_machine = any(providers.capabilities(each).is_a_machine for each in plan.endpoints)
    others = (f"; on {name}, {each.image}" for name, each in plan.software.other_images.items())
    line = "".join([plan.software.image, *others])
    is_optional = has_a_machine and line and not plan.terms.names_an_image
    return f"{line}, if a pod is rented" if is_optional else line


def _build_line(quote: Quote) -> str:
    software = quote.plan.software
    if not software.build.torch:
        if software.source and not (software.image or software.replaces_torch):
            return f"no PyTorch in {software.source}"
        return "not known yet; the gate will read it in the pod"
    line = f"{software.build.label}, {software.basis} from {software.source}"
    pinning = quote.resolution.torch_pinned_by if software.replaces_torch else ()
    return f"{line}; pinned by {' and '.join(pinning)}" if pinning else line


def _gpu_packages(quote: Quote) -> Packages:
    return worth_naming(packages_of(quote.job, quote.resolution))


def _package_words(named: tuple[str, Package]) -> str:
    name, package = named
    asker = f" (from {package.asked_by[0].name})" if package.asked_by else ""
    return f"{name} {package.version}".strip() + asker


def _python_line(quote: Quote) -> str | None:
    python, spare = quote.resolution.python, quote.resolution.spare_python
    if spare:
        return f"{spare}, unless the job's packages suit the image's, which is not known"
    return f"{python}, since the job's packages do not suit the image's" if python else None


def _needs_line(quote: Quote) -> str | None:
    software = quote.plan.software
    used = [need for need in software.card_needs if need.is_used]
    newest = max(used, key=lambda need: targets.capability(need.arch), default=None)
    needs = [f"{newest.arch} or later, for {newest.of}"] if newest else []
    floor = min((candidate.min_cuda for candidate in quote.usable), default=())
    if floor > software.required_cuda and (software.replaces_torch or software.packages_cuda):
        needs.append(f"a driver with CUDA {versions.show(floor)} or later")
    return "; ".join(needs) or None


def _swap_words(candidate: Candidate) -> str:
    swap = candidate.swap
    return f"{swap.torch}, about {swaps.download_gb(swap):g} GB to download" if swap else "as it is"


def _swap_json(candidate: Candidate) -> dict[str, Any]:
    swap = candidate.swap
    return {"swap": swap and {"torch": swap.torch, "download_gb": swaps.download_gb(swap)}}


def _unjudged(quote: Quote) -> list[str]:
    """Return why the job may install more than was judged. That is no fault of the job's."""
    return [secrets.masked(gap, quote.job.task.secrets) for gap in quote.resolution.gaps]


def _left_out(quote: Quote) -> Iterator[str]:
    """Name the first of each kind: the largest, and then those near the top."""
    left_out, large = quote.job.selection.left_out, quote.job.selection.large()
    in_order = sorted(left_out, key=lambda name: (-large.get(name, 0), name.count("/"), name))
    for why in Stays:
        names = [
            f"{name} ({size(large[name])})" if name in large else name
            for name in in_order
            if left_out[name] is why
        ]
        most = _SHOWN_SECRETS if why is Stays.SECRET else _SHOWN
        if names:
            yield f"{first_few([*map(plain, names)], most)} ({why})"


def _limits_line(quote: Quote) -> str:
    request, parts = quote.plan.request, [counted(quote.plan.terms.gpu_count, "GPU")]
    if (nodes := quote.plan.terms.nodes) > 1:
        parts[0] += f" on each of {nodes} nodes"
    if quote.plan.has_a_timeout:
        parts.append(f"--timeout {durations.show(quote.plan.timeout)}")
    if request.is_dev:
        parts.append(f"ends when idle for {durations.show(request.idle_timeout or 0)}")
    if request.budget:
        price = quote.usable[0].offer.price if quote.usable else 0
        buys = (
            f", which buys about {durations.show(request.budget / price * 3600)}" if price else ""
        )
        parts.append(f"--budget {dollars(request.budget)}{buys}")
    return "; ".join(parts)


def _worst_case_line(quote: Quote) -> str:
    request, abilities = quote.plan.request, map(providers.capabilities, quote.plan.endpoints)
    if all(each.is_free for each in abilities):
        return f"{dollars(0)}, since nothing is rented"
    if quote.worst_case == request.budget:
        return f"{dollars(quote.worst_case)}, the --budget"
    each = dollars(quote.worst_case / request.max_attempts / quote.jobs)
    job = f"the whole --timeout of {durations.show(quote.plan.timeout)} on the dearest GPU"
    if request.max_attempts > 1:
        moved = f"{'each' if quote.jobs > 1 else 'the'} job through all {request.max_attempts} pods"
        job = f"if faults moved {moved}, at {each} for {job}"
    else:
        job = f"with {job}"
    outbid = ", and more each time it is outbid" if quote.plan.terms.spot else ""
    if request.keep:
        job += f", --keep {durations.show(request.keep)} included"
    return f"{dollars(quote.worst_case)} {job}{outbid}; --budget sets a cap"
