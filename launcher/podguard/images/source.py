"""An image as a registry or an engine presents it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from podguard_entrypoint.errors import PodguardError

Chunks = Iterator[bytes]


class UnreadableImageError(PodguardError):
    exit_code = 2


class NoSuchImageError(UnreadableImageError):
    """The registry says that it does not have the image."""


@dataclass(frozen=True)
class Image:
    digest: str
    """Of the image's config, which is the same in a registry and in an engine."""
    cpu: str
    config: dict[str, Any]
    """The `Env`, `Labels`, `Entrypoint` and `Cmd` of the OCI image config."""
    history: tuple[str, ...]
    diff_ids: tuple[str, ...]
    download_bytes: int | None
    layers: tuple[Callable[[], Chunks], ...]
    """Newest first. Each opens a tar stream, which may be compressed."""

    @property
    def env(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in self.config.get("Env") or ())

    @property
    def labels(self) -> dict[str, str]:
        return self.config.get("Labels") or {}


def cpu_name(architecture: str) -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(architecture, architecture)
