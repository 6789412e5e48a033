"""The simulated account: its machines, pods, faults and ledger."""

from __future__ import annotations

import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from podguard_entrypoint.protocol.wire import frames

from . import filesystem
from .pod import SimulatedMachine, SimulatedPod
from .scenario import POD_FAULTS, Fault, Scenario

ACCOUNT_KEY = "simulated-account-key"
_OUTBID_FOR = 20


class LoggedCall(NamedTuple):
    time: float
    method: str
    target: str
    caller: str
    body: Any
    status: int
    answer: Any


class World:
    """Whoever reads or changes it holds `lock`."""

    def __init__(self, scenario: Scenario, root: Path) -> None:
        self.scenario = scenario
        self.root = root
        self.lock = threading.RLock()
        self.faults = list(scenario.faults)
        self.pods: dict[str, SimulatedPod] = {}
        """Every pod that there ever was."""
        self.calls: list[LoggedCall] = []
        pairs = [(gpu, host) for gpu in scenario.gpus for host in gpu.hosts]
        self.machines = [SimulatedMachine(number, *pair) for number, pair in enumerate(pairs, 1)]
        self._occasions: Counter[int] = Counter()
        self._struck: dict[tuple[int, str], float | None] = {}
        self._last_tick = time.time()
        self._tools = root / "tools"

    @property
    def living(self) -> list[SimulatedPod]:
        return [pod for pod in self.pods.values() if pod.state != "deleted"]

    @property
    def balance(self) -> float:
        spent = sum(pod.charge for pod in self.pods.values())
        return self.scenario.balance - spent

    def visible(self, pod_id: str) -> SimulatedPod | None:
        pod = self.pods.get(pod_id)
        return pod if pod and pod.state != "deleted" and time.time() >= pod.visible_from else None

    def strikes(self, kind: str) -> bool:
        """Count an occasion for a fault, and return whether it happens on this one."""
        due = [self._is_due(n, fault) for n, fault in enumerate(self.faults) if fault.kind == kind]
        return any(due)

    def rearm(self) -> None:
        """Let every fault happen again, as if no run had met it."""
        self._occasions.clear()

    def least_used(self, machines: list[SimulatedMachine]) -> SimulatedMachine:
        uses = Counter(pod.machine.number for pod in self.pods.values())
        return min(machines, key=lambda machine: uses[machine.number])

    def add(self, pod: SimulatedPod, *, late: bool = False) -> None:
        if not self._tools.exists():
            filesystem.link_tools(self._tools)
        pod.root.mkdir(parents=True)
        lag = self.scenario.listing_lag_seconds
        delay = next((f.delay for f in self.faults if f.kind == "create-late"), 0) if late else 0
        pod.visible_from = pod.created + lag + delay
        pod.start_at = pod.created + self.scenario.boot_seconds + pod.machine.host.pull_seconds
        pod.system_log += [f"create container {pod.image_name}", "Pulling fs layer"]
        self.pods[pod.id] = pod

    def delete(self, pod: SimulatedPod, by: str) -> None:
        pod.delete(by)
        shutil.rmtree(pod.root, ignore_errors=True)

    def tick(self) -> None:
        now = time.time()
        elapsed, self._last_tick = now - self._last_tick, now
        for pod in self.living:
            pod.advance(elapsed, self.scenario, self._tools)
            if pod.state == "stopped" and pod.was_outbid and now >= pod.start_at:
                pod.state, pod.was_outbid = "starting", False  # its bid leads again
            for number, fault in enumerate(self.faults):
                if fault.kind in POD_FAULTS and pod.state == "running":
                    self._consider(number, fault, pod, now)

    def close(self) -> None:
        for pod in self.living:
            self.delete(pod, "shutdown")

    def _is_due(self, number: int, fault: Fault) -> bool:
        self._occasions[number] += 1
        return fault.skip < self._occasions[number] <= fault.skip + fault.times

    def _consider(self, number: int, fault: Fault, pod: SimulatedPod, now: float) -> None:
        """Let a fault strike a pod if it is due.

        A pod is one occasion for a fault, from the moment that it has printed `when`.
        """
        key = (number, pod.id)
        if key not in self._struck:
            is_ripe = _has_printed(pod, fault.when) if fault.when else True
            if is_ripe and (fault.kind != "outbid" or "price" in pod.request):
                self._struck[key] = now + fault.delay if self._is_due(number, fault) else None
        at = self._struck.get(key)
        if at is not None and now >= at:
            self._struck[key] = None
            self.strike(fault.kind, pod)

    def strike(self, kind: str, pod: SimulatedPod) -> None:
        if kind == "pod-lost":
            self.delete(pod, "fault")
        elif kind == "container-dies":
            pod.die()
        elif kind.startswith("restart"):
            pod.restart(wipe=kind == "restart-wiped" and not pod.keeps_disk_when_stopped)
        else:
            pod.stop("fault")
            pod.was_outbid, pod.start_at = kind == "outbid", time.time() + _OUTBID_FOR


def _has_printed(pod: SimulatedPod, text: str) -> bool:
    logs = pod.workspace.glob(".podguard/*/attempt-*/output")
    own = (log for log in logs if log.stat().st_mtime > pod.created)
    newest = max(own, key=lambda log: log.stat().st_mtime, default=None)
    if newest is None:
        return False
    with newest.open("rb") as file:  # `print` writes each of its arguments separately
        return text.encode() in b"".join(data for _, data in frames(file))
