"""What a job uses, read from its source and from the local modules that it imports."""

from __future__ import annotations

import os
import re
import sys
from typing import Iterator

from ..facts import Needs
from ..rules import usage
from ..tables import packages
from .files import read_text
from .sources import Chance, Import, JobSource

_FEATURES = {
    "convolution": r"[cC]onv(Transpose|_transpose)?[123]d|nn\.(LSTM|GRU|RNN)",
    "attention": r"scaled_dot_product_attention|MultiheadAttention|nn\.Transformer",
    "fp16": r"\bfloat16|\.half\b|autocast",
    "bf16": r"bfloat16",
    "nvrtc": r"torch\.jit\.|[.]prod\(|torch\.special\.|complex(64|128)|nvrtc",
    "triton": r"torch\.compile\b|(import|from) triton",
    "own_loading": r"\bCDLL\(|LoadLibrary\(|LD_LIBRARY_PATH|LD_PRELOAD",
    "sets_variables": r"environ(\[.*\] *=[^=]|\.(setdefault|update|pop))|putenv",
    "preload_dlls": r"preload_dlls",
    "backward": r"\.backward\(|autograd\.grad|\bTrainer\b|\.fit\(",
    "multi_gpu": r"torch\.distributed|DataParallel|cuda:[1-9]|device_map",
    "peer_copy": r"\bDataParallel|cuda[:(][1-9]|device_map\W+(auto|balanced|sequential)",
}
_BUILT_ON_TORCH = re.compile(
    "torch|transformers|diffusers|lightning|accelerate|timm|peft|trl|ultralytics|whisper|fastai"
)
_PREPARES_DATA = re.compile(
    r"torch(\.utils\.(data|tensorboard).*)?|torch(vision|audio)(\.(datasets|transforms|io).*)?"
    r"|transformers\.(\w*(Tokenizer|Config|Processor|FeatureExtractor)\w*|(Flax|TF)\w+)"
)
_COMPUTES_WITH_TORCH = re.compile(
    r"\btorch\.(nn|optim|cuda\.(?!is_available|device_count)|compile|autocast|device|load|jit|hub)"
    r"|\btorch\.(set_default_(device|tensor_type)|accelerator|amp)"
    r"|\.(cuda|to)\(|torch\.\w+\(.*device *=|torchvision\.models"
)
_SETS_KERAS_BACKEND = re.compile(r"""KERAS_BACKEND["']\]? *[=,] *(?:["'](\w+))?""")
_PREPARES_IMPORTS = re.compile(
    r"sys\.(path|modules|meta_path)|addsitedir|\bpip\b|setup_root|autoroot|\bexecv|os\.system"
)
_COMMENT = re.compile(r"(?m)(^|[ \t])#.*")
_USE_NO_GPU_UNASKED = {"torch", "numpy", "tqdm", "yaml", "pandas", "matplotlib", "__future__"}
_START_OTHER_CODE = {"subprocess", "runpy", "importlib"}


def needs_of(source: JobSource, *, has_tool: bool = False) -> Needs:
    foreign = [each for each in source.imports if not each.is_local]
    likely = [each for each in source.imports if each.chance >= Chance.LIKELY]
    text = _COMMENT.sub("", "\n".join(source.texts.values()))
    features = {name for name, words in _FEATURES.items() if re.search(words, text)}
    if _computes_with_torch(foreign, text):
        features.add("torch")
    imported = {each.name.lower() for each in likely}
    if "keras" in imported and (backend := _keras_backend(text)):
        imported.add(backend)
        features.update({"torch"} & {backend})
    mentioned = {each.name for each in foreign}
    of_others = (each for each in likely if not (each.is_local or is_standard(each.name)))
    needs = Needs(
        packages=frozenset(imported),
        features=frozenset(features),
        opaque=has_tool or not source.is_whole or not all(map(_is_transparent, mentioned)),
        imports=tuple(dict.fromkeys(each.dotted for each in of_others if each.dotted)),
        devices=dict(_devices_chosen(text)),
        sure_imports=frozenset(each.dotted for each in foreign if each.chance is Chance.SURE)
        if not prepares_its_imports(source)
        else frozenset(),
    )
    return usage.with_known_packages(needs)


def prepares_its_imports(source: JobSource) -> bool:
    """Whether a job may change its path or its packages, so that no failed import is sure."""
    return any(_PREPARES_IMPORTS.search(line) for _, _, line, _ in source.lines(Chance.MAYBE))


def is_built_on_torch(module: str) -> bool:
    known = packages.named(module)
    return "torch" in known.uses or bool(_BUILT_ON_TORCH.search(module) and not known.uses)


def may_compute(dotted: str) -> bool:
    """Whether an import might give torch work for the GPU, if it leads to torch at all."""
    return not (packages.is_known(dotted.partition(".")[0]) or _PREPARES_DATA.fullmatch(dotted))


def is_standard(name: str) -> bool:
    standard = os.path.join(os.path.dirname(os.__file__), name)
    return (
        name in (*sys.builtin_module_names, *getattr(sys, "stdlib_module_names", ("math",)))
        or os.path.exists(f"{standard}.py")
        or os.path.isdir(standard)
    )


def _computes_with_torch(imports: list[Import], text: str) -> bool:
    """Whether the job does more with torch than to load and prepare its data."""
    names = [
        imported.dotted or imported.name for imported in imports if is_built_on_torch(imported.name)
    ]
    is_all_data = all(map(_PREPARES_DATA.fullmatch, names))
    return bool(names) and (not is_all_data or bool(_COMPUTES_WITH_TORCH.search(text)))


def _devices_chosen(text: str) -> Iterator[tuple[str, str]]:
    text += f" JAX_PLATFORMS={os.environ.get('JAX_PLATFORMS')}"
    for known in packages.known():
        if known.asks_for_gpu and re.search(known.asks_for_gpu, text):
            yield known.name, "gpu"
        elif known.asks_for_cpu and re.search(known.asks_for_cpu, text):
            yield known.name, "cpu"


def _keras_backend(text: str) -> str | None:
    """Return the framework that Keras will use, or None if the job works that out as it runs."""
    if in_source := _SETS_KERAS_BACKEND.search(text):
        return in_source[1]
    settings = read_text(os.path.expanduser("~/.keras/keras.json"))
    in_settings = re.search(r'"backend": *"(\w+)', settings)
    return os.environ.get("KERAS_BACKEND") or (in_settings[1] if in_settings else "tensorflow")


def _is_transparent(name: str) -> bool:
    return name not in _START_OTHER_CODE and (name in _USE_NO_GPU_UNASKED or is_standard(name))
