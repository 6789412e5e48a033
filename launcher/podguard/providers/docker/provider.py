"""Pods as containers of a Docker engine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import docker.errors
from docker.models.containers import Container
from docker.types import DeviceRequest, Mount

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.probes.host import HostProbe
from podguard_entrypoint.protocol.wire import PORT

from ...model.offer import Offer, Terms
from ...system import engine
from ...system.trace import passing_over
from ...system.transport import describe, free_port
from .. import errors
from ..provider import Hints, Pod, PodRequest, PodState, Provider

_LABEL = "podguard.port"
_PROBE_DEADLINE = 30


class DockerProvider(Provider):
    title = "Docker"

    def __init__(self, host: str) -> None:
        self._client = engine.connect(host)
        self._remote = engine.machine_of(host)

    def accept(self, terms: Terms) -> Terms:
        if terms.spot:
            raise UsageError("there is nothing to bid for on a Docker engine; drop --spot")
        return terms

    def offers(self, terms: Terms, hints: Hints) -> list[Offer]:
        """Offer this machine's GPU. What a remote engine has, only the gate can tell."""
        gpus = () if self._remote else HostProbe(_PROBE_DEADLINE).result().gpus
        name, arch = (gpus[0].name, gpus[0].arch) if gpus else ("the engine's GPU", None)
        with _translated():
            cpu = self._client.info().get("Architecture", "x86_64")
        return [Offer("local", name, arch, 0, 0, stock="one", machine="local", cpu=cpu)]

    def create(self, request: PodRequest) -> Pod:
        terms = request.terms
        with _translated():
            self._pull_if_absent(request.image)
            options = self._networking(request) | self._gpu_access(terms.gpu_count)
        try:
            container = self._client.containers.create(
                request.image,
                name=request.name,
                entrypoint=list(request.command[:1]),
                command=list(request.command[1:]),
                user="0",
                shm_size="2g",
                mounts=[Mount(terms.volume_path, terms.volume)],
                **options,
            )
        except docker.errors.APIError as error:
            raise errors.BadRequestError(f"Docker refused: {error.explanation}") from None
        except OSError as error:
            raise errors.UnclearCreateError(f"Docker did not answer: {describe(error)}") from None
        with passing_over(OSError):  # the container's state then tells why it did not start
            container.start()
        return Pod(container.short_id, request.name, PodState.STARTING)

    def get(self, pod: str, *, urgent: bool = False) -> Pod | None:
        with _translated(), passing_over(docker.errors.NotFound):
            return self._pod(self._client.containers.get(pod))
        return None

    def pods(self, *, as_a_poll: bool = False) -> list[Pod]:
        with _translated():
            found = self._client.containers.list(all=True, ignore_removed=True)
        return [self._pod(container) for container in found]

    def logs(self, pod: str) -> str:
        with _translated():
            return bytes(self._client.api.logs(pod, tail=200)).decode(errors="replace")

    def stop(self, pod: str) -> None:
        with _translated():
            self._client.api.stop(pod)

    def start(self, pod: str) -> None:
        with _translated():
            self._client.api.start(pod)

    def delete(self, pod: str) -> bool:
        with _translated(), passing_over(docker.errors.NotFound):
            self._client.api.remove_container(pod, v=True, force=True)  # named volumes stay
            return True
        return False

    def _pull_if_absent(self, image: str) -> None:
        try:
            self._client.images.get(image)
        except docker.errors.ImageNotFound:
            try:
                self._client.images.pull(image)
            except docker.errors.APIError as error:
                raise errors.BadImageError(f"cannot pull {image}: {error.explanation}") from None

    def _networking(self, request: PodRequest) -> dict[str, Any]:
        env = dict(request.env)
        if self._client.networks.list(names=["bridge"]):
            ports = {f"{PORT}/tcp": None if self._remote else ("127.0.0.1", 0)}
            return {"environment": env, "ports": ports, "labels": {_LABEL: ""}}
        # An engine without a bridge can only share its host's network.
        env["PODGUARD_POD_PORT"] = str(PORT if self._remote else free_port())
        env["PODGUARD_POD_HOST"] = "0.0.0.0" if self._remote else "127.0.0.1"
        labels = {_LABEL: env["PODGUARD_POD_PORT"]}
        return {"environment": env, "network_mode": "host", "labels": labels}

    def _gpu_access(self, count: int) -> dict[str, Any]:
        """Ask only for what the engine has; if that is nothing, the gate will say so."""

        def has(device: str) -> bool:
            return not self._remote and os.path.exists(device)

        has_nvidia = has("/dev/nvidiactl") or has("/dev/dxg")
        if has_nvidia or "nvidia" in self._client.info().get("Runtimes", {}):
            return {"device_requests": [DeviceRequest(count=count, capabilities=[["gpu"]])]}
        return {"devices": ["/dev/kfd", "/dev/dri"]} if has("/dev/kfd") else {}

    def _pod(self, container: Container) -> Pod:
        status = container.attrs["State"]
        published = [binding for each in container.ports.values() for binding in each or ()]
        port = container.labels.get(_LABEL) or (published and published[0]["HostPort"])
        states = {"running": PodState.RUNNING, "exited": PodState.STOPPED}
        host = self._remote or "127.0.0.1"
        host = f"[{host}]" if ":" in host else host
        return Pod(
            id=container.short_id,
            name=container.name or "",
            state=states.get(status["Status"], PodState.FAILED),
            address=f"https://{host}:{port}" if port else None,
            message=status.get("Error", ""),
        )


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise errors.NotNowError(f"Docker refused: {error.explanation}") from None
    except (docker.errors.DockerException, OSError) as error:
        raise errors.OutageError(f"cannot reach the Docker engine: {describe(error)}") from None
