"""The CUDA driver API through ctypes. Use it in a child process only."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

OUT_OF_MEMORY, NOT_SUPPORTED = 2, 801


class CudaError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with CUDA error {code}")
        self.code = code


class Libcuda:
    """Raises OSError if the machine has no NVIDIA driver."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, name, None)
        code = function(*arguments) if function else NOT_SUPPORTED
        if code:
            raise CudaError(name, code)

    def get(self, name: str, kind: Any, *arguments: Any) -> Any:
        """Call a function whose first argument receives the answer."""
        answer = kind()
        self.call(name, ctypes.byref(answer), *arguments)
        return answer

    def device(self, index: int) -> Any:
        return self.get("cuDeviceGet", ctypes.c_int, index)

    def enter(self, device: Any) -> None:
        """Make a GPU the one that later calls work on."""
        self.call("cuCtxSetCurrent", self.get("cuDevicePrimaryCtxRetain", ctypes.c_void_p, device))

    def allocate(self, size: int) -> Any:
        return self.get("cuMemAlloc_v2", ctypes.c_uint64, ctypes.c_size_t(size))

    def capability(self, device: Any) -> tuple[int, int]:
        major, minor = (self.get("cuDeviceGetAttribute", ctypes.c_int, n, device) for n in (75, 76))
        return major.value, minor.value
