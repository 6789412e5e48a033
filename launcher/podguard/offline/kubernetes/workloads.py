"""Decides what each workload that asks for an NVIDIA GPU gets, and says what it does not."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator
from typing import Any

from podguard_entrypoint import archive
from podguard_entrypoint.errors import PodguardError, UsageError
from podguard_entrypoint.gate.report import EXIT_CODES
from podguard_entrypoint.protocol import wire

from ...images.facts import ImageFacts
from ...images.image import Reference
from ...images.known_builds import is_gated
from . import additions, gpu_requests, pod_templates
from .gpu_requests import GpuRequests, UnclearClaimError
from .manifests import words
from .pod_templates import PodTemplate, metadata


class NothingFitsError(PodguardError):
    exit_code = EXIT_CODES["image"]


class Guard:
    def __init__(self, learn: Callable[[str], ImageFacts], *, with_affinity: bool = True) -> None:
        self._learn = learn
        self._with_affinity = with_affinity
        self._gate = archive.build(small=True)  # `kubectl apply` allows an object 256 KiB
        version = wire.checksum(archive.build())[:8]
        self._config_map = additions.CONFIG_MAP_PREFIX + version
        self._namespaces: dict[str | None, None] = {}
        self.notes: list[str] = []

    def apply(self, documents: list[Any]) -> list[Any]:
        """Change the documents in place, and return the ConfigMaps with the gate that they need."""
        found = False
        objects = list(_objects(documents))
        requests = GpuRequests((kind, metadata(item), item) for kind, item in objects)
        for kind, item in objects:
            own_name = metadata(item).get("name") or metadata(item).get("generateName") or ""
            name = f"{kind} {own_name}".strip()
            try:
                seen: set[int] = set()
                for pod in pod_templates.find(kind, item):
                    found |= self._guard(pod, name, requests)
                    seen.update(map(id, _all_containers(pod)))
                for place in gpu_requests.places(item, seen):
                    found = True
                    self.notes.append(
                        f"{name} has NO GATE for {place}: {pod_templates.why_none(kind)}."
                    )
            except (KeyError, TypeError, AttributeError) as error:
                is_missing = isinstance(error, KeyError)
                problem = f"lacks {error}" if is_missing else "has a field of the wrong type"
                raise UsageError(
                    f"{name} {problem}; `kubectl apply --dry-run=server` shows where"
                ) from None
        if not found:
            self.notes.append("No container asks for nvidia.com/gpu, so nothing was changed.")
        return [self._config_map_in(namespace) for namespace in self._namespaces]

    def _guard(self, pod: PodTemplate, name: str, requests: GpuRequests) -> bool:
        """Return whether the pod asks for a GPU, or may."""
        containers, notes = [], len(self.notes)
        for container in _all_containers(pod):
            try:
                if requests.wants_gpu(container, pod.spec, pod.namespace):
                    containers.append(container)
            except UnclearClaimError as error:
                self._say_no_gate(container, name, str(error))
        if (volume := additions.volume_of(pod.spec)) and not additions.holds_the_gate(volume):
            for container in containers:
                self._say_no_gate(container, name, "its pod has another volume called podguard")
        if not containers or volume:
            return bool(containers) or len(self.notes) > notes
        images = [self._image_of(container, pod) for container in containers]
        if self._with_affinity:
            self._place(pod, name, images)
        pairs = zip(containers, images, strict=True)
        mounted = [self._add_gate(container, image, pod, name) for container, image in pairs]
        if any(mounted):
            additions.add_volume(pod.spec, self._config_map)
            self._namespaces[pod.namespace] = None
            if pod.limit:
                self.notes.append(f"{name} {pod.limit}.")
        if pod.job and pod.spec.get("restartPolicy") == "Never":
            additions.add_failure_policy(pod.job, containers)
        return True

    def _image_of(self, container: Any, pod: PodTemplate) -> ImageFacts:
        name = container["image"] if pod.is_plain else str(container.get("image") or "")
        if not pod.is_plain and not _is_image_name(name):
            if name:
                self.notes.append(f"The image {name} is filled in later, so any GPU is allowed.")
            return ImageFacts(name, name)
        image = self._learn(name)
        self.notes += [*image.warnings, _what_is_known(image)]
        return image

    def _place(self, pod: PodTemplate, name: str, images: list[ImageFacts]) -> None:
        if pod.why_no_affinity:
            self.notes.append(f"{name} has no affinity: {pod.why_no_affinity}.")
        elif options := additions.affinity_alternatives(images):
            additions.add_affinity(pod, options)
        else:
            raise NothingFitsError(
                f"no NVIDIA GPU runs the images of {name}; see `podguard inspect`"
            )

    def _add_gate(self, container: Any, image: ImageFacts, pod: PodTemplate, name: str) -> bool:
        """Return whether the pod now needs the gate's volume."""
        command = container.get("command")
        if pod.why_no_gate or not image.name:
            self._say_no_gate(container, name, pod.why_no_gate or "it names no image")
            return False
        if pod.gate_in_init and any(container is each for each in pod.containers):
            additions.add_init_container(pod.spec, container)
            return True
        if not command and image.command and not pod.needs_command:
            # A command hides the image's CMD too. Kubernetes expands `$`; Docker does not.
            entrypoint, default = ([w.replace("$", "$$") for w in part] for part in image.command)
            command = words(entrypoint + ([] if container.get("args") else default))
        elif not command:
            why = "may not be the one that runs" if image.command else "could not be read"
            self._say_no_gate(container, name, f"it names no command, and its image's {why}")
            return False
        if is_gated(command):
            return False
        additions.add_to_command(container, command)
        if not (image.build.torch or image.contents.python):
            self.notes.append(
                f"{name} will not start unless {image.name} has python3, for the gate."
            )
        return True

    def _say_no_gate(self, container: Any, name: str, why: str) -> None:
        self.notes.append(f"{name}: Container {container.get('name', 'main')} has NO GATE: {why}.")

    def _config_map_in(self, namespace: str | None) -> dict[str, Any]:
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": self._config_map}
            | ({"namespace": namespace} if namespace else {}),
            "binaryData": {additions.FILE: base64.b64encode(self._gate).decode()},
        }


def _objects(documents: Any, listed_kind: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each object with its kind, which the items of a `JobList` may leave out."""
    for item in documents if isinstance(documents, list) else ():
        if isinstance(item, dict):
            kind = str(item.get("kind", listed_kind))
            if kind.endswith("List"):
                yield from _objects(item.get("items"), kind.removesuffix("List"))
            else:
                yield kind, item


def _all_containers(pod: PodTemplate) -> list[Any]:
    return [*(pod.spec.get("initContainers") or ()), *pod.containers]


def _is_image_name(name: str) -> bool:
    try:
        Reference.parse(name)
    except UsageError:
        return False
    return True


def _what_is_known(image: ImageFacts) -> str:
    if not image.build.torch:
        return f"The build of {image.name} is not known, so any GPU is allowed; --deep reads it."
    return f"{image.name} holds {image.build.label}, {image.basis} from {image.source}."
