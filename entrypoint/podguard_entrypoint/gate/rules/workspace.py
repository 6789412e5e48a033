"""Warnings about disks, memory and launch settings. None of them stops a job."""

from __future__ import annotations

from typing import Iterator

from ..facts import GIB, Needs, Place, Workspace
from ..report import Finding

_HUGGING_FACE = {"transformers", "diffusers", "datasets", "huggingface_hub", "peft", "vllm", "timm"}
_LITTLE_SPACE = 2 * GIB
_LITTLE_SPACE_FOR_MODELS = 10 * GIB
_LITTLE_SHARED_MEMORY = 256 << 20


def judge_workspace(
    workspace: Workspace, needs: Needs, gpus: int, *, rented: bool
) -> Iterator[Finding]:
    outputs, cache = workspace.outputs, workspace.cache
    downloads = bool(needs.packages & _HUGGING_FACE)
    if rented and outputs.ephemeral:
        yield _warning(
            f"The working directory, {outputs.path}, is on a disk that dies with the pod.",
            "Write results to the volume, usually /workspace.",
        )
    if rented and cache.ephemeral and (downloads or needs.opaque):
        yield _warning(
            f"The Hugging Face cache, {cache.path}, is on a disk that dies with the pod.",
            "Set HF_HOME to a folder on the volume, such as /workspace/huggingface.",
        )
    yield from _judge_space(outputs, _LITTLE_SPACE)
    if downloads:
        yield from _judge_space(cache, _LITTLE_SPACE_FOR_MODELS)
    if workspace.shared_memory and workspace.shared_memory < _LITTLE_SHARED_MEMORY:
        yield _warning(
            f"/dev/shm holds only {workspace.shared_memory >> 20} MiB, so DataLoader workers and "
            "NCCL may die with a bus error.",
            "Start the container with --shm-size=8g or --ipc=host, or use num_workers=0.",
        )
    if (
        workspace.memory
        and workspace.memory_limit
        and workspace.memory_limit < workspace.memory / 2
    ):
        yield Finding(
            "workspace",
            "pass",
            f"The job may use {workspace.memory_limit / GIB:.0f} GiB of RAM, although programs "
            f"will see the host's {workspace.memory / GIB:.0f} GiB.",
        )
    if workspace.accelerate and 0 < gpus < workspace.accelerate[1]:
        path, processes = workspace.accelerate
        yield _warning(
            f"{path} starts {processes} processes, but there are only {gpus} GPUs.",
            f"Set num_processes to {gpus}, or pass --num_processes {gpus} to accelerate launch.",
        )


def _judge_space(place: Place, enough: int) -> Iterator[Finding]:
    fix = "Free some space, or use a larger disk or volume."
    if place.write_error:
        yield _warning(f"A trial write to {place.path} failed: {place.write_error}.", fix)
    elif place.free is not None and place.free < enough:
        yield _warning(f"{place.path} has only {place.free / GIB:.1f} GiB free.", fix)


def _warning(message: str, fix: str) -> Finding:
    return Finding("workspace", "warn", message, fix, "config")
