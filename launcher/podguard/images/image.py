"""An image as a registry or an engine presents it, and its name by Docker's rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from podguard_entrypoint.errors import PodguardError, UsageError

DOCKER_HUB = "docker.io"
_NAME = re.compile(
    r"(?:(?P<registry>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|(?:[\w-]+|\[[\da-f:]+\]):\d+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?"
)
Chunks = Iterator[bytes]


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, name: str) -> Reference:
        match = _NAME.fullmatch(name)
        if ":@" in name:
            raise UsageError(f"only Vast.ai knows which image {name!r} is; name a tag of your own")
        if not match:
            raise UsageError(f"{name!r} is not an image name such as runpod/pytorch:TAG")
        registry = match["registry"] or DOCKER_HUB
        if registry in ("index.docker.io", "registry-1.docker.io"):
            registry = DOCKER_HUB
        repository = match["repository"]
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, match["tag"], match["digest"])

    @property
    def version(self) -> str:
        return self.digest or self.tag or "latest"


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
