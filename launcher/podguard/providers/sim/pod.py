"""One simulated pod: how it boots, restarts, stops and bills."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
import shutil
import signal
import site
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podguard_entrypoint.gate.tables import gpus

from ...system.transport import free_port
from . import filesystem
from .scenario import PULL_ERRORS, GpuSpec, HostSpec, ImageSpec, Scenario, cards, level

_RESTART_DELAY = 0.3
_GAUGES_SIZE = 64
_MARK = "SIMCARD_CONTAINER"


@dataclass(frozen=True)
class SimulatedMachine:
    number: int
    gpu: GpuSpec
    host: HostSpec


@dataclass
class SimulatedPod:
    id: str
    name: str
    machine: SimulatedMachine
    count: int
    price: float
    image_name: str
    image: ImageSpec | None
    command: list[str]
    env: dict[str, str]
    ports: list[int]
    disk_gb: float
    root: Path
    volume: Path | None
    """Where what the pod knows as `mount` lies. Without one, it is on the container disk."""
    mount: str
    request: dict[str, Any]
    keeps_disk_when_stopped: bool = False
    key: str = field(default_factory=lambda: f"pod-{secrets.token_hex(12)}")
    created: float = field(default_factory=time.time)
    visible_from: float = 0
    state: str = "starting"
    """`starting`, `running`, `dead` (its container is, and it bills on), `stopped` or `deleted`."""
    start_at: float = 0
    stop_at: float = math.inf
    up_since: float | None = None
    ended_by: str | None = None
    deleted: float | None = None
    was_outbid: bool = False
    starts: int = 0
    port_map: dict[int, int] = field(default_factory=dict)
    system_log: list[str] = field(default_factory=list)
    gpu_seconds: float = 0
    container: Container | None = None

    @property
    def workspace(self) -> Path:
        return self.volume or self.root / "disk" / "workspace"

    @property
    def charge(self) -> float:
        return self.gpu_seconds * self.price / 3600

    @property
    def container_log(self) -> list[str]:
        log = self.root / "log"
        return log.read_text(errors="replace").splitlines() if log.exists() else []

    def advance(self, seconds: float, scenario: Scenario, tools: Path) -> None:
        if self.state in ("starting", "running", "dead"):
            self.gpu_seconds += seconds
        if time.time() >= self.stop_at:
            self.stop_at = math.inf
            self.stop("schedule")
        elif self.container and self.container.has_exited:  # providers restart it, and bill on
            self.restart(wipe=False)
        elif self.state == "starting" and time.time() >= self.start_at:
            self._start(scenario, tools)

    def restart(self, *, wipe: bool) -> None:
        self._kill(wipe=wipe)
        self.state, self.start_at = "starting", time.time() + _RESTART_DELAY

    def stop(self, by: str) -> None:
        self._kill(wipe=not self.keeps_disk_when_stopped)
        self.state, self.ended_by = "stopped", by

    def die(self) -> None:
        self._kill(wipe=False)
        self.state = "dead"

    def start_without_a_gpu(self) -> None:
        """Do what only RunPod's console can, for a pod whose host is full."""
        self.count = 0
        self.restart(wipe=True)

    def delete(self, by: str) -> None:
        self.state, self.ended_by, self.deleted = "deleted", by, time.time()
        self._kill(wipe=False)

    def _kill(self, *, wipe: bool) -> None:
        if self.container:
            self.container.kill()
        self.container, self.up_since, self.port_map = None, None, {}
        if wipe:
            shutil.rmtree(self.root / "disk", ignore_errors=True)

    def _start(self, scenario: Scenario, tools: Path) -> None:
        obstacle = self._obstacle()
        if obstacle is not None or self.image is None:
            if obstacle:
                self.system_log.append(obstacle)
            self.start_at = float("inf")
            return
        path = [*filesystem.unpack(self.image, self.root / "disk"), str(tools)]
        (self.root / "gauges").write_bytes(bytes(_GAUGES_SIZE))
        self.workspace.mkdir(parents=True, exist_ok=True)
        if self._has("bad-volume"):
            (self.workspace / ".podguard").touch()  # so that no folder can be made there
        self.system_log.append(f"start container for {self.image_name}: begin")
        self.port_map = {port: free_port() for port in self.ports}
        command = (
            ["/bin/sh", "-c", "sleep 0.3; exit 1"] if self._has("restart-loop") else self.command
        )
        env = self._environment(self.image, scenario) | {"PATH": os.pathsep.join(path)}
        command = [*map(_as_it_arrives, command)]
        self.container = Container(command, env, self.root / "disk", self.root / "log")
        self.state, self.up_since, self.starts = "running", time.time(), self.starts + 1

    def _obstacle(self) -> str | None:
        """Return what the host logs when the container cannot start, which may be nothing."""
        image = self.image
        if image is None:
            return "error pulling image: manifest unknown"
        if image.private and not self.request.get("registry"):
            return "error pulling image: unauthorized: authentication required"
        if self.machine.host.fault in PULL_ERRORS:
            return PULL_ERRORS[self.machine.host.fault]
        if level(image.require_cuda) > level(self.machine.host.cuda):
            return (
                "error starting container: OCI runtime create failed: nvidia-container-cli: "
                f"requirement error: unsatisfied condition: cuda>={image.require_cuda}"
            )
        return "" if self._has("never-starts") or image.size_gb > self.disk_gb else None

    def _environment(self, image: ImageSpec, scenario: Scenario) -> dict[str, str]:
        host = self.machine.host
        name = host.card or self.machine.gpu.id
        card = {
            **cards()[name],
            **_speeds_of(name),
            "name": name,
            "machine": self.machine.number,
            "count": self.count - 1 if self._has("missing-gpu") else self.count,
            "cuda": host.cuda,
            "driver": host.driver,
            "fault": host.fault,
            "first_kernel_seconds": scenario.first_kernel_seconds,
            "torch": image.torch,
            "targets": image.targets.split(),
            "host_packages": site.getsitepackages(),
            "ports": {p: 0 if self._has("port-closed") else to for p, to in self.port_map.items()},
            "ram_gb": host.ram_gb,
            "cpus": host.cpus,
            "watts": host.watts,
            "gauges": str(self.root / "gauges"),
            "broken_mark": str(self.root / "broken"),
            "no_chmod": None if self._allows_chmod(scenario) else str(self.workspace),
        }
        variables = dict(word.partition("=")[::2] for word in image.env)
        variables |= {key: _as_it_arrives(value) for key, value in self.env.items()}
        # Without a mount namespace, a path on the volume is translated where a variable holds one.
        own = {
            key: str(self.workspace) + value[len(self.mount) :]
            if f"{value}/".startswith(f"{self.mount}/")
            else value
            for key, value in variables.items()
        }
        return {
            **filesystem.inherited_variables(),
            "HOME": str(self.root / "disk" / "root"),
            "TMPDIR": str(self.root / "disk" / "tmp"),
            "PYTHONPATH": str(filesystem.CARD),
            "SIMCARD": json.dumps(card),
            "USE_HUB_KERNELS": "NO",  # or transformers would download CUDA kernels
            **own,
        }

    def _allows_chmod(self, scenario: Scenario) -> bool:
        return all(
            volume.chmod or self.workspace.name != f"volume-{volume.id}"
            for volume in scenario.volumes
        )

    def _has(self, fault: str) -> bool:
        return self.machine.host.fault == fault


class Container:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], cwd: Path, log: Path
    ) -> None:
        self._mark = secrets.token_hex(8)
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                env={**env, _MARK: self._mark},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        """Kill every process of the container.

        The first process goes first, or it would live to see the others die.
        """
        self._process.kill()
        self._process.wait()
        for _ in range(10):
            if not (others := _marked(f"{_MARK}={self._mark}")):
                break
            for pid in others:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _as_it_arrives(text: str) -> str:
    """Return what is sure to reach a container: one line, without a trailing `=`."""
    return text.partition("\n")[0].rstrip("=")


def _marked(mark: str) -> list[int]:
    if not os.path.exists("/proc/self/environ"):
        listing = subprocess.run(["ps", "-axEwwo", "pid,command"], capture_output=True).stdout
        return [int(line.split()[0]) for line in listing.splitlines() if mark.encode() in line]
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            if mark.encode() in file.read():
                found.append(int(pid))
    return found


def _speeds_of(name: str) -> dict[str, float]:
    """Return what a good card of a model gives, where that is known."""
    known = gpus.figures_of(name)
    speeds = {"tflops": known.tflops, "gb_per_s": known.memory_gb_per_s}
    return {kind: speed for kind, speed in speeds.items() if speed}
