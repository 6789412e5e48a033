"""A pod as a container, through the machine's own `docker` command."""

from __future__ import annotations

import os
import shutil
import subprocess

from ..errors import UsageError
from ..gate.targets import is_amd
from .pod_folders import SOCKET, PodFolder

_CODE, _DOOR = "/run/podguard/code", "/run/podguard/door"
_PATIENCE = 20


def program() -> list[str]:
    """Return how this user reaches Docker. On rented machines that often takes sudo."""
    if not shutil.which("docker"):
        raise UsageError("it has no Docker, which --image needs")
    problems = []
    for words in (["docker"], *([["sudo", "-n", "docker"]] if shutil.which("sudo") else [])):
        done = _run([*words, "version"])
        if not done.returncode:
            return words
        problems.append(done.stderr.strip().rpartition("\n")[2])
    raise UsageError(f"its Docker, which --image needs, cannot be used: {problems[0]}")


def command_for(pod: PodFolder, *, is_first: bool) -> list[str]:
    order, docker = pod.order, program()
    if not is_first:
        return [*docker, "start", "--attach", order.name]
    # A step of its own, since a `docker run` under sudo could not be killed while it pulls.
    if _run([*docker, "image", "inspect", "--", order.image]).returncode:
        subprocess.run([*docker, "pull", "--quiet", "--", order.image])
    env = {**order.env, "PODGUARD_POD_CODE": _CODE, "PODGUARD_POD_SOCKET": f"{_DOOR}/{SOCKET}"}
    has_a_bridge = not _run([*docker, "network", "inspect", "bridge"]).returncode
    return [
        *(*docker, "run", f"--name={order.name}", "--user=0", "--shm-size=2g"),
        *([] if has_a_bridge else ["--network=host"]),
        *_gpu_options(pod, docker),
        f"--volume={order.volume_path}",
        f"--volume={pod.code}:{_CODE}:ro",
        f"--volume={pod.door}:{_DOOR}",
        *(f"--env={name}={value}" for name, value in env.items()),
        *(f"--entrypoint={order.command[0]}", "--", order.image, *order.command[1:]),
    ]


def stop(pod: PodFolder) -> None:
    _run([*program(), "kill", pod.order.name])


def remove(pod: PodFolder) -> None:
    done = _run([*program(), "rm", "--force", "--volumes", pod.order.name])
    if done.returncode and "no such container" not in done.stderr.lower():
        raise OSError(done.stderr.strip())


def _gpu_options(pod: PodFolder, docker: list[str]) -> list[str]:
    """Ask only for what the engine has; if that is nothing, the gate will say so."""
    gpus = pod.order.gpus or ()
    if any(is_amd(each.gpu.arch) for each in gpus):
        numbers = ",".join(each.number for each in gpus)
        return ["--device=/dev/kfd", "--device=/dev/dri", f"--env=HIP_VISIBLE_DEVICES={numbers}"]
    has_nvidia = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")
    if has_nvidia or "nvidia" in _run([*docker, "info", "--format={{.Runtimes}}"]).stdout:
        return [f'--gpus="device={",".join(each.lock for each in gpus)}"']
    return []


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE
    )
