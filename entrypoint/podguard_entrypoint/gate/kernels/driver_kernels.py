"""The worker that tests a GPU through the driver alone, where torch is absent or too slow."""

from __future__ import annotations

import ctypes
import operator
import random
from functools import lru_cache
from typing import Any, Callable, NamedTuple

from ...child import Send
from ..probes.libcuda import OUT_OF_MEMORY, CudaError, Libcuda
from . import ptx
from .load import Load
from .steps import Setting, Step, WrongResultError, perform

_IS_INTEGRATED = 18
_THREADS = ptx.TILE**2


def work(setting: list[Any], send: Send) -> None:
    card_at = lru_cache(maxsize=None)(DriverCard)

    def run(step: Step) -> Any:
        card = card_at(step.gpu)
        if step.name == "ptx":
            return card.probe()
        try:
            return getattr(Load(card, is_shared=Setting(*setting).is_shared), step.name)()
        finally:
            card.free_blocks()

    perform(run, send)


class _Block(NamedTuple):
    address: Any
    size: int
    is_on_the_host: bool = False


class DriverCard:
    def __init__(self, index: int) -> None:
        cuda = self._cuda = Libcuda()
        cuda.call("cuInit", 0)
        device = cuda.device(index)
        cuda.enter(device)
        source = ptx.source("sm_50" if cuda.capability(device) >= (5, 0) else "sm_30")
        self._module = cuda.get("cuModuleLoadData", ctypes.c_void_p, source.encode())
        attribute = cuda.get("cuDeviceGetAttribute", ctypes.c_int, _IS_INTEGRATED, device)
        self.has_own_memory = not attribute.value
        self._blocks: list[_Block] = []
        self._flag = cuda.allocate(4)
        self._write(self._flag, ctypes.c_uint(0))

    def probe(self) -> None:
        values = (ctypes.c_uint * _THREADS)(*range(7, 7 + _THREADS))
        expected = [3 * value + index for index, value in enumerate(values)]
        address = self._uploaded(values)
        self._launch("probe", 1, address)
        self._read(values, address)
        if wrong := sum(got != want for got, want in zip(values, expected)):
            raise WrongResultError(f"{wrong} of {_THREADS} values differ from the CPU's")

    def free_memory(self) -> int:
        total = ctypes.c_size_t()
        return int(self._cuda.get("cuMemGetInfo_v2", ctypes.c_size_t, ctypes.byref(total)).value)

    def synchronize(self) -> None:
        self._cuda.call("cuCtxSynchronize")

    def has_differed(self) -> bool:
        flag = ctypes.c_uint()
        self._read(flag, self._flag)
        self._write(self._flag, ctypes.c_uint(0))
        return flag.value != 0

    def matmul(self, side: int) -> tuple[Callable[[int], None], float]:
        """Multiply in fp32, with every tile alike. So plain a kernel needs a smaller side."""
        side, tile, chance = side // 4, ptx.TILE, random.Random(0)
        a, b = (chance.choices(range(-2, 3), k=side * tile) for _ in "ab")
        pairs = ((a[row::tile], b[column::tile]) for row in range(tile) for column in range(tile))
        expected = [sum(map(operator.mul, *pair)) for pair in pairs]
        tables = [self._uploaded((ctypes.c_float * len(each))(*each)) for each in (a, b, expected)]
        tiles = max(side // tile, 1) ** 2

        def multiply(count: int) -> None:
            for _ in range(count):
                self._launch("matmul", tiles, *tables, ctypes.c_uint(side), self._flag)

        return multiply, 0

    def allocate(self, size: int) -> _Block:
        try:
            self._blocks.append(_Block(self._cuda.allocate(size), size))
        except CudaError as error:
            raise MemoryError(str(error)) if error.code == OUT_OF_MEMORY else error from None
        return self._blocks[-1]

    def allocate_on_the_host(self, size: int) -> _Block:
        address = self._cuda.get("cuMemAllocHost_v2", ctypes.c_void_p, ctypes.c_size_t(size))
        return _Block(address, size, is_on_the_host=True)

    def free_blocks(self) -> None:
        while self._blocks:
            self._cuda.call("cuMemFree_v2", self._blocks.pop().address)

    def fill(self, block: _Block, seed: int) -> None:
        self._launch("fill", block.size // 4 // _THREADS, block.address, ctypes.c_int(seed))

    def compare(self, block: _Block, seed: int) -> None:
        groups = block.size // 4 // _THREADS
        self._launch("compare", groups, block.address, ctypes.c_int(seed), self._flag)

    def copy(self, target: _Block, source: _Block) -> None:
        way = "to".join("H" if each.is_on_the_host else "D" for each in (source, target))
        size = ctypes.c_size_t(source.size)
        self._cuda.call(f"cuMemcpy{way}_v2", target.address, source.address, size)

    def _launch(self, name: str, groups: int, *arguments: Any) -> None:
        cuda = self._cuda
        kernel = cuda.get("cuModuleGetFunction", ctypes.c_void_p, self._module, name.encode())
        places = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        cuda.call("cuLaunchKernel", kernel, groups, 1, 1, _THREADS, 1, 1, 0, None, places, None)

    def _uploaded(self, values: Any) -> Any:
        address = self.allocate(ctypes.sizeof(values)).address
        self._write(address, values)
        return address

    def _write(self, address: Any, values: Any) -> None:
        size = ctypes.c_size_t(ctypes.sizeof(values))
        self._cuda.call("cuMemcpyHtoD_v2", address, ctypes.byref(values), size)

    def _read(self, values: Any, address: Any) -> None:
        self.synchronize()
        size = ctypes.c_size_t(ctypes.sizeof(values))
        self._cuda.call("cuMemcpyDtoH_v2", ctypes.byref(values), address, size)
