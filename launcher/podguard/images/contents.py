"""What an image offers an installer, going by its name, variables and history."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from podguard_entrypoint import versions

from .. import data
from .reference import Reference
from .source import Image

_ONLY_DESCRIBES = re.compile(r"(^|\(nop\) +)(ENV|ARG|LABEL|VOLUME|CMD|ENTRYPOINT) ")
_ADDS_PACKAGES = re.compile(r"\b(pip3?|uv|conda|mamba|micromamba|poetry|setup\.py|COPY)\b")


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


def _folders_named_in(image: Image) -> tuple[str, ...]:
    steps = (step for step in image.history if not _ONLY_DESCRIBES.search(step))
    named = [path for step in steps for path in re.findall(r"(?<![\w./=:-])/[\w./-]+", step)]
    return tuple(filter(None, dict.fromkeys([image.config.get("WorkingDir") or "", *named])))
