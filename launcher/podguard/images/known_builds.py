"""Builds that are known without reading layers: from `podguard wrap`'s label, or from a cache.

Labels are inherited, so ours also records the layers that it speaks for. The cache has what was
read from an image or reported by a pod's gate, by the image's digest.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint import storage
from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.protocol import wire

from ..system import home
from ..system.trace import passing_over
from .image import Image

LABEL = "podguard.build"
_LABEL_FORMAT = 1
_CACHE_FORMAT = 1


class Label(NamedTuple):
    build: Build
    gate: str
    """The SHA-256 of the entrypoint that was added."""
    current: bool
    """False if layers have been added since, which may have replaced torch."""


def write_label(build: Build, base_layers: Sequence[str], gate: str) -> str:
    """Describe an image that will have these layers and one more, the gate's."""
    document = {"format": _LABEL_FORMAT, "layers": len(base_layers), "base": _chain(base_layers)}
    return json.dumps(document | {"gate": gate, "build": wire.encode(build)})


def read_label(image: Image) -> Label | None:
    try:
        document = json.loads(image.labels[LABEL])
        count = document["layers"]
        if document["format"] != _LABEL_FORMAT or document["base"] != _chain(
            image.diff_ids[:count]
        ):
            return None
        current = len(image.diff_ids) <= count + 1
        return Label(wire.decode(Build, {**document["build"]}), document["gate"], current)
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def is_gated(command: Sequence[str]) -> bool:
    return any(
        str(word).removesuffix(".pyz").endswith("podguard-entrypoint") for word in command[:2]
    )


def recall(key: str) -> tuple[Build, str] | None:
    """Return the build, and where the knowledge came from."""
    document = storage.load(str(_path(key)))
    with passing_over(KeyError, TypeError, AttributeError):
        if document and document["format"] == _CACHE_FORMAT:
            return wire.decode(Build, {**document["build"]}), document["source"]
    return None


def remember(key: str, build: Build, source: str) -> None:
    known = recall(key)
    if known and known[0].torch == build.torch and not build.libraries:
        build = build._replace(libraries=known[0].libraries)  # a gate that fails early scans none
    document = {
        "format": _CACHE_FORMAT,
        "key": key,
        "source": source,
        "build": wire.encode(build),
    }
    with passing_over(OSError):
        storage.save(str(_path(key)), document)


def _chain(layers: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(layers).encode()).hexdigest()


def _path(key: str) -> Path:
    return home.folder("images") / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
