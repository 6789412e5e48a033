"""Which compiled code runs on which GPU, with which driver and settings."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import Iterable, Mapping, NamedTuple

from ... import versions
from ...versions import Version
from ..facts import NOTHING, Driver, Gpu
from ..targets import CudaTarget, capability, cuda_target, is_amd

_OLD_JETSONS = ((5, 3), (6, 2))
_JETSONS = ((7, 2), (8, 7))
_JETSONS_JOINED_IN = (13, 2)
_THOR_BEFORE_CUDA_13, _THOR = (10, 1), (11, 0)
_GENERIC = {
    "gfx9-generic": r"gfx90[02469c]",
    "gfx9-4-generic": r"gfx9(42|50)",
    "gfx10-1-generic": r"gfx101[0-3]",
    "gfx10-3-generic": r"gfx103[0-6]",
    "gfx11-generic": r"gfx11(0[0-3]|5[0-3])",
    "gfx12-generic": r"gfx120[01]",
    "gfx12-5-generic": r"gfx1250",
}


class Fit(IntEnum):
    NONE = 0
    DOUBTFUL = 1
    PTX = 2
    NATIVE = 3


class Loader(NamedTuple):
    """The variables that change which code a GPU's runtime will load."""

    ptx_only: bool = False
    no_ptx: bool = False
    gfx_override: str | None = None

    @classmethod
    def from_env(cls, env: Mapping[str, str] = NOTHING) -> Loader:
        def is_on(name: str) -> bool:
            return env.get(f"CUDA_{name}_PTX_JIT", env.get(f"CUDA_{name}_JIT")) == "1"

        parts = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", env.get("HSA_OVERRIDE_GFX_VERSION", ""))
        override = f"gfx{int(parts[1])}{int(parts[2]):x}{int(parts[3]):x}" if parts else None
        return cls(is_on("FORCE"), is_on("DISABLE"), override)


DEFAULT_LOADER = Loader()


def best_fit(
    names: Iterable[str], arch: str, toolkit: Version = (), loader: Loader = DEFAULT_LOADER
) -> tuple[Fit, str]:
    """Return how well one container's targets serve a GPU, and the target that does it."""
    fits = [(_fit(name, arch, toolkit, loader), name) for name in names]
    return max(fits, key=lambda pair: (pair[0], capability(pair[1])), default=(Fit.NONE, ""))


class Machine(NamedTuple):
    gpu: Gpu
    driver: Driver = Driver()
    loader: Loader = DEFAULT_LOADER

    @property
    def driver_label(self) -> str:
        level, version = versions.show(self.driver.cuda), self.driver.version
        return f"driver {version} (CUDA {level})" if version else f"a driver for CUDA {level}"


def _fit(name: str, arch: str, toolkit: Version, loader: Loader) -> Fit:
    if is_amd(arch):
        return _amd_fit(name, loader.gfx_override or arch)
    target = cuda_target(name)
    if target is None or (loader.no_ptx if target.ptx else loader.ptx_only):
        return Fit.NONE
    return _cuda_fit(target, capability(arch), toolkit)


def _cuda_fit(target: CudaTarget, gpu: tuple[int, int], toolkit: Version) -> Fit:
    if target.ptx and not target.suffix:
        return Fit.PTX if gpu >= target.capability or _is_thor(gpu, target.capability) else Fit.NONE
    success = Fit.PTX if target.ptx else Fit.NATIVE
    code = target.capability
    if code == gpu or _is_thor(code, gpu):
        return success
    if target.suffix == "a" or code[0] != gpu[0] or code > gpu:
        return Fit.NONE
    if {code, gpu} & {*_OLD_JETSONS, _THOR_BEFORE_CUDA_13} or code in _JETSONS:
        return Fit.NONE
    if (gpu in _JETSONS and toolkit < _JETSONS_JOINED_IN) or (code, gpu) == ((10, 3), (10, 7)):
        return Fit.DOUBTFUL
    return success


def _is_thor(*capabilities: tuple[int, int]) -> bool:
    return set(capabilities) <= {_THOR_BEFORE_CUDA_13, _THOR}


def _amd_fit(name: str, arch: str) -> Fit:
    if name == "amdgcnspirv":
        return Fit.DOUBTFUL
    processor, *demands = name.split(":")
    gpu, *features = arch.split(":")
    if processor != gpu and not re.fullmatch(_GENERIC.get(processor, ""), gpu):
        return Fit.NONE
    opposites = {demand[:-1] + ("-" if demand.endswith("+") else "+") for demand in demands}
    return Fit.NONE if opposites & set(features) else Fit.NATIVE
