"""The child process that tests GPUs through the driver alone, where torch is absent or too slow."""

from __future__ import annotations

import ctypes
from typing import Any

from ...child import Send
from ..probes.libcuda import Libcuda
from .steps import Step, WrongResultError, perform

THREADS = 256
# Each thread turns its value x into 3 * x + its index.
PTX = """\
.version 6.0
.target {target}
.address_size 64
.visible .entry probe(.param .u64 values)
{{
    .reg .u32 %index, %value;
    .reg .u64 %address, %offset;
    ld.param.u64 %address, [values];
    cvta.to.global.u64 %address, %address;
    mov.u32 %index, %tid.x;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %address, %address, %offset;
    ld.global.u32 %value, [%address];
    mad.lo.u32 %value, %value, 3, %index;
    st.global.u32 [%address], %value;
    ret;
}}
"""


def work(steps: list[list[Any]], send: Send) -> None:
    perform(steps, _run, send)


def _run(step: Step) -> None:
    cuda = Libcuda()
    cuda.call("cuInit", 0)
    device = cuda.device(step.gpu)
    cuda.call("cuCtxSetCurrent", cuda.get("cuDevicePrimaryCtxRetain", ctypes.c_void_p, device))
    source = PTX.format(target="sm_50" if cuda.capability(device) >= (5, 0) else "sm_30")
    module = cuda.get("cuModuleLoadData", ctypes.c_void_p, source.encode())
    kernel = cuda.get("cuModuleGetFunction", ctypes.c_void_p, module, b"probe")

    values = (ctypes.c_uint * THREADS)(*range(7, 7 + THREADS))
    expected = [3 * value + index for index, value in enumerate(values)]
    size = ctypes.c_size_t(ctypes.sizeof(values))
    memory = cuda.get("cuMemAlloc_v2", ctypes.c_uint64, size)
    cuda.call("cuMemcpyHtoD_v2", memory, values, size)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    cuda.call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, arguments, None)
    cuda.call("cuCtxSynchronize")
    cuda.call("cuMemcpyDtoH_v2", values, memory, size)

    wrong = sum(got != want for got, want in zip(values, expected))
    if wrong:
        raise WrongResultError(f"{wrong} of {THREADS} values differ from the CPU's")
