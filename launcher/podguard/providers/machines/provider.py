"""Pods as folders and processes on one of the user's machines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.facts import GIB
from podguard_entrypoint.protocol import machine
from podguard_entrypoint.protocol.calls import Answer, Call
from podguard_entrypoint.protocol.machine import (
    Hardware,
    MachineGpu,
    OwnSoftware,
    PodOrder,
    PodSighting,
)

from ...model.offer import Endpoint, Offer, Terms
from ...system.transport import NoAnswerError
from ...system.units import counted
from .. import errors
from ..provider import Hints, Pod, PodRequest, PodState, Provider
from .link import StewardRefusedError, link_to, title_of


class StewardedProvider(Provider):
    """What is the same wherever a steward keeps the pods' folders. A pod's id is its name."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.title = title_of(endpoint)
        self._endpoint = endpoint
        self._software = cache(self._find_software)

    def accept(self, terms: Terms) -> Terms:
        if terms.volume:
            raise UsageError(
                f"{self.title} has no network volumes; --volume :/PATH puts the run's folder there"
            )
        return terms

    def own_software(self, python: str | None) -> OwnSoftware:
        return self._software(python)

    def get(self, pod: str, *, urgent: bool = False) -> Pod | None:
        return next((each for each in self.pods() if each.name == pod), None)

    def logs(self, pod: str) -> str:
        return self._ask(machine.ReadPodLog(pod)).output

    def stop(self, pod: str) -> None:
        self._ask(machine.StopPod(pod))

    def start(self, pod: str) -> None:
        self._ask(machine.StartPod(pod))

    def delete(self, pod: str) -> bool:
        return self._ask(machine.DeletePod(pod)).existed

    def _find_software(self, python: str | None) -> OwnSoftware:
        return self._ask(machine.FindSoftware(python))

    def _ask(self, call: Call[Answer], *, creates: bool = False) -> Answer:
        try:
            return link_to(self._endpoint).call(call)
        except NoAnswerError as error:
            if creates and error.sent:
                raise errors.UnclearCreateError(f"{self.title} did not answer: {error}") from None
            raise errors.OutageError(f"cannot reach {self.title}: {error}") from None
        except StewardRefusedError as error:
            raise self._error_for(error, creates=creates) from None

    def _error_for(self, refusal: StewardRefusedError, *, creates: bool) -> errors.ProviderError:
        if not refusal.is_for_now:
            return errors.BadHostError(f"{self.title} cannot be used: {refusal}")
        kind = errors.UnclearCreateError if creates else errors.OutageError
        return kind(f"On {self.title}, {refusal}")


class MachineProvider(StewardedProvider):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._just_found: Hardware | None = None
        self._gpus: dict[str, Sequence[MachineGpu]] = {}
        """Those of each offer."""
        if endpoint.url:
            self.goes_on_billing = f"If you rent {self.title}, it goes on billing until you end it."

    def accept(self, terms: Terms) -> Terms:
        super().accept(terms)
        hardware = self._just_found = self._find_hardware(terms)
        if not hardware.gpus:
            raise errors.BadHostError(
                f"{self.title} has no GPU that can be used: {hardware.problem}"
            )
        if not _in_sets(hardware.gpus, terms.gpu_count):
            has = ", ".join(each.gpu.name for each in hardware.gpus)
            raise UsageError(f"{self.title} has no {counted(terms.gpu_count, 'GPU')} alike: {has}")
        if terms.names_an_image:
            self._ask(machine.CheckDocker())
        return terms

    def offers(self, terms: Terms, hints: Hints) -> list[Offer]:
        hardware, self._just_found = self._just_found or self._find_hardware(terms), None
        build = None if terms.names_an_image else self.own_software(terms.python).build
        offers = []
        for gpus in _in_sets(hardware.gpus, terms.gpu_count):
            place = f"{self._endpoint.url or 'GPU'}:{','.join(each.number for each in gpus)}"
            self._gpus[place], gpu = gpus, gpus[0].gpu
            offers.append(
                Offer(
                    id=place,
                    gpu=gpu.name,
                    arch=gpu.arch,
                    vram_gb=round((gpu.memory or 0) / GIB),
                    price=0,
                    stock="free" if all(each.is_free for each in gpus) else "none",
                    cuda=hardware.driver.cuda,
                    machine=place,
                    cpu=hardware.cpu,
                    ram_gb=hardware.ram and hardware.ram / 1e9,
                    cpus=hardware.cpus,
                    build=build,
                )
            )
        return offers

    def create(self, request: PodRequest) -> Pod:
        order = order_for(request)._replace(gpus=self._gpus[request.offer.id])
        if not self._ask(machine.CreatePod(order), creates=True).is_taken:
            raise errors.NoCapacityError(f"Another run has just taken {request.offer.machine}")
        return Pod(request.name, request.name, PodState.STARTING, address=request.name)

    def get(self, pod: str, *, urgent: bool = False) -> Pod | None:
        """One name may lead to several machines with one home. The next login may be luckier."""
        found = super().get(pod)
        if found and found.state is PodState.FAILED:
            link_to(self._endpoint).hang_up()
            raise errors.OutageError(found.message)
        return found

    def delete(self, pod: str) -> bool:
        return self.get(pod) is not None and super().delete(pod)

    def pods(self, *, as_a_poll: bool = False) -> list[Pod]:
        return [self._pod(each) for each in self._ask(machine.ListPods()).pods]

    def _find_hardware(self, terms: Terms) -> Hardware:
        with ThreadPoolExecutor() as pool:
            hardware = pool.submit(self._ask, machine.FindHardware())
            if not terms.names_an_image:
                self.own_software(terms.python)  # which is needed next, and may be refused
            return hardware.result()

    def _pod(self, seen: PodSighting) -> Pod:
        if seen.runs_here:
            return Pod(seen.name, seen.name, PodState.RUNNING, address=seen.name)
        if seen.kept_on:
            message = f"the run is on {seen.kept_on}, and {self.title} now leads to another machine"
            return Pod(seen.name, seen.name, PodState.FAILED, message=message)
        return Pod(seen.name, seen.name, PodState.STOPPED)


def order_for(request: PodRequest) -> PodOrder:
    """A job's path is the same in each of its pods, since tools store absolute paths."""
    image = request.image if request.terms.names_an_image else ""
    return PodOrder(
        request.name,
        request.run or request.name,
        request.command,
        request.env,
        request.terms.volume_path,
        image=image,
    )


def _in_sets(gpus: Sequence[MachineGpu], count: int) -> list[list[MachineGpu]]:
    """Cut the GPUs of each model into sets of so many, the free ones first."""
    by_model = defaultdict(list)
    for each in sorted(gpus, key=lambda each: not each.is_free):
        by_model[each.gpu.name].append(each)
    return [
        alike[start : start + count]
        for alike in by_model.values()
        for start in range(0, len(alike) - count + 1, count)
    ]
