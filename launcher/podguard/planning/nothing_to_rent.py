"""Why there is nothing to rent, and what would change that."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from podguard_entrypoint.gate.facts import Driver, Gpu
from podguard_entrypoint.gate.report import Finding, conclude, render_finding
from podguard_entrypoint.gate.rules.advice import with_advice
from podguard_entrypoint.gate.rules.fit import Machine
from podguard_entrypoint.gate.tables import torch_builds
from podguard_entrypoint.versions import show

from .. import providers
from ..model.attempt import Reason
from ..model.offer import Offer, Terms
from ..model.outcome import Conclusion, Outcome
from ..model.plan import ExpectedSoftware, GpuFilter, TorchChoice
from ..model.run import Run
from .constraints import Constraints, keeps_declining
from .ranking import Candidate, Obstacle, software_on
from .swaps import swap_for


class NothingToRent(NamedTuple):
    conclusion: Conclusion
    waiting_may_help: bool


def after_refusals(run: Run, otherwise: NothingToRent) -> NothingToRent:
    """Add to an explanation what the provider's refusals say.

    A refusal in unknown words counts against the request or key once every offer has met it.
    """
    declined = [attempt for attempt in run.attempts if attempt.reason is Reason.DECLINED]
    if not declined:
        return otherwise
    last = declined[-1]
    blames_key, key = last.error_id == "key", providers.named(last.lease.endpoint.name).key
    advice = f" {key.if_refused}" if blames_key and key else ""
    if len(declined) < len(run.attempts) and not keeps_declining(run, last.lease.endpoint):
        also = f"Not every refusal was for want of stock. The last other one: {last.message}"
        message = f"{otherwise.conclusion.message}\n{also}{advice}"
        return otherwise._replace(conclusion=replace(otherwise.conclusion, message=message))
    message = f"Every offer was turned down. The last: {last.message}{advice}"
    if blames_key:
        return NothingToRent(Conclusion.of(Outcome.REFUSED, message), False)
    return NothingToRent(Conclusion.blaming("config", message), True)


def explain(
    candidates: list[Candidate], gpu_filter: GpuFilter, constraints: Constraints
) -> NothingToRent:
    """Speak of the offer that came nearest to being rented."""
    order, floors = list(Obstacle), _floors(constraints.terms)
    nearest = max(
        candidates,
        key=lambda c: (order.index(c.obstacle or order[0]), -c.offer.price),
        default=None,
    )
    is_own = all(providers.capabilities(each.endpoint).is_free for each in candidates)
    if nearest and is_own and (own := _on_own_machines(nearest, candidates, gpu_filter)):
        return own
    if nearest is None or nearest.obstacle is Obstacle.NOT_NAMED:
        wanted = " or ".join(gpu_filter.names) or "GPU"
        wider = " (with --cloud community, also on hosts outside data centres)"
        lists = (
            f"`podguard gpus` lists what is{wider if constraints.terms.cloud == 'secure' else ''}"
        )
        return _no_pod(f"No {wanted}{floors} is on offer on these terms; {lists}.")
    constraints = replace(constraints, software=software_on(nearest.offer, constraints.software))
    offer, software = nearest.offer, constraints.software
    match nearest.obstacle:
        case Obstacle.CPU:
            message = f"The image is for {software.cpu} CPUs, but the hosts are {offer.cpu}."
            return NothingToRent(Conclusion.blaming("image", message), False)
        case Obstacle.VRAM:
            default = " by default" if gpu_filter.min_vram_gb is None else ""
            return _no_pod(
                f"No GPU has the {gpu_filter.vram_floor:g} GB that --min-vram asks for{default}."
            )
        case Obstacle.MACHINE:
            return _no_pod(f"No suitable GPU{floors} is on offer.")
        case Obstacle.CARD:
            needs = [finding.message for finding in nearest.findings if finding.status == "fail"]
            lines = [
                "No GPU on offer is new enough.",
                *needs,
                "Name it with --gpu to overrule that.",
            ]
            return NothingToRent(Conclusion.blaming("gpu", "\n".join(lines)), False)
        case Obstacle.BUILD:
            return NothingToRent(_nothing_fits(nearest, gpu_filter, constraints), False)
        case Obstacle.DRIVER:
            return NothingToRent(_drivers_too_old(nearest, constraints), True)
        case Obstacle.PRICE:
            default = " by default" if gpu_filter.max_price is None else ""
            return _no_pod(
                f"The cheapest suitable GPU, the {offer.gpu}, costs "
                f"${offer.price / constraints.terms.gpu_count:.2f} an hour, and --max-price allows "
                f"${gpu_filter.price_ceiling:.2f}{default}."
            )
        case Obstacle.BUDGET:
            message = (
                f"Pulling the image may cost ${offer.traffic_cost:.2f}, more than --budget allows."
            )
            return NothingToRent(Conclusion.of(Outcome.OVER_BUDGET, message), False)
        case Obstacle.FAULTY:
            message = (
                f"Every {offer.gpu} host that can be had is faulty; name more GPUs with --gpu."
            )
            return NothingToRent(Conclusion.blaming("host", message), False)
        case _:
            dearer = any(
                c.obstacle is Obstacle.PRICE and c.offer.stock != "none" for c in candidates
            )
            hint = f", or raise --max-price above ${gpu_filter.price_ceiling:.2f}" if dearer else ""
            where = (
                f" in {', '.join(constraints.terms.regions)}" if constraints.terms.regions else ""
            )
            return _no_pod(
                f"No suitable GPU{floors} is in stock{where}. "
                f"Use --wait, name more with --gpu{hint}."
            )


def _on_own_machines(
    nearest: Candidate, candidates: list[Candidate], gpu_filter: GpuFilter
) -> NothingToRent | None:
    if nearest.obstacle is Obstacle.STOCK:
        return _no_pod("Every suitable GPU is in use; --wait waits for one.")
    if nearest.obstacle is Obstacle.NOT_NAMED:
        there = ", ".join(dict.fromkeys(each.offer.gpu for each in candidates))
        message = f"There is no {' or '.join(gpu_filter.names)}, only: {there}."
        return NothingToRent(Conclusion.of(Outcome.NO_POD, message), False)
    if nearest.obstacle is Obstacle.FAULTY:
        message = "Without those that have failed, too few suitable GPUs are left."
        return NothingToRent(Conclusion.blaming("host", message), False)
    return None


def _floors(terms: Terms) -> str:
    floors = {"--min-ram": terms.min_ram_gb, "--min-cpus": terms.min_cpus}
    asked = " and ".join(f"{option} {floor:g}" for option, floor in floors.items() if floor)
    return f" with {asked}" if asked else ""


def _no_pod(message: str) -> NothingToRent:
    return NothingToRent(Conclusion.of(Outcome.NO_POD, message), True)


def _nothing_fits(
    nearest: Candidate, gpu_filter: GpuFilter, constraints: Constraints
) -> Conclusion:
    software = constraints.software
    machine = Machine(Gpu(nearest.offer.gpu, nearest.offer.arch or ""))
    report = conclude(with_advice(nearest.findings, software.build, machine, software.needs))
    lines = ["No GPU that was asked for and is on offer can run this build."]
    if software.basis == "guessed" and not gpu_filter.names_a_gpu:
        lines.append(
            f"That is a guess from {software.source}; name a GPU with --gpu to overrule it."
        )
    lines += [render_finding(finding) for finding in report.findings if finding.status == "fail"]
    lines += _about_another_torch(software, nearest.offer)
    return Conclusion.blaming(report.blame or "gpu", "\n".join(lines))


def _drivers_too_old(nearest: Candidate, constraints: Constraints) -> Conclusion:
    offer, software = nearest.offer, constraints.software
    brings_cuda = software.replaces_torch or software.packages_cuda
    job_needs_it = brings_cuda and offer.cuda >= software.required_cuda
    what, cure = ("job", "packages that are") if job_needs_it else ("image", "an image that is")
    finding = Finding(
        "driver",
        "fail",
        f"No suitable host has a driver that is new enough for this {what}.",
        f"Use {cure} based on an older CUDA.",
        "driver",
        found=f"CUDA {show(offer.cuda)} at most" if offer.cuda else None,
        needed=f"CUDA {show(nearest.min_cuda)}",
    )
    machine = Machine(Gpu(offer.gpu, offer.arch or ""), Driver(offer.cuda))
    (advised,) = with_advice([finding], software.build, machine, software.needs)
    torch_needs_it = offer.cuda >= max(software.required_cuda, software.packages_cuda)
    hint = _about_another_torch(software, offer) if torch_needs_it else []
    return Conclusion.blaming("driver", "\n".join([render_finding(advised), *hint]))


def _about_another_torch(software: ExpectedSoftware, offer: Offer) -> list[str]:
    """Name `--torch auto` where some official build would run, or say why it did not help."""
    any_version = TorchChoice(tuple(release.latest for release in torch_builds.releases()))
    if not swap_for(
        replace(software, torch_choice=any_version), software.build, offer.arch, offer.cuda
    ):
        return []
    if software.torch_choice:
        return ["--torch auto found no PyTorch that runs there and meets the job's pins."]
    return ["--torch auto installs a PyTorch that runs there, if the job's pins allow one."]
