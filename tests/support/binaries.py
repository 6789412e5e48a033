"""Small binaries put together by hand, for shapes that no compiler at hand makes."""

import struct
import zlib

FLAGS = {"": 0, "a": 0x100000, "f": 0x200000}


def container(targets, isa=(8, 0), flags=0):
    entries = b""
    for target in targets.split():
        kind, _, name = target.partition("_")
        number = name.rstrip("af")
        header = struct.pack(
            "<HHIQ8xHHI8xQ16x",
            *(1 if kind == "compute" else 2, 0x101, 64, 24, isa[1], isa[0], int(number)),
            FLAGS[name[len(number) :]] | flags,
        )
        entries += header + b"\xcc" * 24
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def bundle(targets):
    names = [
        "host-x86_64-unknown-linux--",
        *(f"hipv4-amdgcn-amd-amdhsa--{t}" for t in targets.split()),
    ]
    start = 32 + sum(24 + len(name) for name in names)
    table = b"".join(
        struct.pack("<QQQ", start + 8 * number, 8, len(name)) + name.encode()
        for number, name in enumerate(names)
    )
    return (
        b"__CLANG_OFFLOAD_BUNDLE__"
        + struct.pack("<Q", len(names))
        + table
        + b"\xcc" * 8 * len(names)
    )


def compressed_bundle(targets, version):
    plain = bundle(targets)
    packed = zlib.compress(plain)
    sizes = {
        1: struct.pack("<I", len(plain)),
        2: struct.pack("<II", 24 + len(packed), len(plain)),
        3: struct.pack("<QQ", 32 + len(packed), len(plain)),
    }
    return b"CCOB" + struct.pack("<HH", version, 0) + sizes[version] + bytes(8) + packed


def elf(sections):
    sections = {**sections, ".shstrtab": b"\0" + "\0".join([*sections, ".shstrtab", ""]).encode()}
    body, table, name = b"", bytes(64), 1
    for title, content in sections.items():
        table += struct.pack("<II16xQQ24x", name, 1, 64 + len(body), len(content))
        body, name = body + content, name + len(title) + 1
    header = struct.pack(
        "<6s34xQ10xHHH", b"\x7fELF\x02\x01", 64 + len(body), 64, len(sections) + 1, len(sections)
    )
    return header + body + table


def cuda_library(*containers, **options):
    return elf(
        {".nv_fatbin": bytes(8).join(container(targets, **options) for targets in containers)}
    )
