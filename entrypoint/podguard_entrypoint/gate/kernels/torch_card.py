"""A GPU under load, through torch."""

from __future__ import annotations

from typing import Any, Callable

_DISTINCT_ROWS = 61  # a prime, so that a tile in the wrong place is noticed
_TENSOR_CORES_SINCE = (7, 0)


def is_inexact(torch: Any) -> bool:
    """The matrix cores of some AMD cards miss even small integers, by far less than a half."""
    return bool(getattr(torch.version, "hip", None))


class TorchCard:
    def __init__(self, torch: Any, gpu: str, *, avoids_fp16: bool = False) -> None:
        self._torch = torch
        self._gpu = gpu
        self._differences = torch.zeros((), dtype=torch.int32, device=gpu)
        self._pattern: Any = None
        properties = torch.cuda.get_device_properties(gpu)
        self.has_own_memory = not getattr(properties, "is_integrated", False)
        has_tensor_cores = (properties.major, properties.minor) >= _TENSOR_CORES_SINCE
        self._is_in_fp16 = has_tensor_cores and not avoids_fp16

    def free_memory(self) -> int:
        return int(self._torch.cuda.mem_get_info(self._torch.device(self._gpu).index)[0])

    def synchronize(self) -> None:
        self._torch.cuda.synchronize(self._gpu)

    def has_differed(self) -> bool:
        count = int(self._differences.cpu())
        self._differences.zero_()
        return count != 0

    def matmul(self, side: int) -> tuple[Callable[[int], None], float]:
        """Add the product and take it away in turn, so that one error anywhere stays to the end.

        Rows repeat, which gives the CPU a small product to compute. No sum comes near 2048, up
        to which fp16 holds every integer.
        """
        torch, gpu = self._torch, self._gpu
        dtype = torch.float16 if self._is_in_fp16 else torch.float32
        rows, columns = self.operands(torch, side)
        which = torch.arange(side, device=gpu) % _DISTINCT_ROWS
        a, b = rows.to(dtype).to(gpu)[which], columns.to(dtype).to(gpu)[which].t()
        expected = (rows @ columns.t()).to(dtype).to(gpu)[:, which][which]
        product = torch.empty_like(expected)

        def multiply(count: int) -> None:
            product.zero_()
            for number in range(count):
                product.addmm_(a, b, alpha=-1 if number % 2 else 1)
            self._note_differences(product.round() if is_inexact(torch) else product, expected)

        return multiply, 2.0 * side**3 if self._is_in_fp16 else 0

    @staticmethod
    def operands(torch: Any, side: int) -> Any:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(-2, 3, (2, _DISTINCT_ROWS, side), generator=generator).double()

    def allocate(self, size: int) -> Any:
        torch, shape = self._torch, (size // 4,)
        try:
            if self._pattern is None:
                self._pattern = torch.randint(2**31 - 1, shape, dtype=torch.int32, device=self._gpu)
            return torch.empty(shape, dtype=torch.int32, device=self._gpu)
        except RuntimeError as error:
            raise MemoryError(str(error)) if "out of memory" in str(error) else error from None

    def allocate_on_the_host(self, size: int) -> Any:
        return self._torch.empty(size // 4, dtype=self._torch.int32, pin_memory=True)

    def fill(self, block: Any, seed: int) -> None:
        self._torch.bitwise_xor(self._pattern, seed, out=block)

    def compare(self, block: Any, seed: int) -> None:
        self._note_differences(block ^ seed, self._pattern)

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source, non_blocking=True)

    def _note_differences(self, got: Any, expected: Any) -> None:
        self._differences += (got != expected).any()  # a NaN differs from anything
