"""About three seconds of load for a GPU, whose every result is compared, and whose speed is taken.

It is written against `Card`, which torch implements, and the bare driver for jobs without torch.
"""

from __future__ import annotations

import contextlib
from time import perf_counter
from typing import Any, Callable, Protocol

from ..facts import GIB
from .steps import WrongResultError

SIDE = 8192  # at half of this, healthy cards may give only two thirds of their speed
MATMUL_SECONDS, ROUND_SECONDS, COPY_SECONDS = 1.5, 0.3, 0.1
BLOCK = 256 << 20  # twice the largest cache
_SHARE_OF_FREE_MEMORY = 0.8
_SHARE_IF_SHARED, _MOST_IF_SHARED = 0.1, 256 << 20
_FEWEST_BLOCKS, _GRAIN = 4, 1024
_ROOM_FOR_THE_FULL_SIDE = 2 * GIB
_SPREAD = 0x9E3779B1


class Card(Protocol):
    """One GPU. A comparison runs there, and `has_differed` tells of all since its last call."""

    has_own_memory: bool
    """False where it shares the machine's RAM."""

    def free_memory(self) -> int: ...

    def synchronize(self) -> None: ...

    def has_differed(self) -> bool: ...

    def matmul(self, side: int) -> tuple[Callable[[int], None], float]:
        """Return a function that multiplies so many times, an odd number, and compares.

        And the operations of one product, or 0 if its speed is not the card's best.
        """

    def allocate(self, size: int) -> Any:
        """Return a block of memory, or raise MemoryError."""

    def allocate_on_the_host(self, size: int) -> Any: ...

    def fill(self, block: Any, seed: int) -> None: ...

    def compare(self, block: Any, seed: int) -> None: ...

    def copy(self, target: Any, source: Any) -> None: ...


class Load:
    """A method for each step, which returns its figures."""

    def __init__(self, card: Card, *, is_shared: bool) -> None:
        self._card = card
        self._is_shared = is_shared or not card.has_own_memory

    def large_matmul(self) -> dict[str, float]:
        """The best round counts, but not the first: a GPU takes a moment to find its clock."""
        is_roomy = not self._is_shared and self._card.free_memory() > _ROOM_FOR_THE_FULL_SIDE
        side = SIDE if is_roomy else SIDE // 2
        multiply, operations = self._card.matmul(side)

        def seconds_each(count: int) -> float:
            seconds = self._timed(lambda: multiply(count))
            self._require_no_difference(f"a product of side {side} differs from the CPU's")
            return seconds / count

        seconds_each(1)  # which loads the kernel
        began, rounds = perf_counter(), [seconds_each(1)]
        while perf_counter() - began < MATMUL_SECONDS:
            rounds.append(seconds_each(int(ROUND_SECONDS / rounds[-1]) | 1))
        return {"tflops": operations / min(rounds[2:] or rounds) / 1e12} if operations else {}

    def memory(self) -> dict[str, float]:
        """Write all blocks before reading any, so that two addresses of one cell are noticed."""
        card, (count, size) = self._card, self._blocks()
        blocks = [card.allocate(size), card.allocate(size)]
        with contextlib.suppress(MemoryError):
            while len(blocks) < count:
                blocks.append(card.allocate(size))
        del blocks[max(len(blocks) - 2, 2) if len(blocks) < count else count :]  # room to compare
        for inverted in (0, -1):
            seeds = [(number * _SPREAD & 0x7FFFFFFF) ^ inverted for number in range(len(blocks))]
            for block, seed in zip(blocks, seeds):
                card.fill(block, seed)
            for block, seed in zip(blocks, seeds):
                card.compare(block, seed)
            self._require_no_difference("what was read differs from what was written")
        card.compare(blocks[0], seeds[1])
        if not card.has_differed():
            raise WrongResultError("the GPU takes two different patterns for the same")
        copies = self._copies_a_second(blocks[1], blocks[0])
        return {"gib": len(blocks) * size / GIB, "gb_per_s": 2 * size * copies / 1e9}

    def host_copy(self) -> dict[str, float]:
        card, size = self._card, self._blocks()[1]
        first, second = card.allocate(size), card.allocate(size)
        at_home = card.allocate_on_the_host(size)
        card.fill(first, _SPREAD >> 1)
        card.copy(at_home, first)
        copies = self._copies_a_second(second, at_home)
        card.compare(second, _SPREAD >> 1)
        self._require_no_difference("what came back from the host differs from what went there")
        return {"gb_per_s": size * copies / 1e9}

    def _blocks(self) -> tuple[int, int]:
        """Return how many blocks to take, and their size."""
        free = self._card.free_memory()
        if self._is_shared:
            room = int(min(free * _SHARE_IF_SHARED, _MOST_IF_SHARED))
        else:
            room = int(free * _SHARE_OF_FREE_MEMORY)
        size = max(min(BLOCK, room // _FEWEST_BLOCKS) // _GRAIN, 1) * _GRAIN
        return max(room // size, 2), size

    def _copies_a_second(self, target: Any, source: Any) -> float:
        def copy(count: int) -> None:
            for _ in range(count):
                self._card.copy(target, source)

        count = int(COPY_SECONDS / self._timed(lambda: copy(1))) + 1
        return count / self._timed(lambda: copy(count))

    def _timed(self, work: Callable[[], None]) -> float:
        return timed(work, self._card.synchronize)

    def _require_no_difference(self, otherwise: str) -> None:
        if self._card.has_differed():
            raise WrongResultError(otherwise)


def timed(work: Callable[[], object], synchronize: Callable[[], object]) -> float:
    """Return the seconds that a GPU takes for some work."""
    synchronize()
    began = perf_counter()
    work()
    synchronize()
    return perf_counter() - began
