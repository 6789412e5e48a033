"""Builds that were read from an image or reported by a pod's gate, kept by the image's digest."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from podguard_entrypoint import storage
from podguard_entrypoint.facts import Build, build_from_json, build_to_json

from ..plumbing import home

_FORMAT = 1


def recall(key: str) -> tuple[Build, str] | None:
    """Return the build, and where the knowledge came from."""
    document = storage.load(str(_path(key)))
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        if document["format"] == _FORMAT:
            return build_from_json(document["build"]), document["source"]
    return None


def remember(key: str, build: Build, source: str) -> None:
    known = recall(key)
    if known and known[0].torch == build.torch and not build.libraries:
        build = build._replace(libraries=known[0].libraries)  # a gate that fails early scans none
    document = {"format": _FORMAT, "key": key, "source": source, "build": build_to_json(build)}
    with contextlib.suppress(OSError):
        storage.save(str(_path(key)), document)


def _path(key: str) -> Path:
    return home.folder("images") / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
