"""What the Docker provider asks of an engine. `tests/system` has it on a real one."""

import json
import os

import pytest

from podguard.providers.docker.provider import DockerProvider


@pytest.mark.parametrize("device", ["/dev/nvidiactl", "/dev/kfd"])
def test_a_remote_engine_is_not_asked_for_this_machines_devices(device, serve, monkeypatch):
    without_gpus = json.dumps({"ApiVersion": "1.44", "Runtimes": {"runc": {}}}).encode()
    remote = DockerProvider(serve(lambda _: (200, {}, without_gpus)).replace("http", "tcp"))
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path == device or exists(path))
    assert remote._gpu_access(1) == {}
