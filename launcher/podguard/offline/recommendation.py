"""The newest PyTorch for a described machine, with what limits the choice."""

from __future__ import annotations

from dataclasses import dataclass

from podguard_entrypoint.gate.facts import Driver, Gpu
from podguard_entrypoint.gate.report import EXIT_CODES, EXIT_NO_VERDICT
from podguard_entrypoint.gate.rules.advice import Recommendation, plain_install, recommend
from podguard_entrypoint.gate.rules.fit import Machine
from podguard_entrypoint.gate.rules.toolkit import judge_driver_knows_gpu
from podguard_entrypoint.gate.tables import cuda, gpus, torch_builds
from podguard_entrypoint.versions import Version, show


@dataclass(frozen=True)
class Advice:
    best: Recommendation | None
    plain_install_works: bool
    plain_install_up_to: str | None
    held_back_by_driver: bool
    notes: list[str]

    @property
    def exit_code(self) -> int:
        if self.best:
            return 0
        return EXIT_CODES["driver"] if self.held_back_by_driver else EXIT_NO_VERDICT


def advise(model: gpus.Model, driver: Driver, platform: str, python: Version) -> Advice:
    gpu = Gpu(model.name, model.arch)
    machine = Machine(gpu, driver)
    about_driver = list(judge_driver_knows_gpu(machine))
    is_too_old = any(finding.status == "fail" for finding in about_driver)
    best = None if is_too_old else recommend(machine, platform, python)
    unhindered = recommend(Machine(gpu), platform, python)
    held_back = unhindered is not None and (best is None or best[:2] != unhindered[:2])
    works, up_to = (False, None) if is_too_old else plain_install(machine, platform, python)
    subject = f"the {gpu} on {platform}" + (f" with Python {show(python)}" if python else "")
    if best:
        notes = [f"PyTorch {best.torch}+{best.variant} is the newest for {subject}.", *best.caveats]
    else:
        limit = " with this driver" if held_back else ""
        notes = [f"No official build is known for {subject}{limit}."]
    if works:
        notes.append("A plain `pip install torch` works too.")
    elif up_to:
        notes.append(f"A plain `pip install torch` works only up to {up_to}.")
    elif best:
        notes.append("A plain `pip install torch` does not work.")
    if held_back and unhindered:
        build = torch_builds.lookup(f"{unhindered.torch}+{unhindered.variant}", platform)
        needed = cuda.floor_driver(build.cuda, platform) if build else None
        notes.append(
            f"The driver is what holds you back: with {needed} or later you could have "
            f"{unhindered.torch}+{unhindered.variant}."
        )
    notes += [finding.message for finding in about_driver]
    if not model.confirmed:
        notes.append(f"That the {model.name} is {model.arch} is unconfirmed.")
    return Advice(best, works, up_to, held_back, notes)
