"""Weighs the containers of some libraries against a GPU.

A container that does not fit is a defect only if the program would call it. Large packages hold
kernels for chosen cards beside their general ones, and pick among them.
"""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from typing import NamedTuple, Sequence

from ..facts import Library
from ..report import Finding
from ..tables import gpus
from ..targets import capability, cuda_target, ordered
from .architecture import judge_targets
from .fit import DEFAULT_LOADER, Fit, Loader, Machine, best_fit

_STRAY_SHARE, _STRAY_COUNT = 1 / 20, 2
_GENERAL_SHARE = 1 / 4


class _Group(NamedTuple):
    """The containers of one library that have the same targets."""

    targets: tuple[str, ...]
    size: int
    library: Library
    finding: Finding

    @property
    def runs(self) -> bool:
        return self.finding.status != "fail"


def weigh(
    package: str, libraries: Sequence[Library], machine: Machine, *, picks_kernels: bool = False
) -> Finding:
    """Judge libraries as a whole. `picks_kernels` says that their package is known to do that."""
    groups = [
        _Group(
            names,
            size,
            lib,
            judge_targets(subject(package, lib), names, machine, (), lib.ptx_isa),
        )
        for lib in libraries
        for names, size in lib.containers
    ]
    general = [group for group in groups if not _is_for_named_cards(group.targets)]
    if any(group.runs for group in groups) and not any(group.runs for group in general):
        general = [*general, *(group for group in groups if group.runs)]
    general = sorted(general or groups, key=lambda group: -group.size)
    running, failing = ([g for g in general if g.runs is wanted] for wanted in (True, False))
    if failing and _too_little_runs(running, failing):
        return max(failing, key=lambda group: group.finding.blame != "gpu").finding
    has_general_code = _size(running) >= _GENERAL_SHARE * _size(general)
    defects = [
        group
        for group in failing
        if group.finding.blame != "gpu"
        or not (picks_kernels or (has_general_code and _is_passed_over(group, groups, machine)))
    ]
    if defects:
        return _partly(package, defects, _size(general), machine)
    passing = [group for group in running if group.finding.status == "pass"]
    is_native = _size(passing) >= _GENERAL_SHARE * _size(running)
    return next(g for g in running if (g.finding.status == "pass") is is_native).finding


def relinked(library: Library, arch: str, loader: Loader = DEFAULT_LOADER) -> Library:
    """Add the target from which the driver would link a library's `-rdc` code again for a GPU.

    It does so where no linked cubin fits, and every object has PTX or a cubin that does.
    """
    counts = Counter(dict(library.containers))
    for names, count in library.linked:
        gained = []
        for each in (DEFAULT_LOADER, loader):  # with both, a variable that is at fault gets named
            fit, target = min(best_fit(own, arch, loader=each) for own, _ in library.objects)
            if fit is not Fit.NONE and best_fit(names, arch, loader=each)[0] is Fit.NONE:
                gained.append(target)
        counts[names] -= count
        counts[ordered([*names, *gained])] += count
    return library._replace(containers=tuple((+counts).most_common()))


def subject(package: str, library: Library) -> str:
    return package if library.file == package else f"{package} ({library.file})"


def _size(groups: Sequence[_Group]) -> int:
    return sum(group.size for group in groups)


def _too_little_runs(running: Sequence[_Group], failing: Sequence[_Group]) -> bool:
    """Whether what runs is too little to be of use, as a helper that was built with other flags."""
    are_elsewhere = {g.library.path for g in running}.isdisjoint(g.library.path for g in failing)
    is_a_helper = are_elsewhere and _size(running) <= min(_STRAY_COUNT, _size(failing) / 3)
    return is_a_helper or _size(running) <= _STRAY_SHARE * _size([*running, *failing])


def _is_passed_over(unfit: _Group, groups: Sequence[_Group], machine: Machine) -> bool:
    """Whether code is the special case of more general code, which runs here in its place.

    It is if it needs a newer card than this, or if this card has special cases of its own.
    """
    served, running = _served(unfit.targets), [_served(g.targets) for g in groups if g.runs]
    wider = [each for each in running if served < each]
    needs_a_newer_card = all(capability(t) > capability(machine.gpu.arch) for t in unfit.targets)
    has_exact_target = any(
        machine.gpu.arch in own and own < each for own in running for each in wider
    )
    return bool(wider) and (needs_a_newer_card or has_exact_target)


@lru_cache(maxsize=None)
def _served(targets: tuple[str, ...]) -> frozenset[str]:
    archs = {model.arch for model in gpus.models()}
    return frozenset(arch for arch in archs if best_fit(targets, arch)[0] is Fit.NATIVE)


def _is_for_named_cards(targets: tuple[str, ...]) -> bool:
    """Whether there are only `a` and `f` targets, which no general code is compiled for."""
    return all(target and target.suffix for target in map(cuda_target, targets))


def _partly(package: str, defects: Sequence[_Group], total: int, machine: Machine) -> Finding:
    first = defects[0]
    where = subject(package, first.library)
    message = (
        f"{where} has no usable code for the {machine.gpu} in {_size(defects)} of its "
        f"{total} parts."
    )
    if first.finding.blame == "driver":
        message += f" They have only PTX, which is too new for {machine.driver_label}."
    return first.finding._replace(status="warn", message=message, lacks_kernels=package)
