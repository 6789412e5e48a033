"""A simulated NVIDIA card, as the SIMCARD variable describes it.

It answers for libcuda and NVML, and makes a real PyTorch compute on the CPU what it is asked to
compute on `cuda`. It imports nothing of podguard's, and patches a module only once it is imported.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATCHES = {"ctypes": "driver", "socket": "network", "subprocess": "children", "torch": "pytorch"}
_PATCHES.update({"ssl": "network", "importlib.metadata": "claims"})
_PATCHES["podguard_entrypoint.gate.kernels.load"] = "scale"
_PATCHES.update(
    dict.fromkeys(
        ("jax", "tensorflow", "onnxruntime", "ctranslate2", "cupy", "xformers.ops", "flash_attn"),
        "frameworks",
    )
)


def settings() -> dict[str, Any]:
    import json

    card: dict[str, Any] = json.loads(os.environ["SIMCARD"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    named = range(card["count"]) if visible is None else filter(str.isdigit, visible.split(","))
    shown = [int(number) for number in named if int(number) < card["count"]]
    if card.get("fault") == "breaks-in-job" and os.path.exists(card["broken_mark"]):
        card["fault"] = "unknown-error"
    return {"fault": "", "machine": 1, **card, "visible": len(shown), "numbers": shown}


def install() -> None:
    is_installed = any(isinstance(finder, _PatchAfterImport) for finder in sys.meta_path)
    if "SIMCARD" in os.environ and not is_installed:
        sys.meta_path.insert(0, _PatchAfterImport())
        for name in _PATCHES.keys() & sys.modules.keys():
            _patch(name)
        from . import limits

        limits.explain_at_exit()
        limits.explain_failed_imports()
        if '"no_chmod": "' in os.environ["SIMCARD"]:
            limits.refuse_chmod(settings()["no_chmod"])


def install_in_image(prefix: str) -> None:
    """Install the card in one of an image's own Pythons, which are really virtual environments."""
    install()
    is_image_python = os.path.realpath(sys.prefix) == os.path.realpath(prefix)  # not one over it
    if is_image_python and "get_interpreter_info" in "".join(getattr(sys, "orig_argv", ())):
        sys.base_prefix = sys.prefix  # uv is asking, and looks for a system's Python


def _patch(name: str) -> None:
    importlib.import_module(f"simcard.{_PATCHES[name]}").patch(sys.modules[name])


class _PatchAfterImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "podguard_entrypoint":
            importlib.import_module("simcard.host").install()
        spec: Any = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec and spec.origin:
            import copy

            # A zip file's loader serves all its modules, and before Python 3.10 lacks these two.
            spec.loader = loader = copy.copy(spec.loader)

            def execute_and_patch(module: Any) -> None:
                exec(loader.get_code(name), vars(module))
                _patch(name)

            loader.create_module, loader.exec_module = lambda _: None, execute_and_patch
        return spec
