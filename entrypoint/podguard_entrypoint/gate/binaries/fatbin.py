"""NVIDIA fatbins: a run of containers, one for each source file, with an entry for each target.

The format is undocumented. Entry headers are never compressed, so most payloads are only skipped.

With `-rdc`, the sources' containers are objects in a section of their own, and what the device
linker made of them is one container beside the ordinary ones.
"""

from __future__ import annotations

import struct
from typing import Iterator, Mapping, NamedTuple

from ...errors import UnreadableBinaryError
from ...versions import Version
from . import decoders
from .bounds import MAX_READ, MAX_TARGETS, Source, Span, Tally

_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version, header size
# kind; sizes of header, payload and packed code; minor, major; target; flags; size once unpacked
_ENTRY = "<H2xIQI4xHHI8xQ8xQ"
_HEADER_SIZE = 48  # at least; the last field is only in those of compressed entries
_PTX, _CUBIN = 1, 2
_PREFIXES = {_PTX: "compute", _CUBIN: "sm"}
_LZ4, _ZSTD, _COMPRESSED = 0x2000, 0x8000, 0xF000
_THIS_ARCH_ONLY, _THIS_FAMILY_ONLY = 0x100000, 0x200000
_WRAPPER = struct.Struct("<IIQ8x")  # magic, version, the address of a container
_OF_THE_LINKER = (0x466243B1, 2)
_MOST_WITHOUT_KERNELS = 16 << 10  # bytes of tables and variables


class _Entry(NamedTuple):
    target: str
    ptx_isa: Version
    compression: int
    start: int
    packed_size: int
    size: int


def read_sections(source: Source, sections: Mapping[str, Span], tally: Tally) -> None:
    code, objects, wrappers = (
        sections.get(name) or sections.get(name[:8], Span(0, 0))  # PE cuts names short
        for name in (".nv_fatbin", "__nv_relfatbin", ".nvFatBinSegment")
    )
    if code.start == code.end:
        return
    for _, entries in _containers(source, objects):
        tally.add_object((entry.target for entry in entries), _ptx_isa(entries))
    linked = _linked_addresses(source, wrappers) if tally.objects else set()
    for address, entries in _containers(source, code):
        names = [entry.target for entry in entries]
        ptx_isa = _ptx_isa(entries)
        # Some linkers leave addresses to the loader. Then any container without PTX may be it.
        is_linked = address in linked or (0 in linked and not ptx_isa)
        if is_linked and not entries:  # objects that have only PTX are not linked before they run
            narrowest = min(tally.objects, key=len)
            tally.add(narrowest, is_linked=True)
        elif _has_kernels(source, entries):
            zstd = any(entry.compression == _ZSTD for entry in entries)
            tally.add(names, ptx_isa, zstd=zstd, is_linked=is_linked)


def _containers(source: Source, section: Span) -> Iterator[tuple[int, list[_Entry]]]:
    """Yield the address of each container, and its cubins and PTX."""
    start = source.skip_padding(section.start, section.end)
    while start < section.end:
        signature, size = source.unpack("<8sQ", start)
        if signature != _SIGNATURE:
            raise UnreadableBinaryError("its CUDA section is corrupt")
        body = Span(start + 16, start + 16 + size)
        if body.end > section.end:
            raise UnreadableBinaryError("a CUDA container is corrupt")
        yield section.address + start - section.start, _entries(source, body)
        start = source.skip_padding(body.end, section.end)


def _entries(source: Source, body: Span) -> list[_Entry]:
    entries: list[_Entry] = []
    offset = body.start
    while offset < body.end:
        kind, header, stored, packed, minor, major, number, flags, size = source.unpack(
            _ENTRY, offset
        )
        if header < _HEADER_SIZE or len(entries) > MAX_TARGETS:
            break
        if kind in _PREFIXES:
            if not 10 <= number <= 999:
                raise UnreadableBinaryError("a CUDA container names no real target")
            suffix = "a" if flags & _THIS_ARCH_ONLY else "f" if flags & _THIS_FAMILY_ONLY else ""
            target = f"{_PREFIXES[kind]}_{number}{suffix}"
            isa = (major, minor) if kind == _PTX else ()
            compression = flags & _COMPRESSED
            sizes = (packed, size) if compression else (stored, stored)
            entries.append(_Entry(target, isa, compression, offset + header, *sizes))
        offset += header + stored
    if offset != body.end:
        raise UnreadableBinaryError("a CUDA container is corrupt")
    return entries


def _ptx_isa(entries: list[_Entry]) -> Version:
    return max((entry.ptx_isa for entry in entries), default=())


def _linked_addresses(source: Source, wrappers: Span) -> set[int]:
    """Return where the device linker's containers are; 0 stands for a place that is not known."""
    size = min(wrappers.end - wrappers.start, MAX_READ) // _WRAPPER.size * _WRAPPER.size
    rows = _WRAPPER.iter_unpack(source.read(wrappers.start, size))
    return {row[2] for row in rows if row[:2] == _OF_THE_LINKER} or {0}


def _has_kernels(source: Source, entries: list[_Entry]) -> bool:
    """Whether a container may hold a kernel, unlike the linker's stub or a file of host code."""
    if any(entry.size > _MOST_WITHOUT_KERNELS for entry in entries):
        return True
    return not all(_is_empty(_unpacked(source, entry)) for entry in entries)


def _is_empty(code: bytes) -> bool:
    if code.startswith(b"\x7fELF"):
        return b".text." not in code  # each function has a section of its own
    return b".version" in code and b".entry" not in code


def _unpacked(source: Source, entry: _Entry) -> bytes:
    """Return an entry's code, or nothing if not all of it can be had."""
    decode = {_LZ4: decoders.lz4, _ZSTD: decoders.zstd}.get(entry.compression)
    try:
        code = source.read(entry.start, entry.packed_size)
        if entry.compression:
            code = decode(code, entry.size) if decode and entry.size else b""
    except (UnreadableBinaryError, decoders.NoDecoderError):
        return b""
    return code if len(code) == entry.size else b""
