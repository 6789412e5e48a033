"""Makes a copy of an image with the gate in front of its ENTRYPOINT."""

from __future__ import annotations

import io
import json
import tarfile

import docker
import docker.errors
from docker.utils import parse_repository_tag

from podguard_entrypoint import archive
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.protocol import wire

from ..system import trace
from ..system.transport import describe
from . import known_builds, local
from .facts import read_build
from .image import Image

GATE_PATH = "/usr/local/bin/podguard-entrypoint"
_PYTHONS = ("python3", "python", "/opt/conda/bin/python")
_NEW_ENOUGH = "import sys; sys.exit(sys.version_info < (3, 8))"


def wrap(client: docker.DockerClient, name: str, tag: str) -> tuple[str, Build]:
    """Return the id and the build of the image that now has `tag`."""
    try:
        image = local.find(client, name) or _pull(client, name)
        gate = wire.checksum(archive.build())
        stamp = known_builds.read_label(image)
        build, _ = read_build(image, deep=True) or (Build(), "")
        is_wrapped = stamp and stamp.current and stamp.gate == gate and _has_gate(image)
        wrapped = image.digest if is_wrapped else _build(client, image, build, gate)
        client.api.tag(wrapped, *parse_repository_tag(tag))
    except docker.errors.APIError as error:
        raise UsageError(f"Docker refused: {error.explanation}") from None
    except (docker.errors.DockerException, OSError) as error:
        raise UsageError(f"Docker could not wrap {name}: {describe(error)}") from None
    return wrapped, build


def _has_gate(image: Image) -> bool:
    return known_builds.is_gated(image.config.get("Entrypoint") or ())


def _pull(client: docker.DockerClient, name: str) -> Image:
    client.images.pull(name)
    image = local.find(client, name)
    if image is None:
        raise UsageError(f"Docker has no image {name}")
    return image


def _build(client: docker.DockerClient, image: Image, build: Build, gate: str) -> str:
    entrypoint = list(image.config.get("Entrypoint") or ())
    if not known_builds.is_gated(entrypoint):
        entrypoint = [_python_of(client, image), GATE_PATH, "--", *entrypoint]
    lines = [
        f"FROM {image.digest}",
        f"COPY gate {GATE_PATH}",
        f"ENTRYPOINT {json.dumps(entrypoint)}",
    ]
    if image.config.get("Cmd"):  # setting ENTRYPOINT clears an inherited CMD
        lines.append(f"CMD {json.dumps(image.config['Cmd'])}")
    files = {"Dockerfile": "\n".join(lines).encode(), "gate": archive.build()}
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    context.seek(0)
    labels = {known_builds.LABEL: known_builds.write_label(build, image.diff_ids, gate)}
    built, _ = client.images.build(
        fileobj=context, custom_context=True, labels=labels, forcerm=True
    )
    return str(built.id)


def _python_of(client: docker.DockerClient, image: Image) -> str:
    for python in _PYTHONS:
        container = client.containers.create(
            image.digest, entrypoint=[python, "-c", _NEW_ENOUGH], network_mode="none"
        )
        try:
            container.start()
            if container.wait(timeout=120)["StatusCode"] == 0:
                return python
        except docker.errors.APIError as error:  # the image has no such program
            trace.note_error(error)
        finally:
            container.remove(v=True, force=True)
    raise UsageError("the image has no Python 3.8 or later that runs here, and the gate needs one")
