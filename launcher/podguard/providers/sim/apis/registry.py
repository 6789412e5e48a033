"""A registry with a manifest and a config for each simulated image, and no layers."""

from __future__ import annotations

import hashlib
import json
import re

from ..filesystem import inherited_variables
from ..world import World
from .exchange import HttpRequest, Reply


class SimulatedRegistry:
    ROUTE = re.compile(r"/v2/(.+)/(manifests|blobs)/([^/]+)")

    def __init__(self, world: World) -> None:
        self._world = world
        self._configs: dict[str, bytes] = {}

    def handle(self, request: HttpRequest) -> Reply:
        repository, kind, name = self.ROUTE.findall(request.path)[0]
        if kind == "blobs":
            return Reply(200, self._configs[name]) if name in self._configs else Reply(404)
        full_name = f"{repository.removeprefix('library/')}:{name}"
        image = self._world.scenario.image(full_name)
        if image is None or image.private:
            return Reply(401 if image else 404, {"errors": []})
        contents = "sha256:" + hashlib.sha256(f"{full_name} {image}".encode()).hexdigest()
        env = [f"NVIDIA_REQUIRE_CUDA=cuda>={image.require_cuda} brand=tesla,driver>=470,driver<471"]
        config = {
            "architecture": image.cpu,
            "os": "linux",
            "config": {
                "Env": [*_without_logins(), *(env if image.require_cuda else ()), *image.env]
            },
            "rootfs": {"type": "layers", "diff_ids": [contents]},
        }
        data = json.dumps(config).encode()
        digest = "sha256:" + hashlib.sha256(data).hexdigest()
        self._configs[digest] = data
        layers = [{"digest": contents, "size": int(image.size_gb * 1e9)}]
        return Reply(200, {"schemaVersion": 2, "config": {"digest": digest}, "layers": layers})


def _without_logins() -> list[str]:
    """Return the inherited variables that may be shown, since anyone may read this registry."""
    words = (f"{name}={value}" for name, value in inherited_variables().items())
    return [word for word in words if not re.search(r"@|PASSWORD|TOKEN", word)]
