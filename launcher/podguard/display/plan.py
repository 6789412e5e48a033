"""What a run is about to do, shown before anything is rented."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from podguard_entrypoint import durations, targets, versions

from .. import providers
from ..buckets import access
from ..planning import gpu_packages, speeds, swaps
from ..planning.plan import Plan
from ..planning.ranking import Candidate, Obstacle
from ..plumbing.units import counted, dollars, size
from ..project.selection import Stays
from ..providers.base import DEFAULT_VOLUME_PATH
from ..records import secrets
from ..records.spec import Buckets
from ..resolving.packages import Package, Packages
from .console import paint, plain, table

_SHOWN, _SHOWN_SECRETS = 5, 20


def describe(plan: Plan, stream: IO[str]) -> str:
    spec, selection = plan.spec, plan.job.selection
    files = len(selection.files) + len(selection.links)
    facts = [
        ("Provider", _provider_line(plan)),
        ("Settings", ", ".join(reversed(plan.settings_files))),
        ("Pod", spec.takes_from and f"The one that run {spec.takes_from} has kept"),
        ("Resumes", spec.resumes and f"Run {spec.resumes}, from its last whole checkpoint"),
        ("Image", spec.software.image),
        ("Build", _build_line(plan)),
        ("Packages", ", ".join(map(_package_words, _gpu_packages(plan).items())) or None),
        ("Python", _python_line(plan)),
        ("Needs", _needs_line(plan)),
        ("Setup", plan.job.setup_command),
        ("Unjudged", "; ".join(_unjudged(plan)[:3])),
        ("Workdir", spec.task.workdir != "." and spec.task.workdir),
        ("Command", shlex.join(spec.task.command) + " (the first job's)" * (plan.jobs > 1)),
        ("Jobs", _jobs_line(plan)),
        ("Upload", f"{counted(files, 'file')}, {size(selection.size)}, from {selection.root}"),
        ("Left out", "; ".join(_left_out(plan)) or None),
        *_bucket_lines(spec.buckets),
        (
            "Volume",
            spec.terms.volume_path != DEFAULT_VOLUME_PATH and f"At {spec.terms.volume_path}",
        ),
        ("Limits", _limits_line(plan)),
        ("At most", _worst_case_line(plan) if plan.usable else None),
    ]
    lines = [f"{paint(name.ljust(9), 'bold', stream)} {value}" for name, value in facts if value]
    if plan.usable:
        several, prefer = bool(spec.other_endpoints), spec.gpu_filter.prefer
        shown = plan.usable[:_SHOWN]
        lines += ["", offers_table(shown, stream, with_providers=several, prefer=prefer)]
    hidden = plan.candidates[min(len(plan.usable), _SHOWN) :]
    counts = Counter(candidate.obstacle or "further down" for candidate in hidden)
    counts.pop(Obstacle.NOT_NAMED, None)
    if others := ", ".join(f"{number} {why}" for why, number in counts.items()):
        lines.append(paint(f"Others: {others}", "dim", stream))
    lines += [paint(f"Warning: {warning}", "yellow", stream) for warning in plan.warnings]
    return "\n".join(lines) + "\n"


def _bucket_lines(buckets: Buckets | None) -> Iterator[tuple[str, str]]:
    if buckets is None:
        return
    for each in buckets.inputs:
        yield (
            "Input",
            f"{each.path}: {counted(each.files, 'file')}, {size(each.size)}, from {each.url}",
        )
    if buckets.output:
        yield "Output", f"{buckets.output}/RUN-ID"
    yield "Keys", access.disclosure(buckets.keys)


def _jobs_line(plan: Plan) -> str | None:
    if (batch := plan.variations) is None:
        return None
    lists = []
    for name, values in batch.values.items():
        shown = [*map(plain, values)]
        shown = shown if len(shown) <= _SHOWN + 1 else [*shown[: _SHOWN - 1], "...", shown[-1]]
        lists.append(f"{name} = {', '.join(shown)}")
    return f"{batch.count:,}, {min(batch.parallel, batch.count)} at a time: {'; '.join(lists)}"


def _provider_line(plan: Plan) -> str:
    titles = " or ".join(plan.titles.values())
    if providers.is_simulated(plan.spec.endpoint):
        return f"SIMULATED {titles}: no real GPU, no real money"
    return titles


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
        estimates = (speeds.estimate(offer.gpu) for offer in offers)
        columns["SPEED"] = [f"~{speed:.2f}" if speed else "unknown" for speed in estimates]
    if with_providers:
        columns["PROVIDER"] = [candidate.endpoint.name for candidate in candidates]
    if not (offers and all(offer.machine for offer in offers)):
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
    note = f"SPEED is an estimate from vendors' figures; the {speeds.REFERENCE} has 1."
    return f"{text}\n{paint(note, 'dim', stream)}" if "SPEED" in columns else text


def offer_json(candidate: Candidate) -> dict[str, Any]:
    offer, speed = candidate.offer, speeds.estimate(candidate.offer.gpu)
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


def as_json(plan: Plan) -> dict[str, Any]:
    spec = plan.spec
    return {
        "provider": (plan.usable[0].endpoint if plan.usable else spec.endpoint).name,
        "simulated": providers.is_simulated(spec.endpoint),
        "takes_pod_of": spec.takes_from,
        "image": spec.software.image,
        "torch": spec.software.build.torch,
        "basis": spec.software.basis,
        "torch_pinned_by": list(plan.resolution.torch_pinned_by),
        "python": plan.resolution.python or None,
        "packages": {n: p.version or None for n, p in sorted(plan.resolution.packages.items())},
        "setup": plan.job.setup_command,
        "command": list(spec.task.command),
        "jobs": plan.variations and plan.variations.settings(),
        "upload_bytes": plan.job.selection.size,
        "left_out": sorted(plan.job.selection.left_out),
        "settings_files": list(plan.settings_files),
        "unjudged": _unjudged(plan),
        "gpu_count": spec.terms.gpu_count,
        "budget_usd": spec.limits.budget,
        "timeout_seconds": spec.limits.timeout if spec.limits.has_a_timeout else None,
        "inputs": [
            {"path": each.path, "url": each.url, "files": each.files, "bytes": each.size}
            for each in (spec.buckets.inputs if spec.buckets else ())
        ],
        "disk_gb": spec.terms.disk_gb,
        "bucket_keys": spec.buckets and access.disclosure(spec.buckets.keys),
        "worst_case_usd": round(plan.worst_case, 2),
        "offers": [offer_json(each) | _swap_json(each) for each in plan.usable],
        "warnings": plan.warnings,
    }


def _build_line(plan: Plan) -> str:
    software = plan.spec.software
    if not software.build.torch:
        return "not known yet; the gate will read it in the pod"
    line = f"{software.build.label}, {software.basis} from {software.source}"
    pinning = plan.resolution.torch_pinned_by if software.replaces_torch else ()
    return f"{line}; pinned by {' and '.join(pinning)}" if pinning else line


def _gpu_packages(plan: Plan) -> Packages:
    return gpu_packages.worth_naming(gpu_packages.packages_of(plan.job, plan.resolution))


def _package_words(named: tuple[str, Package]) -> str:
    name, package = named
    asker = f" (from {package.asked_by[0].partition(', line')[0]})" if package.asked_by else ""
    return f"{name} {package.version}".strip() + asker


def _python_line(plan: Plan) -> str | None:
    python, spare = plan.resolution.python, plan.resolution.spare_python
    if spare:
        return f"{spare}, unless the job's packages suit the image's, which is not known"
    return f"{python}, since the job's packages do not suit the image's" if python else None


def _needs_line(plan: Plan) -> str | None:
    software = plan.spec.software
    used = [need for need in software.card_needs if need.is_used]
    newest = max(used, key=lambda need: targets.capability(need.arch), default=None)
    needs = [f"{newest.arch} or later, for {newest.of}"] if newest else []
    floor = min((candidate.min_cuda for candidate in plan.usable), default=())
    if floor > software.required_cuda and (software.replaces_torch or software.packages_cuda):
        needs.append(f"a driver with CUDA {versions.show(floor)} or later")
    return "; ".join(needs) or None


def _swap_words(candidate: Candidate) -> str:
    swap = candidate.swap
    return f"{swap.torch}, about {swaps.download_gb(swap):g} GB to download" if swap else "as it is"


def _swap_json(candidate: Candidate) -> dict[str, Any]:
    swap = candidate.swap
    return {"swap": swap and {"torch": swap.torch, "download_gb": swaps.download_gb(swap)}}


def _unjudged(plan: Plan) -> list[str]:
    """Return why the job may install more than was judged. That is no fault of the job's."""
    return [secrets.masked(gap, plan.job.task.secrets) for gap in plan.resolution.gaps]


def _left_out(plan: Plan) -> Iterator[str]:
    """Name the first of each kind: the largest, and then those near the top."""
    left_out, large = plan.job.selection.left_out, plan.job.selection.large()
    in_order = sorted(left_out, key=lambda name: (-large.get(name, 0), name.count("/"), name))
    for why in Stays:
        names = [
            f"{name} ({size(large[name])})" if name in large else name
            for name in in_order
            if left_out[name] is why
        ]
        most = _SHOWN_SECRETS if why is Stays.SECRET else _SHOWN
        more = f" and {len(names) - most:,} more" if names[most:] else ""
        if names:
            yield f"{', '.join(map(plain, names[:most]))}{more} ({why})"


def _limits_line(plan: Plan) -> str:
    limits, parts = plan.spec.limits, [counted(plan.spec.terms.gpu_count, "GPU")]
    if limits.has_a_timeout:
        parts.append(f"--timeout {durations.show(limits.timeout)}")
    if limits.budget:
        price = plan.usable[0].offer.price if plan.usable else 0
        buys = f", which buys about {durations.show(limits.budget / price * 3600)}" if price else ""
        parts.append(f"--budget {dollars(limits.budget)}{buys}")
    return "; ".join(parts)


def _worst_case_line(plan: Plan) -> str:
    limits = plan.spec.limits
    if plan.worst_case == limits.budget:
        return f"{dollars(plan.worst_case)}, the --budget"
    each = dollars(plan.worst_case / limits.max_attempts / plan.jobs)
    job = f"the whole --timeout of {durations.show(limits.timeout)} on the dearest GPU"
    if limits.max_attempts > 1:
        moved = f"{'each' if plan.jobs > 1 else 'the'} job through all {limits.max_attempts} pods"
        job = f"if faults moved {moved}, at {each} for {job}"
    else:
        job = f"with {job}"
    outbid = ", and more each time it is outbid" if plan.spec.terms.spot else ""
    job += f", --keep {durations.show(limits.keep)} included" if limits.keep else ""
    return f"{dollars(plan.worst_case)} {job}{outbid}; --budget sets a cap"
