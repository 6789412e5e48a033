"""Computes on the CPU what is asked of `cuda`, and fails where the real card would."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode

from . import faults, gauges, scale
from .torch_cuda import Current

_MOVES = {"to", "cuda", "cpu", "copy_", "empty", "tensor", "as_tensor", "__get__", "__set__"}
_PASSED_THROUGH = {"_parse_to", "device", "untyped_storage", "_has_compatible_shallow_copy_type"}
_ROUNDED_TO_TF32 = {"conv1d", "conv2d", "conv3d"}
_KERNELS_BEFORE_ECC_ERROR = 20
_CONTEXT_BYTES = 300 << 20


class OnTheCpu(TorchFunctionMode):  # type: ignore[misc]
    """A tensor is on the card if its storage carries a mark, which its views then share."""

    launched = 0

    def __init__(self, card: dict[str, Any]) -> None:
        super().__init__()
        self._card = card
        self._has_image = any(_serves(target, card["sm"]) for target in card["targets"])

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _PASSED_THROUGH:
            return func(*_with_cuda_for_a_number(args), **_with_cuda_for_the_device(kwargs))
        index = next(
            (i for i in map(_index, _tensors([args, kwargs.values()])) if i is not None), None
        )
        if (
            name == "__get__"
            and index is not None
            and func.__self__.__name__ in ("device", "is_cuda")
        ):
            return torch.device("cuda", index) if func.__self__.__name__ == "device" else True
        if name in ("to", "cuda", "cpu", "pin_memory") and isinstance(args[0], torch.Tensor):
            return self._move(name, args[0], args[1:], kwargs)
        if kwargs.get("device") is not None:
            index = self._ordinal(kwargs["device"])
            kwargs["device"] = kwargs["device"] if index is None else "cpu"
        kwargs.pop("pin_memory", None)
        if name == "copy_" and index is not None:
            is_within = None not in map(_index, args[:2])
            moved = args[0].nbytes * (1 + is_within)
            scale.spend(self._card, "gb_per_s" if is_within else "host_gb_per_s", moved, index)
        if index is None or name in ("copy_", "__set__", "__setitem__"):
            return func(*args, **kwargs)
        if name in _ROUNDED_TO_TF32 and self._card["sm"] >= 80:
            args = (*map(_tf32, args[:2]), *args[2:])
        if name == "addmm_":
            scale.spend(self._card, "tflops", 2 * args[0].numel() * args[1].shape[1], index)
        faults.before_kernel(self._card, name, args, index)
        return self._launch(name, func(*args, **kwargs), index)

    def _launch(self, name: str, result: Any, index: int) -> Any:
        outputs = list(_tensors([result]))
        if outputs and name not in _MOVES:
            self._before_kernel()
        for tensor in outputs:
            _mark(tensor, index)
            faults.spoil(self._card, name, tensor)
        return result

    def _before_kernel(self) -> None:
        OnTheCpu.launched += 1
        gauges.note_kernel()
        if OnTheCpu.launched == 1:
            time.sleep(self._card.get("first_kernel_seconds", 0))
        if not self._has_image:
            raise RuntimeError(
                "CUDA error: no kernel image is available for execution on the device"
            )
        is_job = sys.argv[0].endswith(".py") and OnTheCpu.launched > _KERNELS_BEFORE_ECC_ERROR
        if self._card["fault"] == "ecc" or (self._card["fault"] == "ecc-in-job" and is_job):
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if self._card["fault"] == "breaks-in-job" and is_job:
            open(self._card["broken_mark"], "w").close()
            raise RuntimeError("CUDA error: unknown error")

    def _move(self, name: str, tensor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = index = _index(tensor)
        moved = tensor
        if name == "cpu":
            index = None
        elif name == "cuda":
            device = args[0] if args else kwargs.get("device")
            index = self._ordinal("cuda" if device is None else device)
        elif name == "to":
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            args = _with_cuda_for_a_number(args)
            device, dtype, *_ = torch._C._nn._parse_to(*args, **_with_cuda_for_the_device(options))
            like = args[0] if args and isinstance(args[0], torch.Tensor) else None
            index = _index(like) if like is not None else self._ordinal(device) if device else index
            moved = tensor.to(dtype or tensor.dtype, copy=kwargs.get("copy", False))
        if moved is tensor and index != before:
            moved = tensor.clone()
        if index is not None:
            _mark(moved, index)
        if self._card["fault"] == "broken-p2p" and None not in (before, index) and before != index:
            moved.zero_()
        return moved

    def _ordinal(self, device: Any) -> int | None:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if parsed.type != "cuda":
            return None
        index = Current.index if parsed.index is None else parsed.index
        if index >= self._card["visible"]:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return int(index)


def _with_cuda_for_a_number(args: Any) -> Any:
    """Spell out a device that is given as a number.

    A CPU build of torch cannot tell which kind of device a bare number means.
    """
    return (f"cuda:{args[0]}", *args[1:]) if args and type(args[0]) is int else args


def _with_cuda_for_the_device(options: dict[str, Any]) -> dict[str, Any]:
    device = options.get("device")
    return {**options, "device": f"cuda:{device}"} if type(device) is int else options


def _serves(target: str, sm: int) -> bool:
    kind, _, rest = target.partition("_")
    number = int(rest.rstrip("af"))
    if rest.endswith("a"):
        return number == sm
    return number <= sm and (number // 10 == sm // 10 or (kind == "compute" and rest.isdigit()))


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple, type({}.values()))):
            yield from _tensors(value)


def _index(tensor: Any) -> int | None:
    with contextlib.suppress(RuntimeError, NotImplementedError):  # a sparse tensor has no storage
        index: int | None = getattr(tensor.untyped_storage(), "simcard_index", None)
        return index
    return None


def _mark(tensor: Any, index: int) -> None:
    with contextlib.suppress(RuntimeError, NotImplementedError):
        storage = tensor.untyped_storage()
        if not hasattr(storage, "simcard_share"):
            storage.simcard_share = _Share(storage.nbytes())
        storage.simcard_index = index


class _Share:
    """A storage's part of the card's memory. Like torch's allocator, the card shows the peak."""

    total = peak = 0

    def __init__(self, count: int) -> None:
        self._count = count
        _Share.total += count
        if _Share.total > _Share.peak:
            _Share.peak = _Share.total
            gauges.note_gpu_memory(_Share.peak + _CONTEXT_BYTES)

    def __del__(self) -> None:
        type(self).total -= self._count


def _tf32(tensor: Any) -> Any:
    """Keep ten bits of the mantissa, and let the gradient pass as if nothing were lost."""
    if tensor.dtype != torch.float32:
        return tensor
    plain = tensor.detach().contiguous()
    return tensor + (((plain.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) - plain)
