"""Which containers ask for an NVIDIA GPU, as a resource or through a resource claim."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

_CLASSES = ("gpu.nvidia.com", "mig.nvidia.com")
_RESOURCES = (
    *("nvidia.com/gpu", "nvidia.com/mig-"),
    *(f"deviceclass.resource.kubernetes.io/{name}" for name in _CLASSES),
)
_NVIDIAS_DRIVER = re.compile(r"""device\.driver\s*==\s*["']gpu\.nvidia\.com["']""")


class UnclearClaimError(Exception):
    """A claim may or may not yield an NVIDIA GPU."""


class GpuRequests:
    """Knows the claims and device classes that a manifest defines."""

    def __init__(self, objects: Iterable[tuple[str, dict[str, Any], Any]]) -> None:
        self._defined = {
            (kind, str(metadata.get("name")), str(metadata.get("namespace") or "")): item
            for kind, metadata, item in objects
        }

    def wants_gpu(self, container: Any, pod: Any, namespace: str | None) -> bool:
        resources = container.get("resources") or {}
        if _counts_gpus(resources):
            return True
        unclear = None
        for claim in resources.get("claims") or ():
            try:
                if any(map(self._is_gpu, self._requests(claim, pod, namespace))):
                    return True
            except UnclearClaimError as error:
                unclear = error
        if unclear:
            raise unclear
        return False

    def _requests(self, claim: Any, pod: Any, namespace: str | None) -> list[Any]:
        """Return the requests for devices that a container's claim stands for."""
        named = (each for each in pod.get("resourceClaims") or () if each["name"] == claim["name"])
        source: Any = next(named, {})
        kind = "ResourceClaim" if "resourceClaimName" in source else "ResourceClaimTemplate"
        name = source.get("resourceClaimName") or source.get("resourceClaimTemplateName")
        item = self._defined.get((kind, str(name), namespace or ""))
        if item is None:
            raise UnclearClaimError(f"its claim {name or claim['name']} is not in this manifest")
        spec = item["spec"] if kind == "ResourceClaim" else item["spec"]["spec"]
        requests = (spec.get("devices") or {}).get("requests") or ()
        chosen = (claim.get("request") or "").partition("/")[0]
        return [request for request in requests if chosen in ("", request["name"])]

    def _is_gpu(self, request: Any) -> bool:
        for choice in request.get("firstAvailable") or [request.get("exactly") or request]:
            if choice.get("adminAccess"):
                return False  # it watches cards that others use
            name = choice["deviceClassName"]
            selectors = str(self._defined.get(("DeviceClass", name, ""), {}).get("spec"))
            selects_nvidia = (
                _NVIDIAS_DRIVER.search(selectors.replace("\\", "")) and "vfio" not in selectors
            )
            if name not in _CLASSES and not selects_nvidia:
                raise UnclearClaimError(f"the device class {name} is not known as NVIDIA's GPUs")
        return True


def places(node: Any, skipped: set[int], path: str = "") -> Iterator[str]:
    """Yield the path of each request for a GPU, in any shape, outside the nodes with these ids."""
    if id(node) in skipped:
        return
    if isinstance(node, list):
        for index, each in enumerate(node):
            yield from places(each, skipped, f"{path}[{index}]")
    for key, value in node.items() if isinstance(node, dict) else ():
        place = f"{path}.{key}".removeprefix(".")
        if _is_request(str(key), value):
            yield place
        elif place != "status":
            yield from places(value, skipped, place)


def _is_request(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return key in ("podSpecPatch", "manifest") and any(name in value for name in _RESOURCES)
    if not isinstance(value, dict):
        return False
    if key == "gpu":  # as Spark writes it
        return str(value.get("name")).startswith(_RESOURCES)
    amounts = {part: each for part, each in value.items() if isinstance(each, dict)}
    return _counts_gpus(amounts) or (key.startswith("resources") and bool(value.get("claims")))


def _counts_gpus(resources: Any) -> bool:
    amounts = {**(resources.get("requests") or {}), **(resources.get("limits") or {})}
    return any(str(name).startswith(_RESOURCES) and str(n) != "0" for name, n in amounts.items())
