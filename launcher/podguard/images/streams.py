"""The GPU code of a binary in a wheel or a layer, where going back means unpacking again."""

from __future__ import annotations

import shutil
from collections.abc import Callable

from podguard_entrypoint.errors import UnreadableBinaryError
from podguard_entrypoint.gate.binaries import read_stream
from podguard_entrypoint.gate.facts import Library

_BLOCK = 1 << 18
_FITS_IN_MEMORY = 16 << 20


def read_member(read: Callable[[int], bytes], size: int, name: str) -> Library | None:
    """Read the next `size` bytes once, and return their GPU code.

    The table that says what a binary's bytes are comes after them, so a large one waits in a
    temporary file.
    """
    import tempfile  # slow to import, and `inspect` of one file does not need it

    if size > _FITS_IN_MEMORY and size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise UnreadableBinaryError(
            f"{name} takes {size / 1e6:,.0f} MB, more than is free in {tempfile.gettempdir()}; "
            "set TMPDIR to a folder with room for it"
        )
    with tempfile.SpooledTemporaryFile(_FITS_IN_MEMORY) as copy:
        while block := read(min(_BLOCK, size - copy.tell())):
            copy.write(block)
        return read_stream(copy, size, name)
