"""libcuda and NVML, as C functions that Python implements."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import time
from typing import Any

from . import faults, gauges, limits, ptx, scale, settings

_NOT_SUPPORTED_BY_NVML = 3
_LARGEST_IN_RAM = 1 << 30


def patch(module: Any) -> None:
    real = module.CDLL

    class Loader(real):  # type: ignore[misc,valid-type]
        def __new__(cls, name: Any = None, *arguments: Any, **options: Any) -> Any:
            if re.fullmatch(r"lib(cuda|nvidia-ml)\.so(\.1)?", str(name)):
                return _Library()
            return super().__new__(cls)

        def __init__(self, *arguments: Any, **options: Any) -> None:
            try:
                super().__init__(*arguments, **options)
            except OSError as error:
                limits.explain_failed_load(error)
                raise

    module.CDLL = Loader


class _Function(ctypes._CFuncPtr):  # type: ignore[name-defined,misc]
    """Like a function of a real library, it takes whatever arguments it is given."""

    _flags_ = ctypes.CFUNCTYPE(None)._flags_
    _restype_ = ctypes.c_int


class _Library:
    def __init__(self) -> None:
        self._card = _Card()
        self._callbacks: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._card, name, None)
        if method is None:
            return lambda *_: _NOT_SUPPORTED_BY_NVML if name.startswith("nvml") else 801
        words = [ctypes.c_size_t] * (method.__code__.co_argcount - 1)
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *words)(lambda *a: method(*a) or 0))
        return _Function(ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value)


def _put(address: int, value: int, kind: Any = ctypes.c_int) -> None:
    kind.from_address(address).value = value


def _put_text(address: int, text: str) -> None:
    ctypes.memmove(address, text.encode() + b"\0", len(text) + 1)


def _int(word: int) -> int:
    """Read an int argument, which fills only the lower half of its register."""
    return word & 0xFFFFFFFF


class _Card:
    def __init__(self) -> None:
        self._card = settings()
        self._fault = self._card["fault"]
        self._memory = (
            0 if self._fault == "no-memory" else int(self._card["vram_gb"] * 0.98 * 2**30)
        )
        self._allocations: dict[int, Any] = {}
        self._source, self._gpu = "", 0

    def cuInit(self, flags: int) -> int:
        while self._fault == "hang":
            time.sleep(1)
        without_a_fault = 0 if self._card["visible"] else 100
        return {"unknown-error": 999, "fabric": 802}.get(self._fault, without_a_fault)

    def cuDriverGetVersion(self, out: int) -> None:
        major, minor = map(int, self._card["cuda"].split("."))
        _put(out, major * 1000 + minor * 10)

    def cuDeviceGetCount(self, out: int) -> None:
        _put(out, self._card["visible"])

    def cuDeviceGet(self, out: int, index: int) -> int:
        _put(out, _int(index))
        return 0 if _int(index) < self._card["visible"] else 101

    def cuDeviceGetName(self, out: int, length: int, device: int) -> None:
        _put_text(out, self._card["name"])

    def cuDeviceGetAttribute(self, out: int, which: int, device: int) -> None:
        _put(out, {75: self._card["sm"] // 10, 76: self._card["sm"] % 10}.get(_int(which), 0))

    def cuDeviceTotalMem_v2(self, out: int, device: int) -> None:
        _put(out, self._memory, ctypes.c_size_t)

    def cuDeviceGetUuid(self, out: int, device: int) -> None:
        number = self._card["machine"] << 8 | self._card["numbers"][_int(device)]
        ctypes.memmove(out, number.to_bytes(16, "big"), 16)

    def cuDevicePrimaryCtxRetain(self, out: int, device: int) -> None:
        self._gpu = _int(device)
        _put(out, 1, ctypes.c_size_t)

    def cuCtxSetCurrent(self, context: int) -> None:
        pass

    def cuDevicePrimaryCtxRelease_v2(self, device: int) -> None:
        pass

    def cuCtxSynchronize(self) -> int:
        return 214 if self._fault == "ecc" else 0

    def cuModuleLoadData(self, out: int, image: int) -> int:
        self._source = ctypes.string_at(image).decode()
        target = re.search(r"\.target sm_(\d+)", self._source)
        if os.environ.get("CUDA_DISABLE_PTX_JIT") == "1":
            return 223
        return 0 if target and int(target[1]) <= self._card["sm"] else 218

    def cuModuleGetFunction(self, out: int, module: int, name: int) -> int:
        place = self._source.find(f".entry {ctypes.string_at(name).decode()}(")
        _put(out, place, ctypes.c_size_t)
        return 500 if place < 0 else 0

    def cuMemGetInfo_v2(self, free: int, total: int) -> None:
        _put(free, scale.free_memory() or self._memory, ctypes.c_size_t)
        _put(total, self._memory, ctypes.c_size_t)

    def cuMemAlloc_v2(self, out: int, size: int) -> int:
        if size > self._memory - faults.memory_taken(self._card, self._memory):
            return 2
        memory = mmap.mmap(-1, min(size, _LARGEST_IN_RAM))
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._allocations[address] = memory
        _put(out, address, ctypes.c_size_t)
        return 0

    cuMemAllocHost_v2 = cuMemAlloc_v2

    def cuMemFree_v2(self, address: int) -> int:
        return 1 if self._allocations.pop(address, None) is None else 0

    def cuMemcpyHtoD_v2(self, to: int, source: int, size: int) -> None:
        scale.spend(self._card, "host_gb_per_s", size)
        ctypes.memmove(to, source, size)

    cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2

    def cuMemcpyDtoD_v2(self, to: int, source: int, size: int) -> None:
        scale.spend(self._card, "gb_per_s", 2 * size, self._gpu)
        ctypes.memmove(to, source, size)

    def cuLaunchKernel(
        self,
        kernel: int,
        gx: int,
        gy: int,
        gz: int,
        bx: int,
        by: int,
        bz: int,
        shared: int,
        stream: int,
        arguments: int,
    ) -> int:
        entry = self._source[kernel:].partition("}")[0]
        name = entry.split()[1].partition("(")[0]
        if self._fault == "ecc-under-load" and name == "matmul":
            return 214
        if self._fault != "wrong-results":
            first = ptx.launch(entry, _int(gx), _int(bx), arguments)
            if self._fault == "bad-memory" and name == "fill":
                ctypes.c_uint.from_address(first).value |= 1  # a bit that is stuck
        return 0

    def nvmlInit_v2(self) -> None:
        while self._fault == "nvml-hang":
            time.sleep(1)

    def nvmlSystemGetDriverVersion(self, out: int, length: int) -> int:
        _put_text(out, self._card.get("driver") or "")
        return 0 if self._card.get("driver") else _NOT_SUPPORTED_BY_NVML

    def nvmlDeviceGetCount_v2(self, out: int) -> None:
        _put(out, self._card["count"])

    def nvmlDeviceGetHandleByUUID(self, uuid: int, out: int) -> int:
        return 0 if re.fullmatch(rb"GPU-\w{8}(-\w{4}){3}-\w{12}", ctypes.string_at(uuid)) else 6

    def nvmlDeviceGetTotalEccErrors(self, device: int, kind: int, counter: int, out: int) -> None:
        is_uncorrected_and_volatile = (_int(kind), _int(counter)) == (1, 0)
        _put(out, 2 * (self._fault == "ecc") if is_uncorrected_and_volatile else 7, ctypes.c_uint64)

    def nvmlDeviceGetMemoryInfo_v2(self, device: int, out: int) -> int:
        used = faults.memory_taken(self._card, self._memory) or gauges.gpu_memory()
        used = int(self._memory * 0.95) if self._fault == "memory-cached" else used
        used = min(used + (1 << 20), self._memory)
        for offset, value in ((8, self._memory), (24, self._memory - used), (32, used)):
            _put(out + offset, value, ctypes.c_uint64)
        return 0 if ctypes.c_uint.from_address(out).value == 0x02000028 else 25

    def nvmlDeviceGetUtilizationRates(self, device: int, out: int) -> None:
        _put(out, 100 if gauges.is_spinning() else 96 * gauges.is_busy())
        _put(out + 4, 40 * gauges.is_busy())

    def nvmlDeviceGetCurrentClocksEventReasons(self, device: int, out: int) -> None:
        is_hot = self._fault == "overheats" and gauges.is_busy()
        _put(out, 0x88 if self._fault == "power-brake" else 0x20 * is_hot, ctypes.c_uint64)

    def nvmlDeviceGetPowerManagementDefaultLimit(self, device: int, out: int) -> None:
        _put(out, faults.WATTS * 1000)

    def nvmlDeviceGetEnforcedPowerLimit(self, device: int, out: int) -> None:
        _put(out, self._power_limit())

    def nvmlDeviceGetPowerUsage(self, device: int, out: int) -> None:
        at_rest = 84_000 if gauges.is_spinning() else 30_000
        _put(out, int(self._power_limit() * 0.95) if gauges.is_busy() else at_rest)

    def nvmlDeviceGetMaxPcieLinkWidth(self, device: int, out: int) -> None:
        _put(out, 16)

    def nvmlDeviceGetCurrPcieLinkWidth(self, device: int, out: int) -> None:
        _put(out, 1 if self._fault == "narrow-pcie" else 16)

    def _power_limit(self) -> int:
        return int(faults.power_limit(self._card) * 1000)
