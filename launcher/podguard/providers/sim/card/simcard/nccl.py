"""Lets Gloo stand in for NCCL, since the tensors are really on the CPU, and fail as NCCL does."""

from __future__ import annotations

import mmap
import os
import sys
import time
from typing import Any

from . import gauges, scale

_UNHANDLED = (
    "NCCL error in: NCCLUtils.cpp:93, unhandled cuda error (run with NCCL_DEBUG=INFO for details)"
)


def patch(torch: Any, card: dict[str, Any]) -> None:
    groups, parallel = torch.distributed, torch.nn.parallel
    if not groups.is_available():
        return
    add = groups.all_reduce
    join, wrap = groups.init_process_group, parallel.DistributedDataParallel.__init__

    def join_on_the_cpu(backend: Any = None, *arguments: Any, **options: Any) -> None:
        options.pop("device_id", None)
        join("gloo", *arguments, **options)

    def add_on_the_cpu(tensor: Any, *arguments: Any, **options: Any) -> Any:
        _connect(card)
        if (count := groups.get_world_size()) > card["visible"]:
            _log("NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0")
        scale.spend(card, "link_gb_per_s", tensor.nbytes * 2 * (count - 1) / count)
        return add(tensor, *arguments, **options)

    def wait_on_the_cpu(*arguments: Any, **options: Any) -> Any:
        return groups.distributed_c10d.barrier(*arguments, **{**options, "device_ids": None})

    def wrap_on_the_cpu(self: Any, module: Any, *_: Any, **options: Any) -> None:
        wrap(self, module, **{**options, "device_ids": None, "output_device": None})

    groups.init_process_group = groups.distributed_c10d.init_process_group = join_on_the_cpu
    groups.is_nccl_available = lambda: True
    groups.all_reduce, groups.barrier = add_on_the_cpu, wait_on_the_cpu
    parallel.DistributedDataParallel.__init__ = wrap_on_the_cpu

    def forward_whole(self: Any, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    parallel.DataParallel.forward = forward_whole


def _connect(card: dict[str, Any]) -> None:
    fault, has_peers = card["fault"], os.environ.get("NCCL_P2P_DISABLE") != "1"
    is_job = sys.argv[0].endswith(".py")
    while (fault in ("nccl-hang", "broken-p2p") and has_peers) or (fault == "spins" and is_job):
        gauges.note_spin()
    compiled = time.monotonic() + card.pop("nccl_compile_seconds", 0)
    while time.monotonic() < compiled:
        mmap.mmap(-1, 1 << 20).write(bytes(1 << 20))
        time.sleep(0.01)
    if fault == "broken-links" or (fault == "broken-nvls" and os.getenv("NCCL_NVLS_ENABLE") != "0"):
        _log("transport/nvls.cc:254 NCCL WARN Cuda failure 401 'the operation cannot be performed'")
        raise RuntimeError(_UNHANDLED)
    if card.get("has_little_shm") and not has_peers and os.getenv("NCCL_SHM_DISABLE") != "1":
        raise RuntimeError("NCCL error: Error while creating shared memory segment /dev/shm/nccl-0")
    if card["visible"] > 1:
        way = "P2P/CUMEM" if has_peers else "SHM/direct"
        _log(f"NCCL INFO Channel 00/0 : 0[0] -> 1[1] via {way}")


def _log(line: str) -> None:
    if path := os.environ.get("NCCL_DEBUG_FILE"):
        with open(path, "a") as log:
            print(f"pod:{os.getpid()} [0] {line}", file=log)
