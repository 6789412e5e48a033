"""What a user's own machine has to offer: its GPUs, which of them are free, and its Python."""

from __future__ import annotations

import contextlib
import os
import platform
import re

from ..errors import UsageError
from ..gate.facts import GIB, Gpu, Host
from ..gate.probes import pythons, resources
from ..gate.probes.host import HostProbe
from ..gate.probes.torch_build import read_build
from ..gate.targets import is_amd
from ..protocol.machine import Hardware, MachineGpu, OwnSoftware
from . import gpu_locks

_DEADLINE = 20
# A desktop takes some memory too, and keeps a GPU a little busy.
_OF_A_DESKTOP, _BUSY_PERCENT = 2 * GIB, 50
_OF_INDEXES = re.compile(r"(PIP|UV)_.*|PYTHONPATH")
_OF_LOGINS = re.compile(r"(HF|HUGGING_FACE_HUB|WANDB)_.*")


def hardware() -> Hardware:
    with contextlib.closing(HostProbe(_DEADLINE)) as probe:
        host = probe.result()
    locked = gpu_locks.taken()
    found = (MachineGpu(gpu, _number_of(gpu, n), True) for n, gpu in enumerate(host.gpus))
    gpus = [each._replace(is_free=each.lock not in locked and _is_idle(each.gpu)) for each in found]
    problem = "" if gpus else _why_none(host)
    cpu = pythons.platform_name(platform.machine()).partition("-")[2]
    return Hardware(gpus, host.driver, problem, cpu, resources.memory(), resources.cpus())


def software(name: str | None) -> OwnSoftware:
    """A relative name may be that of a Python which setup makes, so it is passed over."""
    is_absolute = name and name.startswith(("/", "~"))
    python = pythons.named(os.path.expanduser(name)) if name and is_absolute else None
    python = python or pythons.search()
    if python is None:
        raise UsageError("none of its Pythons can be run")
    variables = {name: text for name, text in os.environ.items() if _OF_INDEXES.fullmatch(name)}
    variables.update((name, "set") for name in os.environ if _OF_LOGINS.fullmatch(name))
    glibc = ""
    with contextlib.suppress(OSError, ValueError):
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    return OwnSoftware(read_build(python), glibc, variables)


def _number_of(gpu: Gpu, index: int) -> str:
    """The user may have hidden some GPUs, and the others are then counted anew."""
    names = ["CUDA_VISIBLE_DEVICES"]
    if is_amd(gpu.arch):
        names.insert(0, "HIP_VISIBLE_DEVICES")
    shown = next(filter(None, map(os.environ.get, names)), "").split(",")
    return shown[index].strip() if any(shown) and shown[index:] else str(index)


def _is_idle(gpu: Gpu) -> bool:
    health = gpu.health
    return (health.used_memory or 0) <= _OF_A_DESKTOP and (health.percent or 0) < _BUSY_PERCENT


def _why_none(host: Host) -> str:
    if host.breakdown:
        return f"the process that asks its driver {host.breakdown}"
    return f"its driver answers with CUDA error {host.error}" if host.error else "it has no driver"
