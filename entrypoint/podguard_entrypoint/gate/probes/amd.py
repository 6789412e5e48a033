"""AMD GPUs, from the kernel driver's files. No ROCm tool is needed."""

from __future__ import annotations

import os
import sys
from typing import Mapping

from ..facts import Gpu, Health
from .files import entries, read_number, read_text


def find_gpus(env: Mapping[str, str], root: str = "/") -> tuple[Gpu, ...]:
    """Return the GPUs that this process may open, as the `*_VISIBLE_DEVICES` variables select."""
    nodes = os.path.join(root, "sys/class/kfd/kfd/topology/nodes")
    if not os.access(os.path.join(root, "dev/kfd"), os.R_OK | os.W_OK):
        return ()
    numbered = sorted((entry.path for entry in entries(nodes)), key=lambda path: (len(path), path))
    gpus = [gpu for gpu in (_describe(node, root) for node in numbered) if gpu]
    gpus = _select(gpus, env.get("ROCR_VISIBLE_DEVICES"))
    return tuple(_select(gpus, env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))))


def is_out_of_sight() -> bool:
    """Whether the machine is one on which an AMD GPU has no such files."""
    return sys.platform == "win32" or os.path.exists("/dev/dxg")


def _describe(node: str, root: str) -> Gpu | None:
    rows = (line.split() for line in read_text(os.path.join(node, "properties")).splitlines())
    values = {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdigit()}
    version = values.get("gfx_target_version", 0)
    render = f"renderD{values.get('drm_render_minor')}"
    # A container sees every node of its host, but can open only those passed into it.
    if not version or not os.access(os.path.join(root, "dev/dri", render), os.R_OK | os.W_OK):
        return None
    arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    device = os.path.join(root, "sys/class/drm", render, "device")
    return Gpu(
        name=read_text(os.path.join(device, "product_name")).strip() or arch,
        arch=arch,
        uuid=f"GPU-{values['unique_id']:016x}" if values.get("unique_id") else "",
        memory=read_number(os.path.join(device, "mem_info_vram_total")),
        health=Health(used_memory=read_number(os.path.join(device, "mem_info_vram_used"))),
    )


def _select(gpus: list[Gpu], selection: str | None) -> list[Gpu]:
    if selection is None:
        return gpus
    known = {key: gpu for i, gpu in enumerate(gpus) for key in (str(i), gpu.uuid) if key}
    return [known[key.strip()] for key in selection.split(",") if key.strip() in known]
