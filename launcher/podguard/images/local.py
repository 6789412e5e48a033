"""Reads an image that a Docker engine holds."""

from __future__ import annotations

from functools import partial
from typing import cast

import docker

from ..system import trace
from ..system.transport import describe
from .image import Chunks, Image, UnreadableImageError, cpu_name


def find(client: docker.DockerClient, name: str) -> Image | None:
    try:
        image = client.images.get(name)
        history = tuple(step.get("CreatedBy", "") for step in reversed(image.history()))
    except OSError as error:  # the SDK's errors are among these
        trace.note_error(error)
        return None
    attributes = image.attrs
    return Image(
        digest=attributes["Id"],
        cpu=cpu_name(attributes["Architecture"]),
        config=attributes.get("Config") or {},
        history=history,
        diff_ids=tuple(attributes["RootFS"].get("Layers") or ()),
        download_bytes=None,
        layers=(partial(_flattened, client, attributes["Id"]),),
    )


def _flattened(client: docker.DockerClient, image: str) -> Chunks:
    """Export a container that is never started: unlike `docker save`, that begins at once."""
    try:
        container = client.containers.create(image, entrypoint=["/none"], network_disabled=True)
        try:
            yield from cast(Chunks, container.export(chunk_size=1 << 18))
        finally:
            container.remove(v=True, force=True)
    except OSError as error:
        raise UnreadableImageError(f"Docker cannot export the image: {describe(error)}") from None
