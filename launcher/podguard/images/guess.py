"""What an image probably holds, going by its history, its environment and its tag."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from podguard_entrypoint import versions
from podguard_entrypoint.gate import targets
from podguard_entrypoint.gate.facts import Build, Library
from podguard_entrypoint.gate.tables import torch_builds
from podguard_entrypoint.versions import Version

from .. import data
from .image import Image, Reference

_NUMBER = r"\d\.\d+\.\d+"
_TORCH = re.compile(
    r"""(?:^|[\s"'])torch(?:\[\w+\])?((?: ?(?:[=<>~!]=|[<>]) ?[\w.+*]+,?)*)(?=$|[\s"';\\])""", re.M
)
_INDEX = re.compile(r"(?:/whl/|--torch-backend[= ])(cu\d+|rocm[\d.]*\d|cpu|nightly|test)")
UNKNOWN = Build()
_ONLY_DESCRIBES = re.compile(r"(^|\(nop\) +)(ENV|ARG|LABEL|VOLUME|CMD|ENTRYPOINT) ")
_ADDS_PACKAGES = re.compile(r"\b(pip3?|uv|conda|mamba|micromamba|poetry|setup\.py|COPY)\b")


def guess_build(reference: Reference, image: Image | None) -> tuple[Build, str] | None:
    """Return a build, and where the hint came from."""
    platform = f"linux-{image.cpu if image else 'x86_64'}"
    installed = from_history(image.history, platform) if image else None
    if installed:
        return (installed, "its history") if installed.torch else None
    if image and (described := _from_environment(image.env, platform)):
        return described, "its environment"
    tagged = _from_tag(reference, platform)
    return (tagged, "its tag") if tagged else None


def from_history(steps: Sequence[str], platform: str) -> Build | None:
    """Return what the steps that install torch leave behind, or UNKNOWN if unclear."""
    build = None
    for step in steps:
        arguments = dict(re.findall(r"(?<!\S)(\w+)=(\S+)", step))  # BuildKit records them in front
        expanded = step
        for name, value in arguments.items():
            expanded = re.sub(rf"\$\{{{name}\}}|\${name}\b", value.replace("\\", ""), expanded)
        # Without a version, a step installed whatever was the newest on its day.
        if re.search(r"\b(pip3?|uv)\b.* (install|add)\b", expanded):
            pinned = pinned_build(expanded, build or Build(), platform)
            build = (pinned if re.search(r"torch ?==", expanded) else None) or build
    return build


def toolkit_of_tag(tag: str) -> Version:
    """Return the CUDA of the base image that a tag such as `cu1281` or `cuda12.4.1` names."""
    match = re.search(r"cuda-?(\d+)\.(\d)|cu(1\d)(\d)\d\b", tag)
    return tuple(int(part) for part in match.groups() if part) if match else ()


def pinned_build(text: str, installed: Build, platform: str) -> Build | None:
    """Return what `text` puts in place of `installed`: None for nothing, UNKNOWN if unclear."""
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    if re.search(r"(?<![\w-])torch ?(@|-\d)", text):  # a URL or a file
        return UNKNOWN
    matches = _TORCH.findall(text)
    if not matches:
        return None
    try:
        wanted = SpecifierSet(next((match for match in matches if match), "").rstrip(","))
        replaces = re.search(r"(?<!\S)(-U|--upgrade|--force-reinstall|uninstall)\b", text)
        if installed.torch and not replaces and wanted.contains(installed.torch, prereleases=True):
            return None
    except (InvalidSpecifier, InvalidVersion):
        return UNKNOWN
    local = re.search(r"\+([\w.]+)", str(wanted))
    index = _INDEX.search(text)
    variant = local[1] if local else index[1] if index else ""
    wanted = SpecifierSet(re.sub(r"\+[\w.]+", "", str(wanted)))
    python = versions.show(installed.python_version)
    for release in torch_builds.releases():
        for version in wanted.filter(reversed(list(release.torchvision))):
            build = torch_builds.lookup(f"{version}+{variant}".rstrip("+"), platform)
            if build and (not python or python in release.pythons):
                return build._replace(python_version=installed.python_version)
    return UNKNOWN


@dataclass(frozen=True)
class Contents:
    python: str = ""
    """Such as `3.12`; empty if unknown."""
    glibc: str = ""
    is_plain: bool = False
    """Whether it holds no packages beyond those of a stock PyTorch image."""
    lacks_torch: bool = False
    env: dict[str, str] = field(default_factory=dict)
    own_folders: tuple[str, ...] = ()
    """Those in which its build has worked or put files, unless it is a stock image."""

    @property
    def software_folders(self) -> list[str]:
        names = ("PATH", "PYTHONPATH", "VIRTUAL_ENV", "LD_LIBRARY_PATH")
        return [folder for name in names for folder in self.env.get(name, "").split(":") if folder]


def contents_of(reference: Reference, image: Image | None) -> Contents:
    known, tag = data.load("images"), reference.tag or ""
    env, history = (image.env, image.history) if image else ({}, ())
    labelled = image.labels.get("org.opencontainers.image.version", "") if image else ""
    ubuntu = re.search(r"ubuntu-?(\d\d)\.?04", f"{tag} ubuntu{labelled}")
    system = known["ubuntu"].get(ubuntu[1], {}) if ubuntu else {}
    name = f"{reference.repository}:{tag}"
    tagged = re.search(r"(?:\bpy|^library/python:)(3)\.?(\d{1,2})\b", name)
    python = versions.show(versions.parse(env.get("PYTHON_VERSION"))[:2])
    python = python or (".".join(tagged.groups()) if tagged else "")
    if not python and re.match(known["use_ubuntus_python"], name):
        python = system.get("python", "")
    lacks_torch = bool(re.match(known["without_torch"], name))
    is_stock = lacks_torch or bool(re.match(known["with_only_torch"], name))
    is_plain = is_stock or (image is not None and not any(map(_ADDS_PACKAGES.search, history)))
    own = () if is_stock or image is None else _folders_named_in(image)
    return Contents(python, system.get("glibc", ""), is_plain, lacks_torch, env, own)


def _from_environment(env: dict[str, str], platform: str) -> Build | None:
    """Guess the build from the image's variables.

    NVIDIA's own images hold a torch that no table lists, but name its targets.
    """
    names = targets.parse_list(env.get("TORCH_CUDA_ARCH_LIST", ""))
    if "NVIDIA_PYTORCH_VERSION" not in env or not names:
        return None
    cuda = versions.parse(env.get("CUDA_VERSION"))[:2]
    version = env.get("PYTORCH_VERSION")
    return Build(version, cuda, targets=names, platform=platform, confidence="documented")


def _from_tag(reference: Reference, platform: str) -> Build | None:
    tag, toolkit = reference.tag or "", toolkit_of_tag(reference.tag or "")
    if reference.registry == "nvcr.io" or reference.repository.startswith("rocm/"):
        return None  # their builds are their own
    # In RunPod's newer tags the first number is the image's release, not torch's.
    if packed := re.search(r"torch(\d)(\d{1,2})(\d)\b", tag):
        version = ".".join(packed.groups())
        variant = data.load("images")["runpod_wheels"].get(version, {}).get(versions.show(toolkit))
        build = _lookup(version, variant, toolkit, platform)
        return build and _with_runpods_torchvision(build)
    named = re.search(rf"torch[-_]?({_NUMBER})", tag)
    if not named and "pytorch" in reference.repository:
        named = re.match(rf"({_NUMBER})-(py3|cu|rocm|cpu)", tag)
    if not named:
        return None
    stated = re.search(r"\b(cu1\d\d|rocm\d\.\d+|cpu)\b", tag.replace("_", "-"))
    conda = reference.repository == "pytorch/pytorch"
    return _lookup(named[1], stated[1] if stated else None, toolkit, platform, conda=conda)


def _lookup(
    version: str, variant: str | None, toolkit: Version, platform: str, *, conda: bool = False
) -> Build | None:
    """Find the official build that a tag names.

    Without a known variant, take the newest wheel that is not beyond the tag's toolkit.
    """
    older = [f"cu{toolkit[0]}{minor}" for minor in range(toolkit[1], -1, -1)] if toolkit else []
    candidates = [variant] if variant else older
    builds = (torch_builds.lookup(f"{version}+{c}", platform, conda=conda) for c in candidates)
    return next(filter(None, builds), None)


def _with_runpods_torchvision(build: Build) -> Build:
    last = data.load("images")["runpod_torchvision_ends_at"].get(str(build.torch).partition("+")[2])
    if last is None:
        return build
    names = tuple(t for t in build.targets if targets.capability(t) <= targets.capability(last))
    vision = Library("_C.so", ((names, 1),), package="torchvision", names=("torchvision",))
    return build._replace(libraries=(vision,))


def _folders_named_in(image: Image) -> tuple[str, ...]:
    steps = (step for step in image.history if not _ONLY_DESCRIBES.search(step))
    named = [path for step in steps for path in re.findall(r"(?<![\w./=:-])/[\w./-]+", step)]
    return tuple(filter(None, dict.fromkeys([image.config.get("WorkingDir") or "", *named])))
