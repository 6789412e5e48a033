"""GPU health and use from NVML. A missing library, function or permission means "unknown"."""

from __future__ import annotations

import ctypes
import sys
import time
from typing import Any

from ...child import Send

_POWER, _LOST, _RESET_NEEDED = 8, 15, 16
_UNCORRECTED, _VOLATILE = 1, 0
_COMPUTE_PROHIBITED = 2
_RECOVERY_ACTION_FIELD = 230


class _MemoryV2(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        *((name, ctypes.c_ulonglong) for name in ("total", "reserved", "free", "used")),
    )


class _FieldValue(ctypes.Structure):
    _fields_ = (
        ("field", ctypes.c_uint),
        ("scope", ctypes.c_uint),
        ("timestamp", ctypes.c_longlong),
        ("latency", ctypes.c_longlong),
        ("kind", ctypes.c_uint),
        ("status", ctypes.c_uint),
        ("value", ctypes.c_uint),
        ("rest_of_union", ctypes.c_uint),
    )


class Nvml:
    def __init__(self) -> None:
        self._fault: int | None = None
        self._library: ctypes.CDLL | None = None
        try:
            name = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
            self._library = ctypes.CDLL(name)
        except OSError:
            return
        if not self._call("nvmlInit_v2"):
            self._library = None

    def driver_version(self) -> str | None:
        text = ctypes.create_string_buffer(96)
        known = self._call("nvmlSystemGetDriverVersion", text, len(text))
        return text.value.decode(errors="replace") if known else None

    def count(self) -> int:
        return self._number("nvmlDeviceGetCount_v2") or 0

    def device(self, uuid: str) -> ctypes.c_void_p | None:
        """Return a GPU's handle. NVML numbers devices differently from CUDA, so go by UUID."""
        device = ctypes.c_void_p()
        is_known = self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(device))
        return device if is_known else None

    def health(self, uuid: str) -> dict[str, Any]:
        """Return the fields of `Health`."""
        self._fault = None
        if (device := self.device(uuid)) is None:
            return {}  # this also fails for another card's fault
        uncorrectable_rows, remap_pending, remap_failed = self._remapped_rows(device)
        retiring = self._number("nvmlDeviceGetRetiredPagesPendingStatus", device)
        throttled = self._number("nvmlDeviceGetCurrentClocksThrottleReasons", device)
        if throttled is None:  # the older name is deprecated
            throttled = self._number("nvmlDeviceGetCurrentClocksEventReasons", device)
        mode = self._number("nvmlDeviceGetComputeMode", device)
        return {
            "used_memory": self._used_memory(device),
            "uncorrected_ecc": self._ecc_errors(device),
            "remap_failed": remap_failed,
            "remap_pending": remap_pending or bool(retiring),
            "uncorrectable_rows": uncorrectable_rows,
            "recovery_action": self._recovery_action(device),
            "compute_prohibited": mode == _COMPUTE_PROHIBITED,
            "throttle_reasons": throttled,
            "power_limit": self._watts("nvmlDeviceGetEnforcedPowerLimit", device),
            "default_power_limit": self._watts("nvmlDeviceGetPowerManagementDefaultLimit", device),
            "pcie_width": self._number("nvmlDeviceGetCurrPcieLinkWidth", device),
            "max_pcie_width": self._number("nvmlDeviceGetMaxPcieLinkWidth", device),
            "percent": self.use(device)["percent"],
            "fault": self._fault,
        }

    def use(self, device: ctypes.c_void_p) -> dict[str, float | None]:
        """Return how busy a GPU is at this moment."""
        gpu_and_memory = (ctypes.c_uint * 2)()
        is_known = self._call("nvmlDeviceGetUtilizationRates", device, gpu_and_memory)
        memory = self._used_memory(device)
        if memory == 0:  # no process has it open, although some cards then show full use
            gpu_and_memory[0] = 0
        return {
            "percent": gpu_and_memory[0] if is_known else None,
            "memory_percent": gpu_and_memory[1] if is_known else None,
            "memory": memory,
            "power_limit": self._watts("nvmlDeviceGetEnforcedPowerLimit", device),
            "watts": self._watts("nvmlDeviceGetPowerUsage", device),
            "ecc_errors": self._ecc_errors(device),
        }

    def _call(self, name: str, *arguments: Any) -> bool:
        function = getattr(self._library, name, None)
        code = function(*arguments) if function else None
        if code in (_POWER, _LOST, _RESET_NEEDED):
            self._fault = code
        return code == 0

    def _number(self, name: str, *arguments: Any) -> int | None:
        answer = ctypes.c_ulonglong()  # little-endian, so it also holds a 32-bit answer
        return answer.value if self._call(name, *arguments, ctypes.byref(answer)) else None

    def _watts(self, name: str, device: Any) -> float | None:
        milliwatts = self._number(name, device)
        return milliwatts / 1000 if milliwatts else None

    def _ecc_errors(self, device: Any) -> int | None:
        return self._number("nvmlDeviceGetTotalEccErrors", device, _UNCORRECTED, _VOLATILE)

    def _used_memory(self, device: Any) -> int | None:
        memory = _MemoryV2(version=ctypes.sizeof(_MemoryV2) | 2 << 24)
        if self._call("nvmlDeviceGetMemoryInfo_v2", device, ctypes.byref(memory)):
            return int(memory.used)
        total_free_used = (ctypes.c_ulonglong * 3)()
        known = self._call("nvmlDeviceGetMemoryInfo", device, total_free_used)
        return int(total_free_used[2]) if known else None

    def _remapped_rows(self, device: Any) -> tuple[int | None, bool | None, bool | None]:
        answers = [ctypes.c_uint() for _ in ("corrected", "uncorrected", "pending", "failed")]
        if not self._call("nvmlDeviceGetRemappedRows", device, *map(ctypes.byref, answers)):
            return None, None, None
        return answers[1].value, bool(answers[2].value), bool(answers[3].value)

    def _recovery_action(self, device: Any) -> int | None:
        field = _FieldValue(field=_RECOVERY_ACTION_FIELD)
        known = self._call("nvmlDeviceGetFieldValues", device, 1, ctypes.byref(field))
        return int(field.value) if known and not field.status else None


def work(order: dict[str, Any], send: Send) -> None:
    nvml = Nvml()
    devices = [device for device in map(nvml.device, order["uuids"]) if device is not None]
    time.sleep(order["interval"] / 2)  # NVML's figure is of the last second, which was the gate's
    while devices:
        send({"gpus": [nvml.use(device) for device in devices]})
        time.sleep(order["interval"])
