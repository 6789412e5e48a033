"""The child process that tests GPUs through the job's own torch.

Inputs are small integers, whose sums and products every dtype holds exactly, TF32 included.
Where an algorithm may round all the same, the tolerance follows from the dtype.
"""

from __future__ import annotations

import glob
import importlib
import importlib.util
import os
import tempfile
from typing import Any, Callable

from ...child import Send
from .steps import AbsentError, Step, WrongResultError, perform

_TEN_BIT_EPSILON = 2.0**-10  # of fp16, and of the TF32 through which cuDNN takes fp32
_SIDES = (64, 128, 256, 512, 1024, 2048, 4096)
_LONG_ENOUGH, _ROUND, _ROUNDS = 0.002, 0.04, 5  # in seconds, but for the last


def work(steps: list[list[Any]], send: Send) -> None:
    kernels = TorchKernels()

    def run(step: Step) -> Any:
        return getattr(kernels, step.name)(f"cuda:{step.gpu}")

    perform(steps, run, send)


class TorchKernels:
    """A method for each step, which takes the device. `load` comes first."""

    torch: Any

    def load(self, _: str) -> None:
        self.torch = importlib.import_module("torch")
        self.torch.set_num_threads(1)  # a container's share is far below the cores that it sees

    def elementwise(self, gpu: str) -> None:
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

    def convolution(self, gpu: str) -> None:
        def passes(image: Any, weight: Any) -> tuple[Any, Any, Any]:
            image, weight = image.clone().requires_grad_(), weight.clone().requires_grad_()
            output = self.torch.nn.functional.conv2d(image, weight, padding=1)
            output.sum().backward()
            return output.detach(), image.grad, weight.grad

        image, weight = self._integers(2, 8, 8, 8), self._integers(8, 8, 3, 3, salt=1)
        expected = passes(image.double(), weight.double())
        # Winograd and FFT algorithms round in proportion to the sum of the terms' magnitudes.
        bounds = passes(image.abs().double(), weight.abs().double())
        for got, want, bound in zip(passes(image.to(gpu), weight.to(gpu)), expected, bounds):
            self._compare(got, want, 8 * _TEN_BIT_EPSILON * float(bound.max()))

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

    def peer_copy(self, gpu: str) -> None:
        values = self._integers(1 << 16)
        self._compare(values.to("cuda:0").to(gpu), values)

    def all_reduce(self, last: str) -> None:
        nccl = importlib.import_module("torch.cuda.nccl")
        parts = [self._integers(1 << 18, salt=n) for n in range(self.torch.device(last).index + 1)]
        on_gpus = [part.to(f"cuda:{index}") for index, part in enumerate(parts)]
        if not nccl.is_available(on_gpus):
            raise AbsentError("this PyTorch has no NCCL")
        nccl.all_reduce(on_gpus)
        for tensor in on_gpus:
            self._compare(tensor, sum(parts))

    def speed(self, last: str) -> list[float]:
        """Return each GPU's TFLOPS. All work at once, as they will under a job.

        The best of some rounds counts, since an idle GPU takes a moment to raise its clock.
        """
        gpus = [f"cuda:{index}" for index in range(self.torch.device(last).index + 1)]
        for side in _SIDES:
            matrices = [self.torch.randn(side, side, device=gpu).half() for gpu in gpus]
            self._time_matmuls(matrices, 1)  # the first loads the kernel
            if (once := max(self._time_matmuls(matrices, 1))) >= _LONG_ENOUGH:
                break
        count = min(max(int(_ROUND / once), 1), 200)
        rounds = [self._time_matmuls(matrices, count) for _ in range(_ROUNDS)]
        return [2 * side**3 * count / min(seconds) / 1e12 for seconds in zip(*rounds)]

    def _time_matmuls(self, matrices: list[Any], count: int) -> list[float]:
        cuda, events = self.torch.cuda, []
        for index, matrix in enumerate(matrices):
            with cuda.device(index):
                start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
                start.record()
                for _ in range(count):
                    matrix @ matrix
                end.record()
                events.append((start, end))
        for _, end in events:
            end.synchronize()
        return [max(start.elapsed_time(end), 1e-3) / 1000 for start, end in events]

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
        self._compare(a.to(dtype).to(gpu) @ b.to(dtype).to(gpu), a.double() @ b.double())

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
