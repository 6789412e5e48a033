"""Each decoder returns up to `count` bytes from the start of a stream, which may be cut short."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

from ...errors import UnreadableBinaryError

_LIBZSTD_NAMES = ("libzstd.so.1", "libzstd.1.dylib", "libzstd.dll")
_CORRUPT = "its compressed GPU code is corrupt"


class NoDecoderError(Exception):
    """The machine has neither `compression.zstd` nor libzstd."""


def deflate(packed: bytes, count: int) -> bytes:
    import zlib

    try:
        return zlib.decompressobj().decompress(packed, count)
    except zlib.error:
        raise UnreadableBinaryError(_CORRUPT) from None


def lz4(packed: bytes, count: int) -> bytes:
    """Decode a bare block: by turns, bytes as they are and a repeat of earlier ones."""
    plain, at = bytearray(), 0
    while at < len(packed) and len(plain) < count:
        token = packed[at]
        length, at = _lz4_length(packed, at + 1, token >> 4)
        plain += packed[at : at + length]
        at += length
        if at >= len(packed):
            break
        distance = int.from_bytes(packed[at : at + 2], "little")
        if not 0 < distance <= len(plain):
            raise UnreadableBinaryError(_CORRUPT)
        length, at = _lz4_length(packed, at + 2, token & 15)
        length, start = min(length + 4, count), len(plain) - distance
        plain += (plain[start : start + length] * (length // distance + 1))[:length]
    return bytes(plain[:count])


def zstd(packed: bytes, count: int) -> bytes:
    if sys.version_info >= (3, 14):
        try:
            from compression.zstd import ZstdDecompressor, ZstdError
        except ImportError:  # an optional part of the standard library
            pass
        else:
            try:
                return ZstdDecompressor().decompress(packed, count)
            except ZstdError:
                raise UnreadableBinaryError(_CORRUPT) from None
    return _through_libzstd(packed, count)


def _lz4_length(packed: bytes, at: int, length: int) -> tuple[int, int]:
    goes_on = length == 15
    while goes_on and at < len(packed):
        length, goes_on, at = length + packed[at], packed[at] == 255, at + 1
    return length, at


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
