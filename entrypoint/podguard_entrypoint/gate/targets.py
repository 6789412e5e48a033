"""Names of GPU code: `sm_86` (a cubin), `compute_120f` (PTX) and `gfx90a:xnack-` (AMD).

A *target* says what a piece of code was compiled for. An *arch* says what a GPU is, and is
spelt like the plain target for it.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Iterable, NamedTuple, Sequence

_CUDA = re.compile(r"(sm|compute)_(\d{1,2})(\d)([af]?)")
_AMD = re.compile(r"gfx[0-9a-f]{3,4}(:[a-z]+[+-])*|gfx\d+(-\d+)?-generic(:[a-z]+[+-])*")
_DOTTED = re.compile(r"(\d{1,2})\.(\d)([af]?)(\+ptx)?")


class CudaTarget(NamedTuple):
    ptx: bool
    capability: tuple[int, int]
    suffix: str


@lru_cache(maxsize=None)
def cuda_target(name: str) -> CudaTarget | None:
    """Take an NVIDIA target apart, or return None if `name` is not one."""
    match = _CUDA.fullmatch(name)
    if not match:
        return None
    kind, major, minor, suffix = match.groups()
    return CudaTarget(kind == "compute", (int(major), int(minor)), suffix)


def capability(arch: str) -> tuple[int, int]:
    """Return an NVIDIA arch's compute capability, and (0, 0) for any other."""
    target = cuda_target(arch)
    return target.capability if target else (0, 0)


def is_amd(name: str) -> bool:
    return name.startswith(("gfx", "amdgcn"))


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    """Drop repeats and sort as people expect: cubins, PTX, then AMD, each oldest first."""

    def key(name: str) -> tuple[int, tuple[int, int], str]:
        target = cuda_target(name)
        if target:
            return target.ptx, target.capability, target.suffix
        return 2, (len(name.partition(":")[0]), 0), name

    return tuple(sorted(set(names), key=key))


def common(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the targets that are in every list."""
    return tuple(name for first in lists[:1] for name in first if all(name in it for it in lists))


def parse_list(text: str) -> tuple[str, ...] | None:
    """Read `sm_80 sm_90`, `['sm_80', 'sm_90']` or `8.0;9.0+PTX`; None if it is anything else."""
    names = []
    for word in re.findall(r"""[^\s,;\[\]'"]+""", text.lower()):
        dotted = _DOTTED.fullmatch(word)
        if dotted:
            number = "".join(dotted.group(1, 2, 3))
            names += [f"sm_{number}", f"compute_{number}"] if dotted[4] else [f"sm_{number}"]
        elif _CUDA.fullmatch(word) or _AMD.fullmatch(word):
            names.append(word)
        else:
            return None
    return ordered(names) or None
