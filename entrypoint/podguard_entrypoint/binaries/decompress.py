"""Decodes the start of a zlib or zstd stream, with whatever decoder the machine has."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

from ..errors import UnreadableBinaryError

_LIBZSTD_NAMES = ("libzstd.so.1", "libzstd.1.dylib", "libzstd.dll")
_CORRUPT = "a compressed AMD bundle is corrupt"


class NoDecoderError(Exception):
    """The machine has neither `compression.zstd` nor libzstd."""


def first_bytes(packed: bytes, count: int, *, zstd: bool) -> bytes:
    """Return up to `count` bytes from the start of a stream, which may be cut short."""
    if zstd:
        return _zstd(packed, count)
    import zlib

    try:
        return zlib.decompressobj().decompress(packed, count)
    except zlib.error:
        raise UnreadableBinaryError(_CORRUPT) from None


def _zstd(packed: bytes, count: int) -> bytes:
    if sys.version_info >= (3, 14):
        try:
            from compression import zstd
        except ImportError:  # an optional part of the standard library
            pass
        else:
            try:
                return zstd.ZstdDecompressor().decompress(packed, count)
            except zstd.ZstdError:
                raise UnreadableBinaryError(_CORRUPT) from None
    return _through_libzstd(packed, count)


def _through_libzstd(packed: bytes, count: int) -> bytes:
    import ctypes

    library = _libzstd()
    source = ctypes.create_string_buffer(packed, len(packed))
    target = ctypes.create_string_buffer(count)
    cursor = ctypes.c_size_t * 3  # ZSTD_inBuffer and ZSTD_outBuffer: address, size, position
    reading = cursor(ctypes.addressof(source), len(packed), 0)
    writing = cursor(ctypes.addressof(target), count, 0)
    stream = ctypes.c_void_p(library.ZSTD_createDStream())
    try:
        result = library.ZSTD_decompressStream(stream, writing, reading)
    finally:
        library.ZSTD_freeDStream(stream)
    if library.ZSTD_isError(ctypes.c_size_t(result)):
        raise UnreadableBinaryError(_CORRUPT)
    return target.raw[: writing[2]]


@lru_cache(maxsize=None)
def _libzstd() -> Any:
    try:
        import ctypes
    except ImportError:
        raise NoDecoderError from None
    for name in _LIBZSTD_NAMES:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        library.ZSTD_createDStream.restype = ctypes.c_void_p
        library.ZSTD_decompressStream.restype = ctypes.c_size_t
        return library
    raise NoDecoderError
