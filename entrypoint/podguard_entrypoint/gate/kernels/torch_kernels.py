"""The worker that tests a GPU through the job's own torch.

Inputs are small integers, whose sums and products every dtype holds exactly, TF32 included.
Where an algorithm may round all the same, the tolerance follows from the dtype.
"""

from __future__ import annotations

import datetime
import glob
import importlib
import importlib.util
import os
import tempfile
from typing import Any, Callable

from ...child import Send
from . import load, nccl
from .steps import UNDER_LOAD, AbsentError, Setting, Step, WrongResultError, perform
from .torch_card import TorchCard, is_inexact

_TEN_BIT_EPSILON = 2.0**-10  # of fp16, and of the TF32 through which cuDNN takes fp32
_LEFT_TO_THE_GATE = datetime.timedelta(hours=1)
_ALL_REDUCES, _SMALLER_IF_SHARED = 5, 8


def work(setting: list[Any], send: Send) -> None:
    kernels = TorchKernels(Setting(*setting))

    def run(step: Step) -> Any:
        gpu = f"cuda:{step.gpu}"
        if step.name in UNDER_LOAD:
            return kernels.under_load(gpu, step.name, step.subject)
        return getattr(kernels, step.name)(gpu, *filter(None, [step.subject]))

    perform(run, send)


class TorchKernels:
    """A method for each step, which takes the device. `import_torch` comes first."""

    torch: Any

    def __init__(self, setting: Setting | None = None) -> None:
        self._setting = setting or Setting()

    def import_torch(self, _: str) -> None:
        self.torch = importlib.import_module("torch")
        self.torch.set_num_threads(1)  # a container's share is far below the cores that it sees

    def elementwise(self, gpu: str) -> None:
        self.torch.cuda.set_device(gpu)  # or each worker would also take memory on the first
        a, b = self._integers(4096), self._integers(4096, salt=1)
        self._compare(a.to(gpu) * b.to(gpu) + 3, a * b + 3)

    def matmul(self, gpu: str) -> None:
        self._matmul(gpu, self.torch.float32)

    def fp16(self, gpu: str) -> None:
        self._need_capability(gpu, (5, 3), "fp16")
        self._matmul(gpu, self.torch.float16)

    def bf16(self, gpu: str) -> None:
        self._need_capability(gpu, (8, 0), "bf16")
        self._matmul(gpu, self.torch.bfloat16)

    def outer_product(self, gpu: str) -> None:
        """Rotary embeddings have this shape, for which torch 2.14 compiles a Triton kernel."""
        a, b = self._integers(2, 32, 1), self._integers(2, 1, 16, salt=1)
        self._compare(self.torch.bmm(a.to(gpu), b.to(gpu)), a * b)

    def convolution(self, gpu: str) -> None:
        self._convolution(gpu, lambda *inputs: [self.torch.conv2d(*inputs, padding=1)])

    def convolution_backward(self, gpu: str) -> None:
        def gradients(*inputs: Any) -> list[Any]:
            image, weight = (each.clone().requires_grad_() for each in inputs)
            self.torch.conv2d(image, weight, padding=1).sum().backward()
            return [image.grad, weight.grad]

        self._convolution(gpu, gradients)

    def attention(self, gpu: str) -> None:
        attend = getattr(self.torch.nn.functional, "scaled_dot_product_attention", None)
        if attend is None:
            raise AbsentError("this PyTorch has no fused attention")
        self._attention(gpu, attend)

    def xformers(self, gpu: str) -> None:
        attend = importlib.import_module("xformers.ops").memory_efficient_attention
        self._attention(gpu, _with_heads_second(attend))

    def flash_attn(self, gpu: str) -> None:
        attend = importlib.import_module("flash_attn").flash_attn_func
        self._attention(gpu, _with_heads_second(attend))

    def bitsandbytes(self, gpu: str) -> None:
        functional = importlib.import_module("bitsandbytes.functional")
        signs = self._integers(64, 64).sign()  # NF4 holds -1, 0 and 1 exactly
        packed, state = functional.quantize_4bit(signs.half().to(gpu), quant_type="nf4")
        self._compare(functional.dequantize_4bit(packed, state, quant_type="nf4"), signs)

    def nvrtc(self, gpu: str) -> None:
        factors = self._integers(16, 4).abs() + 1
        self._compare(factors.to(gpu).prod(1), factors.prod(1))

    def nms(self, gpu: str) -> None:
        spec = importlib.util.find_spec("torchvision")
        if spec is None or not spec.origin:
            raise AbsentError("torchvision is not installed")
        # Importing the package would take as long again as torch did; its operators are enough.
        found = glob.glob(os.path.join(glob.escape(os.path.dirname(spec.origin)), "_C*"))
        libraries = [path for path in found if path.endswith((".so", ".pyd"))]
        if not libraries:
            raise AbsentError("torchvision has no compiled operators")
        self.torch.ops.load_library(libraries[0])
        boxes = self.torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
        scores = self.torch.tensor([3.0, 2, 1])
        kept = self.torch.ops.torchvision.nms(boxes.to(gpu), scores.to(gpu), 0.5)
        self._compare(kept, self.torch.tensor([0, 2]))

    def triton(self, gpu: str) -> None:
        if importlib.util.find_spec("triton") is None:
            raise AbsentError("Triton is not installed")
        self._need_capability(gpu, (7, 0), "support for Triton")
        # Where torch.compile caches too, since the home folder may be read-only.
        os.environ.setdefault(
            "TRITON_CACHE_DIR", os.path.join(tempfile.gettempdir(), "podguard-triton")
        )
        from .triton_kernel import add_one

        values = self._integers(128)
        on_gpu = values.to(gpu)
        with self.torch.cuda.device(gpu):
            add_one[(1,)](on_gpu)
        self._compare(on_gpu, values + 1)

    def under_load(self, gpu: str, name: str, dtype: str) -> Any:
        card = TorchCard(self.torch, gpu, avoids_fp16=dtype == "fp32")
        figures = getattr(load.Load(card, is_shared=self._setting.is_shared), name)()
        self.torch.cuda.empty_cache()
        return figures

    def peer_copy(self, first: str) -> None:
        for index in range(1, self._setting.gpus):
            values = self._integers(1 << 16, salt=index)
            there = values.to(first).to(f"cuda:{index}")
            self._compare(there, values)
            self._compare(there.to(first), values)

    def all_reduce(self, gpu: str, folder: str) -> dict[str, float]:
        """Take part in one, and return the bus bandwidth, as NVIDIA's nccl-tests define it."""
        torch, group, count = self.torch, self.torch.distributed, self._setting.gpus
        if not (group.is_available() and group.is_nccl_available()):
            raise AbsentError("this PyTorch has no NCCL")
        rank = self._setting.first_rank + torch.device(gpu).index
        nccl.log_into(folder, rank)
        torch.cuda.set_device(gpu)
        if address := self._setting.store:
            store = group.TCPStore(*address, count, rank == 0, _LEFT_TO_THE_GATE)
        else:
            store = group.FileStore(os.path.join(folder, "store"), count)
        group.init_process_group(
            "nccl", store=store, rank=rank, world_size=count, timeout=_LEFT_TO_THE_GATE
        )
        parts = [self._integers(1021, salt=each) for each in range(count)]
        size = load.BLOCK // (_SMALLER_IF_SHARED if self._setting.is_shared else 1)
        repeats = max(size // 4 // len(parts[0]), 1)
        own, expected = (
            each.to(gpu).repeat(repeats) for each in (parts[rank], torch.stack(parts).sum(0))
        )

        def seconds() -> float:
            values = own.clone()
            taken = load.timed(lambda: group.all_reduce(values), torch.cuda.synchronize)
            if (values != expected).any():
                raise WrongResultError("the sum differs from the CPU's")
            return taken

        fastest = min(seconds() for _ in range(_ALL_REDUCES))
        return {"gb_per_s": 4 * len(own) * 2 * (count - 1) / count / fastest / 1e9}

    def _convolution(self, gpu: str, passes: Callable[..., list[Any]]) -> None:
        image, weight = self._integers(2, 8, 8, 8), self._integers(8, 8, 3, 3, salt=1)
        expected = passes(image.double(), weight.double())
        # Winograd and FFT algorithms round in proportion to the sum of the terms' magnitudes.
        bounds = passes(image.abs().double(), weight.abs().double())
        for got, want, bound in zip(passes(image.to(gpu), weight.to(gpu)), expected, bounds):
            self._compare(got, want, 8 * _TEN_BIT_EPSILON * float(bound.max()))

    def _attention(self, gpu: str, attend: Callable[..., Any]) -> None:
        half = self.torch.cuda.get_device_capability(gpu) >= (7, 0)
        dtype = self.torch.float16 if half else self.torch.float32
        query, key, value = (self._integers(1, 2, 32, 64, salt=salt) for salt in range(3))
        weights = (query.double() @ key.double().transpose(-1, -2) / 8).softmax(-1)
        got = attend(*(tensor.to(dtype).to(gpu) for tensor in (query, key, value)))
        # A score of up to 32 may be off by 16 epsilons; the result averages values of up to 2.
        self._compare(got, weights @ value.double(), 64 * _TEN_BIT_EPSILON)

    def _matmul(self, gpu: str, dtype: Any) -> None:
        # No sum exceeds 64 * 2 * 2 = 256, which even bf16 holds exactly.
        a, b = self._integers(64, 64), self._integers(64, 64, salt=1)
        product = a.to(dtype).to(gpu) @ b.to(dtype).to(gpu)
        self._compare(
            product.round() if is_inexact(self.torch) else product, a.double() @ b.double()
        )

    def _need_capability(self, gpu: str, lowest: tuple[int, int], feature: str) -> None:
        if self.torch.cuda.get_device_capability(gpu) < lowest:
            raise AbsentError(f"this GPU has no {feature}")

    def _integers(self, *shape: int, salt: int = 0) -> Any:
        generator = self.torch.Generator().manual_seed(salt)
        return self.torch.randint(-2, 3, shape, generator=generator).float()

    def _compare(self, got: Any, expected: Any, tolerance: float = 0) -> None:
        got = got.cpu().double()
        if got.shape != expected.shape:
            raise WrongResultError(f"shape {tuple(got.shape)}, not {tuple(expected.shape)}")
        right = (got - expected.double()).abs() <= tolerance  # a NaN is never right
        if not right.all():
            wrong = right.numel() - int(right.sum())
            raise WrongResultError(f"{wrong} of {right.numel()} values differ from the CPU's")


def _with_heads_second(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Give torch's layout to a function that takes the tokens before the heads."""
    return lambda *inputs: attend(*(t.transpose(1, 2).contiguous() for t in inputs)).transpose(1, 2)
