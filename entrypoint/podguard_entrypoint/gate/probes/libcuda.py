"""The CUDA driver API through ctypes. Use it in a child process only."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

NOT_SUPPORTED = 801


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

    def capability(self, device: Any) -> tuple[int, int]:
        major, minor = (self.get("cuDeviceGetAttribute", ctypes.c_int, n, device) for n in (75, 76))
        return major.value, minor.value
