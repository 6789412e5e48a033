"""Whether the packages that a job needs will find the CUDA libraries and the torch they ask for."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from ..facts import Build, Library, Needs, Unresolved
from ..report import Finding, softened
from . import containers, libraries, usage

_PYPI_NAMES = {"cudart": "cuda-runtime", "nvrtc": "cuda-nvrtc", "cublasLt": "cublas"}
_ONE_NAME_SINCE = 13
_KEEP_A_SUFFIX = ("cudnn", "nccl")


def to_examine(build: Build, arch: str, needs: Needs) -> list[tuple[Library, list[str]]]:
    """Return each library that the job will load, with those that it opens while it runs."""
    needed = (libs for libs in libraries.by_package(build).values() if usage.is_needed(libs, needs))
    loaded = (each for libs in needed for each in libraries.loaded(libs, build, arch))
    return [(library, _opened_by(library)) for library in loaded]


def judge_links(
    found: Sequence[Unresolved], examined: Sequence[Library], build: Build, arch: str
) -> Iterator[tuple[str, Finding]]:
    """Yield at most one finding for each package, with its name."""
    by_package: dict[str, list[Unresolved]] = {}
    for unresolved in sorted(found, key=lambda each: not libraries.is_core(each.library, arch)):
        by_package.setdefault(usage.package_of(unresolved.library).name, []).append(unresolved)
    for name, (first, *others) in by_package.items():
        finding = _for_another_torch(first, build) if first.of_torch else _lacks_cuda(first)
        count = sum(usage.package_of(library).name == name for library in examined)
        if not (libraries.is_core(first.library, arch) or count == 1 + len(others)):
            finding = softened(finding, f"Other parts of {name} are not affected.")
        yield name, finding


def wheel_of(library: str, cuda: int) -> str:
    stem = re.split(r"[._-]", library)[0][3:]
    has_suffix = cuda < _ONE_NAME_SINCE or stem in _KEEP_A_SUFFIX
    return f"nvidia-{_PYPI_NAMES.get(stem, stem)}" + (f"-cu{cuda}" if has_suffix else "")


def _opened_by(library: Library) -> list[str]:
    cuda = libraries.cuda_of(library)
    return [f"{name}.so.{cuda[0]}" for name in usage.package_of(library).loads if cuda >= (12,)]


def _for_another_torch(found: Unresolved, build: Build) -> Finding:
    name = usage.package_of(found.library).name
    subject = containers.subject(name, found.library)
    message = f"{subject} was built for another PyTorch than {build.torch}."
    pin = next((package.torch_pin for package in build.packages if package.name == name), "")
    fix = f"Install a build of {name} for PyTorch {build.torch}, or rebuild it"
    fix += f"; this one asks for torch{pin}." if pin.startswith("==") else "."
    rest = f" and {len(found.of_torch) - 1} more" if len(found.of_torch) > 1 else ""
    lacking = f"{found.of_torch[0][:120]}{rest}"
    return Finding(
        "links", "fail", message, f"{fix} Another GPU will not help.", "image", None, lacking
    )


def _lacks_cuda(found: Unresolved) -> Finding:
    """Report a missing CUDA library. Only another version in its place proves it absent."""
    name, cuda = usage.package_of(found.library).name, libraries.cuda_of(found.library)
    message = (
        f"{containers.subject(name, found.library)} needs {found.missing[0]}, which was not found."
    )
    wheels = " ".join(
        dict.fromkeys(wheel_of(library, cuda[0] if cuda else 12) for library in found.missing)
    )
    fix = (
        f"Install {wheels}, and add the lib folders under site-packages/nvidia to LD_LIBRARY_PATH."
    )
    if found.instead:
        fix += f" Or install a build of {name} for the CUDA that is there."
    instead, needed = " ".join(found.instead) or None, " ".join(found.missing)
    return Finding("links", "fail" if instead else "warn", message, fix, "image", instead, needed)
