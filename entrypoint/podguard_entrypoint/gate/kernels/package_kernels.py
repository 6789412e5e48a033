"""The worker that imports the job's GPU packages, and runs an operation through each.

They share one process, as in the job, since one package may load the libraries that another needs.
"""

from __future__ import annotations

import os
import re
import tempfile
from importlib import import_module
from typing import Any, Callable

from ...child import Send
from .steps import AbsentError, FellBackError, Step, WrongResultError, perform
from .torch_kernels import TorchKernels

# JAX and TensorFlow would each take most of the GPU's memory.
_MODEST = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_ONNX_PROVIDERS = ("CUDAExecutionProvider", "ROCMExecutionProvider", "MIGraphXExecutionProvider")
_WIDTH = 16
_SHAPES = {
    r"self_attention/linear_0/weight": (3 * _WIDTH, _WIDTH),
    r"/attention/linear_1/weight": (2 * _WIDTH, _WIDTH),
    r"conv\d/weight": (_WIDTH, _WIDTH, 3),
    r"(gamma|beta)$": (_WIDTH,),
    r"": (_WIDTH, _WIDTH),
}


def work(_: object, send: Send) -> None:
    os.environ.update(_MODEST)
    perform(_run, send)


def _jax(_: str) -> None:
    jax = import_module("jax")
    if jax.default_backend() == "cpu":
        raise FellBackError("jax.default_backend() is 'cpu'")
    a, b = _matrices()
    _compare(jax.jit(lambda a, b: a @ b + 3)(a, b), a @ b + 3)


def _tensorflow(_: str) -> None:
    tf = import_module("tensorflow")
    if not tf.config.list_physical_devices("GPU"):
        raise FellBackError("tf.config.list_physical_devices('GPU') is empty")
    a, b = _matrices()
    _compare(tf.cast(tf.matmul(a, b), tf.float64) + 3, a @ b + 3)


def _onnxruntime(how: str) -> None:
    ort, numpy = import_module("onnxruntime"), import_module("numpy")
    if how == "preload" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    providers = [name for name in ort.get_available_providers() if name in _ONNX_PROVIDERS]
    if not providers:
        raise FellBackError(f"its providers are {', '.join(ort.get_available_providers())}")
    model = import_module("onnxruntime.datasets").get_example("mul_1.onnx")  # times 1 to 6
    session = ort.InferenceSession(model, providers=providers)
    session.disable_fallback()
    if session.get_providers()[0] not in providers:
        raise FellBackError(f"{providers[0]} was asked for, and did not start")
    values = _matrices()[0][:3, :2].copy()
    _compare(session.run(None, {"X": values})[0], values * numpy.arange(1, 7).reshape(3, 2))


def _cupy(_: str) -> None:
    cupy = import_module("cupy")
    a, b = _matrices()
    _compare((cupy.asarray(a) * cupy.asarray(b) + 3).get(), a * b + 3)


def _ctranslate2(kind: str) -> None:
    if not import_module("ctranslate2").get_cuda_device_count():
        raise FellBackError("ctranslate2.get_cuda_device_count() is 0")
    with tempfile.TemporaryDirectory() as folder:
        encode = _ctranslate2_model(kind, folder)
        # The output is normalised to about 1, and TF32 may round what leads to it.
        _compare(encode("cuda"), encode("cpu"), tolerance=0.05)


_FRAMEWORKS = {
    "jax": _jax,
    "tensorflow": _tensorflow,
    "onnxruntime": _onnxruntime,
    "cupy": _cupy,
    "ctranslate2": _ctranslate2,
}


def _run(step: Step) -> None:
    if step.name == "import":
        _import(step.subject)
        return
    try:
        if step.name in _FRAMEWORKS:
            _FRAMEWORKS[step.name](step.subject)
        else:
            kernels = TorchKernels()
            kernels.import_torch("")
            getattr(kernels, step.name)("cuda:0")
    except TypeError as error:
        raise AbsentError(f"this version takes other arguments ({error})") from None


def _import(dotted: str) -> None:
    """Do as `from a.b import c` does."""
    name, *parts = dotted.rstrip(".*").split(".")
    found = import_module(name)
    for part in parts:
        name += f".{part}"
        is_a_name = name == dotted and hasattr(found, part)
        found = getattr(found, part) if is_a_name else import_module(name)


def _matrices() -> Any:
    """Return two matrices of small integers, whose products even TF32 holds exactly."""
    return (
        import_module("numpy").random.RandomState(0).randint(-2, 3, (2, 64, 64)).astype("float32")
    )


def _compare(got: Any, expected: Any, tolerance: float = 0) -> None:
    got = import_module("numpy").asarray(got)
    if got.shape != expected.shape:
        raise WrongResultError(f"shape {got.shape}, not {expected.shape}")
    right = abs(got - expected) <= tolerance  # a NaN is never right
    if not right.all():
        raise WrongResultError(f"{(~right).sum()} of {right.size} values differ from the CPU's")


def _ctranslate2_model(kind: str, folder: str) -> Callable[[str], Any]:
    """Save a `whisper` or a text model, and return a function that runs its encoder on a device.

    CTranslate2 computes only through a model, so this one is tiny and has random weights. It opens
    cuBLAS at the first matrix product, and some versions open cuDNN for Whisper.
    """
    ct2, numpy = import_module("ctranslate2"), import_module("numpy")
    random = numpy.random.RandomState(0)
    sound = random.rand(1, _WIDTH, 2 * _WIDTH).astype("float32")

    def fill(layer: Any, name: str, value: Any) -> None:
        if value is None:
            shape = next(shape for pattern, shape in _SHAPES.items() if re.search(pattern, name))
            weights = random.uniform(-0.5, 0.5, shape).astype("float32")
            setattr(layer, name.rpartition("/")[2], weights)

    def encode(device: str) -> Any:
        if kind == "whisper":
            output = ct2.models.Whisper(folder, device).encode(ct2.StorageView.from_array(sound))
        else:
            output = ct2.Encoder(folder, device).forward_batch([[1, 2, 3]]).last_hidden_state
        return numpy.array(output if output.device == "cpu" else output.to_device(ct2.Device.cpu))

    if kind == "whisper":
        spec = ct2.specs.WhisperSpec(1, 1, 1, 1)
        for half in (spec.encoder, spec.decoder):
            fill(half.position_encodings, "encodings", None)
    else:
        spec = ct2.specs.TransformerEncoderModelSpec(ct2.specs.TransformerEncoderSpec(1, 1))
    ct2.specs.model_spec.visit_spec(spec, fill)
    spec.register_vocabulary([str(number) for number in range(_WIDTH)])
    spec.validate()
    spec.save(folder)
    return encode
