"""A Triton kernel, in a module of its own because Triton compiles from source text."""

import triton
import triton.language as tl


@triton.jit
def add_one(pointer):  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning
    addresses = pointer + tl.arange(0, 128)
    tl.store(addresses, tl.load(addresses) + 1)
