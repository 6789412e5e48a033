"""AMD's offload bundles, one for each source file: plain, or compressed with zlib or zstd."""

from __future__ import annotations

import io
import re

from ...errors import UnreadableBinaryError
from . import decoders
from .bounds import MAX_TARGETS, Source, Span, Tally

_PLAIN = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED = b"CCOB"
_HEADERS = {1: (20, None), 2: (24, "<I"), 3: (32, "<Q")}  # header size, layout of the total size
_MAX_ID = 256
_LIST_SIZE = len(_PLAIN) + 8 + MAX_TARGETS * (24 + _MAX_ID)
# zstd yields nothing before it has a whole block, and a block is at most 128 KiB.
_ENOUGH_INPUT = 160 << 10
_TARGET = re.compile(rb"gfx[\w:+-]+|amdgcnspirv")


def read_section(source: Source, section: Span, tally: Tally) -> None:
    offset = source.skip_padding(section.start, section.end)
    while offset < section.end:
        if source.read(offset, 4) == _COMPRESSED:
            end = _read_compressed(source, Span(offset, section.end), tally)
        else:
            end = _read_plain(source, offset, tally)
        if not offset < end <= section.end:
            raise UnreadableBinaryError("an AMD bundle is corrupt")
        offset = source.skip_padding(end, section.end)


def _read_plain(source: Source, start: int, tally: Tally) -> int:
    magic, count = source.unpack(f"<{len(_PLAIN)}sQ", start)
    if magic != _PLAIN or count > MAX_TARGETS:
        raise UnreadableBinaryError("its AMD section is corrupt")
    position = end = start + len(_PLAIN) + 8
    names = []
    for _ in range(count):
        offset, size, id_length = source.unpack("<QQQ", position)
        if id_length > _MAX_ID:
            raise UnreadableBinaryError("an AMD bundle is corrupt")
        identifier = source.read(position + 24, id_length)
        position += 24 + id_length
        end = max(end, position, start + offset + size)
        target = _TARGET.search(identifier)
        if target and not identifier.startswith(b"host-"):
            names.append(target.group().decode())
    tally.add(names)
    return end


def _read_compressed(source: Source, rest: Span, tally: Tally) -> int:
    version, method = source.unpack("<HH", rest.start + 4)
    if version not in _HEADERS:
        raise UnreadableBinaryError(f"its AMD bundles have the unknown version {version}")
    header_size, total_layout = _HEADERS[version]
    payload = rest.start + header_size
    if total_layout:
        end: int = rest.start + source.unpack(total_layout, rest.start + 8)[0]
    else:
        end = _next_bundle(source, Span(payload, rest.end))
    packed = source.read(payload, min(end - payload, _ENOUGH_INPUT))
    head = (decoders.zstd if method == 1 else decoders.deflate)(packed, _LIST_SIZE)
    _read_plain(Source(io.BytesIO(head), len(head)), 0, tally)
    return end


def _next_bundle(source: Source, rest: Span) -> int:
    """Return where the next compressed bundle starts, or the section's end.

    Version 1 does not state its size, so look for the next header, magic and version both.
    """
    marker, step = _COMPRESSED + b"\x01\x00", 1 << 16
    for offset in range(rest.start, rest.end, step):
        found = source.read(offset, min(step + len(marker), rest.end - offset)).find(marker)
        if found >= 0:
            return offset + found
    return rest.end
