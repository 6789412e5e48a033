"""The machine's GPUs and driver, asked for in a way that survives a sick driver."""

from __future__ import annotations

import os
import time
from typing import Any, Callable, Sequence

from ...child import Child
from ...errors import PodguardError
from ..facts import GIB, Driver, Gpu, Health, Host
from . import amd

_FABRIC_NOT_READY = 802
_FABRIC_TRIES, _MEMORY_TRIES = 5, 4
_NO_DEVICE, _UNKNOWN_ERROR = 100, 999


class ProbeError(PodguardError):
    """The probe died of something other than the driver."""


class HostProbe:
    """Asks the driver about the GPUs, in a child process.

    Starts asking at once, so that the caller can do other work meanwhile.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._pause = deadline / 30
        self._child = Child.of_module("gate.probes.nvidia", ())

    def close(self) -> None:
        self._child.close()

    def result(self) -> Host:
        host = self._listen()
        if host.error == _FABRIC_NOT_READY:
            for _ in range(_FABRIC_TRIES):
                time.sleep(self._pause)
                host = self._ask_again()
                if host.error != _FABRIC_NOT_READY:
                    break
        elif host.breakdown or host.error == _UNKNOWN_ERROR:
            host = self._ask_again()
        return self._completed(host)

    def with_memory_confirmed(self, host: Host, lacking: Callable[[Host], Sequence[int]]) -> Host:
        """Try to allocate the memory that each GPU seems to lack, for some seconds.

        NVML counts as used what the system only caches there, and what an ended process frees.
        """
        for tries in range(_MEMORY_TRIES):
            if not any(claims := lacking(host)):
                break
            time.sleep(self._pause if tries else 0)
            host = self._completed(self._ask_again(claims))
        return host

    def healths(self, gpus: Sequence[Gpu]) -> list[Health] | None:
        """Read the GPUs again. Return None if NVML gives no answer, now or earlier."""
        self._child.tell(["" if gpu.mig else gpu.uuid for gpu in gpus])
        try:
            answer = self._child.receive(self._deadline)
        except TimeoutError:
            answer = None
        if answer is None:
            self._child.close()
            self._deadline = 0
        return answer and [Health(**health) for health in answer["healths"]]

    def _completed(self, host: Host) -> Host:
        has_nvidia = host.gpus or host.breakdown or host.error not in (None, _NO_DEVICE)
        amd_gpus = () if has_nvidia else amd.find_gpus(os.environ)
        host = Host(amd_gpus) if amd_gpus else host
        if any((gpu.health.used_memory or 0) > GIB for gpu in host.gpus):
            from . import processes

            others = (pid for pid in processes.running() if pid != self._child.pid)
            return host._replace(used_here=processes.any_uses_a_gpu(others))
        return host

    def _ask_again(self, claims: Sequence[int] = ()) -> Host:
        self._child.close()
        self._child = Child.of_module("gate.probes.nvidia", claims)
        return self._listen()

    def _listen(self) -> Host:
        facts: dict[str, Any] = {}
        child = self._child
        try:
            while "done" not in facts:
                message = child.receive(self._deadline)
                facts.update(message or {"done": True, "breakdown": _breakdown(child, facts)})
        except TimeoutError:
            facts["breakdown"] = f"did not answer within {self._deadline:g} s"
            child.close()
        gpus = (
            Gpu(**{**gpu, "health": Health(**gpu.get("health", {}))})
            for gpu in facts.get("gpus", ())
        )
        only_nvml_failed = "cuda_answered" in facts
        return Host(
            gpus=tuple(gpus),
            driver=Driver(tuple(facts.get("cuda", ())), facts.get("version"), facts.get("library")),
            error=facts.get("error"),
            breakdown=None if only_nvml_failed else facts.get("breakdown"),
            nvml_breakdown=facts.get("breakdown") if only_nvml_failed else None,
            listed_gpus=facts.get("listed", 0),
        )


def _breakdown(child: Child, facts: dict[str, Any]) -> str:
    """Say how the probe died, if the driver can have killed it. Any other death is ours."""
    ending, output = child.ending(), child.last_output().strip()
    if "started" not in facts or ("Traceback" in output and "cuda_answered" not in facts):
        last_line = output.rpartition("\n")[2] or "it printed nothing"
        raise ProbeError(f"the process that asks the driver {ending}: {last_line}")
    return ending
