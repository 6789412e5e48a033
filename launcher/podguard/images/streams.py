"""A layer as a file that seeks forwards only, unpacked on the way in constant memory."""

from __future__ import annotations

import itertools
import sys
import zlib
from collections.abc import Callable
from typing import Any

from .source import Chunks, UnreadableImageError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK = 1 << 20
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


class ForwardFile:
    def __init__(self, chunks: Chunks) -> None:
        self._blocks = _unpacked(chunks)
        self._buffer = b""
        self._start = 0
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> int:
        if position < self._start:
            raise UnreadableImageError("a layer is corrupt")
        self._position = position
        return position

    def read(self, size: int) -> bytes:
        self._fill(size)
        offset = self._position - self._start
        data = self._buffer[offset : offset + size]
        self._position += len(data)
        return data

    def find(self, marker: bytes, end: int) -> int | None:
        """Move just past the next `marker` that lies before `end`, and return that position."""
        while self._position + len(marker) <= end and self._fill(len(marker)):
            found = self._buffer.find(marker, self._position - self._start, end - self._start)
            if found >= 0:
                return self.seek(self._start + found + len(marker))
            self._position = self._start + len(self._buffer) - len(marker) + 1
        return None

    def _fill(self, size: int) -> bool:
        while self._start + len(self._buffer) < self._position + size:
            block = next(self._blocks, None)
            if block is None:
                return False
            # tarfile steps back by a byte to check that a member is whole.
            passed = max(0, min(self._position - self._start - 1, len(self._buffer)))
            self._start += passed
            self._buffer = self._buffer[passed:] + block
        return True


def _unpacked(chunks: Chunks) -> Chunks:
    first = b""
    while len(first) < len(_ZSTD) and (chunk := next(chunks, None)) is not None:
        first += chunk
    chunks = itertools.chain([first], chunks)
    try:
        if first.startswith(_GZIP):
            yield from _decoded(chunks, lambda: zlib.decompressobj(wbits=31))
        elif first.startswith(_ZSTD):
            yield from _decoded(chunks, zstd.ZstdDecompressor)
        else:
            yield from chunks
    except (zlib.error, zstd.ZstdError):
        raise UnreadableImageError("a layer is corrupt") from None


def _decoded(chunks: Chunks, new_decoder: Callable[[], Any]) -> Chunks:
    """Decode any number of members or frames in a row, as lazily pulled layers have."""
    decoder = new_decoder()
    for data in chunks:
        while True:
            block = decoder.decompress(data, _BLOCK)
            yield block
            data = getattr(decoder, "unconsumed_tail", b"")
            if decoder.eof:
                data, decoder = decoder.unused_data, new_decoder()
                if not data:
                    break
            elif not data and len(block) < _BLOCK:
                break
