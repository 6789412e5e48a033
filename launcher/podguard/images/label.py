"""The label with which `podguard wrap` records an image's build.

Labels are inherited, so it also records the layers that it speaks for.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from podguard_entrypoint.facts import Build, build_from_json, build_to_json

from .source import Image

NAME = "podguard.build"
_FORMAT = 1


class Label(NamedTuple):
    build: Build
    gate: str
    """The SHA-256 of the entrypoint that was added."""
    current: bool
    """False if layers have been added since, which may have replaced torch."""


def write(build: Build, base_layers: Sequence[str], gate: str) -> str:
    """Describe an image that will have these layers and one more, the gate's."""
    document = {"format": _FORMAT, "layers": len(base_layers), "base": _chain(base_layers)}
    return json.dumps(document | {"gate": gate, "build": build_to_json(build)})


def read(image: Image) -> Label | None:
    try:
        document = json.loads(image.labels[NAME])
        count = document["layers"]
        if document["format"] != _FORMAT or document["base"] != _chain(image.diff_ids[:count]):
            return None
        current = len(image.diff_ids) <= count + 1
        return Label(build_from_json(document["build"]), document["gate"], current)
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def is_gated(command: Sequence[str]) -> bool:
    return any(
        str(word).removesuffix(".pyz").endswith("podguard-entrypoint") for word in command[:2]
    )


def _chain(layers: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(layers).encode()).hexdigest()
