"""Puts the simulated card under GPU software other than torch.

A build with GPU code is told that it has a GPU, and computes on its CPU back end. A build for the
CPU is left as it is, and falls back as it would on a real pod.
"""

from __future__ import annotations

import glob
import os
import sys
from functools import partial
from typing import Any, Callable

from . import settings
from .limits import NotSimulatedError


def patch(module: Any) -> None:
    if settings()["visible"]:
        _PATCHES[module.__name__](module)


def _jax(jax: Any) -> None:
    plugins = (glob.glob(f"{glob.escape(folder)}/jax_plugins/xla_cuda*") for folder in sys.path)
    if (
        any(plugins)
        and hasattr(jax, "default_backend")
        and os.environ.get("JAX_PLATFORMS") != "cpu"
    ):
        jax.config.update("jax_platforms", "cpu")
        jax._src.xla_bridge.discover_pjrt_plugins = lambda: None
        devices = jax.devices
        jax.devices = lambda backend=None: devices()
        jax.default_backend = lambda: "gpu"


def _tensorflow(tf: Any) -> None:
    if not (hasattr(tf, "test") and tf.test.is_built_with_cuda()):
        return
    names = (f"/physical_device:GPU:{n}" for n in range(settings()["visible"]))
    gpus, real = (
        [tf.config.PhysicalDevice(n, "GPU") for n in names],
        tf.config.list_physical_devices,
    )

    def list_devices(device_type: str | None = None) -> Any:
        return real(device_type) + (gpus if device_type in (None, "GPU") else [])

    tf.config.list_physical_devices = tf.config.experimental.list_physical_devices = list_devices
    tf.config.experimental.set_memory_growth = lambda *_, **__: None


def _onnxruntime(ort: Any) -> None:
    cuda = "CUDAExecutionProvider"
    if not hasattr(ort, "InferenceSession") or cuda not in ort.get_available_providers():
        return

    class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
        def __init__(
            self, model: Any, sess_options: Any = None, providers: Any = None, **_: Any
        ) -> None:
            self._claimed = [cuda] if cuda in str(providers) else []
            super().__init__(model, sess_options, ["CPUExecutionProvider"])

        def get_providers(self) -> list[str]:
            return [*self._claimed, *super().get_providers()]

    ort.InferenceSession = InferenceSession


def _ctranslate2(ct2: Any) -> None:
    def on_the_cpu(model: Any) -> Any:
        def load(path: Any, *_: Any, **options: Any) -> Any:
            return model(path, **{**options, "device": "cpu", "compute_type": "float32"})

        return load

    if hasattr(ct2, "get_cuda_device_count"):
        ct2.get_cuda_device_count = lambda: settings()["visible"]
        for name in ("Encoder", "Generator", "Translator"):
            setattr(ct2, name, on_the_cpu(getattr(ct2, name)))
        ct2.models.Whisper = on_the_cpu(ct2.models.Whisper)


def _cupy(cupy: Any) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotSimulatedError("CuPy, which has no back end for the CPU")

    cupy.array = cupy.asarray = refuse


def _use_torchs_attention(name: str, module: Any) -> None:
    if hasattr(module, name):
        setattr(module, name, _attend)


def _attend(query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Any:
    is_causal = options.pop("causal", False)
    if any(each not in (None, 0, False) for each in (*more, *options.values())):
        raise NotSimulatedError("this form of fused attention")
    attend = sys.modules["torch"].nn.functional.scaled_dot_product_attention
    return attend(*(t.transpose(1, 2) for t in (query, key, value)), is_causal=is_causal).transpose(
        1, 2
    )


_PATCHES: dict[str, Callable[[Any], None]] = {
    "jax": _jax,
    "tensorflow": _tensorflow,
    "onnxruntime": _onnxruntime,
    "ctranslate2": _ctranslate2,
    "cupy": _cupy,
    "xformers.ops": partial(_use_torchs_attention, "memory_efficient_attention"),
    "flash_attn": partial(_use_torchs_attention, "flash_attn_func"),
}
