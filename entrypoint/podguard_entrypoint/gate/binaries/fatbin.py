"""NVIDIA fatbins: a run of containers, one for each source file, with an entry for each target.

The format is undocumented. Entry headers are never compressed, so payloads are only skipped.
"""

from __future__ import annotations

import struct

from ...errors import UnreadableBinaryError
from ...versions import Version
from .bounds import MAX_TARGETS, Source, Span, Tally

SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version, header size

_ENTRY = "<H2xIQ8xHHI8xQ"  # kind, header size, payload size, minor, major, target, flags
_ENTRY_SIZE = struct.calcsize(_ENTRY)
_PREFIXES = {1: "compute", 2: "sm"}
_ZSTD, _THIS_ARCH_ONLY, _THIS_FAMILY_ONLY = 0x8000, 0x100000, 0x200000


def read_section(source: Source, section: Span, tally: Tally) -> None:
    offset = source.skip_padding(section.start, section.end)
    while offset < section.end:
        if source.read(offset, len(SIGNATURE)) != SIGNATURE:
            raise UnreadableBinaryError("its CUDA section is corrupt")
        offset = read_container(source, Span(offset + len(SIGNATURE), section.end), tally)
        offset = source.skip_padding(offset, section.end)


def read_container(source: Source, rest: Span, tally: Tally) -> int:
    """Count the container whose signature ends at `rest.start`, and return where it ends.

    It reads forwards only, so it also serves streams.
    """
    (size,) = source.unpack("<Q", rest.start)
    offset = rest.start + 8
    end: int = offset + size
    names: set[str] = set()
    ptx_isa: Version = ()
    zstd = False
    while offset < end <= rest.end:
        kind, header_size, payload_size, minor, major, number, flags = source.unpack(_ENTRY, offset)
        if header_size < _ENTRY_SIZE or len(names) > MAX_TARGETS:
            break
        offset += header_size + payload_size
        if kind not in _PREFIXES:
            continue
        if not 10 <= number <= 999:
            raise UnreadableBinaryError("a CUDA container names no real target")
        suffix = "a" if flags & _THIS_ARCH_ONLY else "f" if flags & _THIS_FAMILY_ONLY else ""
        names.add(f"{_PREFIXES[kind]}_{number}{suffix}")
        zstd |= bool(flags & _ZSTD)
        if _PREFIXES[kind] == "compute":
            ptx_isa = max(ptx_isa, (major, minor))
    if offset != end:
        raise UnreadableBinaryError("a CUDA container is corrupt")
    tally.add(names, ptx_isa, zstd=zstd)
    return end
