"""The child process that asks the NVIDIA driver about every visible GPU."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, Sequence

from ...child import Send, orders
from .libcuda import CudaError, Libcuda
from .nvml import Nvml


def work(claims: Sequence[int], send: Send) -> None:
    """Report on the machine, and then on the health of whichever GPUs the parent asks about."""
    if nvml := report(claims, send):
        for uuids in orders():
            send({"healths": [nvml.health(uuid) for uuid in uuids]})


def report(claims: Sequence[int], send: Send) -> Nvml | None:
    """Send facts as they come, so that a hang loses only the later ones.

    `claims` has, for each GPU, the bytes to allocate in order to see if they are really taken.
    """
    send({"started": True})
    try:
        cuda = Libcuda()
    except OSError:
        send({"done": True})
        return None
    gpus = []
    try:
        send({"library": _loaded_from()})
        level = cuda.get("cuDriverGetVersion", ctypes.c_int).value
        send({"cuda": [level // 1000, level % 1000 // 10] if level else []})
        cuda.call("cuInit", 0)
        count = cuda.get("cuDeviceGetCount", ctypes.c_int).value
        gpus = [_describe(cuda, index) for index in range(count)]
    except CudaError as error:
        send({"error": error.code})
    send({"gpus": gpus, "cuda_answered": True})
    nvml = Nvml()
    for gpu in gpus:
        # NVML describes the whole card, which a slice shares with other people.
        gpu["health"] = {} if gpu["mig"] else nvml.health(gpu["uuid"])
    for index, (gpu, size) in enumerate(zip(gpus, claims)):
        if size and _can_allocate(cuda, index, size):
            gpu["health"]["used_memory"] = None
    send({"gpus": gpus, "version": nvml.driver_version(), "listed": nvml.count(), "done": True})
    return nvml


def _can_allocate(cuda: Libcuda, index: int, size: int) -> bool:
    device, is_free = cuda.device(index), False
    with contextlib.suppress(CudaError):
        cuda.enter(device)
        try:
            cuda.call("cuMemFree_v2", cuda.allocate(size))
            is_free = True
        finally:
            cuda.call("cuDevicePrimaryCtxRelease_v2", device)
    return is_free


def _describe(cuda: Libcuda, index: int) -> dict[str, Any]:
    device = cuda.device(index)
    name = ctypes.create_string_buffer(256)
    cuda.call("cuDeviceGetName", name, len(name), device)
    card, own = _uuid(cuda, "cuDeviceGetUuid", device), _uuid(cuda, "cuDeviceGetUuid_v2", device)
    major, minor = cuda.capability(device)
    return {
        "name": name.value.decode(errors="replace"),
        "arch": f"sm_{major}{minor}",
        "uuid": card or own,
        "memory": cuda.get("cuDeviceTotalMem_v2", ctypes.c_size_t, device).value,
        "mig": b" MIG " in name.value or bool(card and own and card != own),
    }


def _uuid(cuda: Libcuda, function: str, device: Any) -> str:
    try:
        digits = bytes(cuda.get(function, ctypes.c_ubyte * 16, device)).hex()
    except CudaError:
        return ""
    return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def _loaded_from() -> str | None:
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            if "/libcuda.so" in line:
                return line.split(None, 5)[5].strip()
    return None
