"""The section tables of ELF64 and PE files, and the dynamic symbols of the former."""

from __future__ import annotations

import struct

from ...errors import UnreadableBinaryError
from .bounds import MAX_READ, Source, Span

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_ELF_ENTRY = "<II8xQQQI"  # name, type, address, offset, size, link
_NOBITS = 8
_INDEX_IS_ELSEWHERE = 0xFFFF
_MAX_NAME = 32
_DT_NEEDED, _DT_RPATH, _DT_RUNPATH = 1, 15, 29
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_GLOBAL = 1
_MOST_BYTES = 8 * MAX_READ


def read_sections(source: Source) -> dict[str, Span]:
    """Return the sections that have bytes in the file; none if it is neither ELF64 nor PE."""
    magic = source.read(0, min(source.size, 6))
    if magic == _ELF64_LITTLE_ENDIAN:
        sections = _elf(source)
    elif magic.startswith(b"MZ"):
        sections = _pe(source)
    else:
        return {}
    if any(span.end > source.size for span in sections.values()):
        raise UnreadableBinaryError("it is truncated")
    return sections


def read_links(source: Source) -> tuple[list[str], list[str]]:
    """Return the shared libraries that an ELF file asks for, and the folders that it names."""
    sections = read_sections(source)
    if ".dynamic" not in sections or ".dynstr" not in sections:
        return [], []
    table, strings = sections[".dynamic"], sections[".dynstr"]
    entries = source.read(table.start, min(table.end - table.start, 1 << 16) // 16 * 16)
    needed, folders = [], []
    for tag, value in struct.iter_unpack("<QQ", entries):
        if tag in (_DT_NEEDED, _DT_RPATH, _DT_RUNPATH):
            start = strings.start + value
            raw = source.read(start, min(4096, strings.end - start))
            text = raw.partition(b"\0")[0].decode(errors="replace")
            if tag == _DT_NEEDED:
                needed.append(text)
            else:
                folders += text.split(":")
    return needed, folders


def required_symbols(source: Source) -> list[bytes]:
    """Return the names that other files must define before this one can be loaded."""
    table, names = read_sections(source).get(".dynsym"), symbol_names(source)
    rows = _whole(source, table) if table else b""
    symbols = _SYMBOL.iter_unpack(rows[: len(rows) - len(rows) % _SYMBOL.size])
    starts = (name for name, info, section in symbols if not section and info >> 4 == _GLOBAL)
    return [names[start : names.find(b"\0", start)] for start in starts]


def symbol_names(source: Source) -> bytes:
    """Return every name that the file defines or asks for, each ending in a zero byte."""
    strings = read_sections(source).get(".dynstr")
    return _whole(source, strings) if strings else b""


def _elf(source: Source) -> dict[str, Span]:
    table, entry_size, count, names_index = source.unpack("<Q10xHHH", 40)
    if not table:
        return {}
    if entry_size < struct.calcsize(_ELF_ENTRY):
        raise UnreadableBinaryError("its section table is corrupt")
    if not count or names_index == _INDEX_IS_ELSEWHERE:
        *_, real_count, real_index = source.unpack(_ELF_ENTRY, table)
        count = count or real_count
        names_index = real_index if names_index == _INDEX_IS_ELSEWHERE else names_index
    if names_index >= count:
        raise UnreadableBinaryError("its section table is corrupt")
    raw = source.read(table, count * entry_size)
    *_, offset, size, _ = struct.unpack_from(_ELF_ENTRY, raw, names_index * entry_size)
    names = source.read(offset, size)
    sections = {}
    for position in range(0, len(raw), entry_size):
        name, kind, address, offset, size, _ = struct.unpack_from(_ELF_ENTRY, raw, position)
        if size and kind not in (0, _NOBITS):
            sections[_name(names[name : name + _MAX_NAME])] = Span(offset, offset + size, address)
    return sections


def _pe(source: Source) -> dict[str, Span]:
    (header,) = source.unpack("<I", 0x3C)
    signature, count, optional_size, base = source.unpack("<4s2xH12xH26xQ", header)
    if signature != b"PE\0\0":
        raise UnreadableBinaryError("its PE header is corrupt")
    raw = source.read(header + 24 + optional_size, count * 40)
    return {
        _name(name): Span(offset, offset + min(virtual_size, raw_size), base + address)
        for name, virtual_size, address, raw_size, offset in struct.iter_unpack("<8sIIII16x", raw)
        if raw_size
    }


def _name(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode("latin-1")


def _whole(source: Source, span: Span) -> bytes:
    starts = range(span.start, min(span.end, span.start + _MOST_BYTES), MAX_READ)
    return b"".join(source.read(start, min(MAX_READ, span.end - start)) for start in starts)
