"""Reads an image's torch from its layers, in constant memory."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
import re
import sys
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, cast

from podguard_entrypoint import versions
from podguard_entrypoint.gate.facts import Build, Library
from podguard_entrypoint.gate.probes import native_code, torch_build

from .image import Chunks, Image, UnreadableImageError
from .streams import read_member

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_BLOCK = 1 << 20
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_IN_SITE = re.compile(r"(.*?/(?:site|dist)-packages)/(.+)")
_VERSION, _CONFIG = f"torch/{torch_build.VERSION_FILE}", f"torch/{torch_build.CONFIG_FILE}"
_KERNELS = {f"torch/{name}" for name in torch_build.KERNEL_LIBRARIES}
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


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

    def _fill(self, size: int) -> None:
        while self._start + len(self._buffer) < self._position + size:
            block = next(self._blocks, None)
            if block is None:
                return
            # tarfile steps back by a byte to check that a member is whole.
            passed = max(0, min(self._position - self._start - 1, len(self._buffer)))
            self._start += passed
            self._buffer = self._buffer[passed:] + block


@dataclass
class _Site:
    """What has been seen of one site-packages folder."""

    texts: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    blas_files: list[str] = field(default_factory=list)
    kernels: Library | None = None
    libraries: list[Library] = field(default_factory=list)

    def build(self) -> Build | None:
        if _VERSION not in self.texts:
            return None
        build = torch_build.describe(self.texts[_VERSION], self.texts.get(_CONFIG, ""), self.names)
        blas = torch_build.blas_targets(self.blas_files)
        own = self.kernels.containers[0][0] if self.kernels and self.kernels.containers else ()
        targets = build.targets or own or blas
        return build._replace(targets=targets, blas_targets=blas, libraries=tuple(self.libraries))


def read_build(image: Image) -> Build:
    """Return the torch of the Python on the image's PATH, else the newest one, else none."""
    reader = _Reader(image.env.get("PATH", "/usr/local/bin:/usr/bin").split(":"))
    for open_layer in image.layers:
        with contextlib.closing(open_layer()) as chunks:  # type: ignore[type-var]
            reader.read_layer(chunks)
        if reader.is_settled():
            break
    return reader.best()._replace(platform=f"linux-{image.cpu}")


class _Reader:
    def __init__(self, path: list[str]) -> None:
        self._path = [folder.rstrip("/") for folder in path]
        self._sites: dict[str, _Site] = defaultdict(_Site)
        self._hidden: set[str] = set()
        """Paths that a newer layer has replaced or deleted, with all that lies under them."""

    def read_layer(self, chunks: Chunks) -> None:
        file = ForwardFile(chunks)
        hides: set[str] = set()
        current = None
        for member in _members(file):
            path = posixpath.normpath("/" + member.name.lstrip("/"))
            folder, name = posixpath.split(path)
            match = _IN_SITE.fullmatch(path)
            if current and not path.startswith(current) and self._is_answer(current):
                return
            current = match[1] if match else None
            if name.startswith(_WHITEOUT):
                hides.add(folder if name == _OPAQUE else posixpath.join(folder, name[4:]))
            elif match and _is_of_interest(match[2]) and not self._is_hidden(path):
                if not member.isdir():
                    hides.add(path)
                self._take(self._sites[match[1]], match[2], member, file)
        self._hidden |= hides

    def is_settled(self) -> bool:
        return any(self._is_answer(folder) for folder in self._sites)

    def best(self) -> Build:
        found = [(folder, b) for folder, site in self._sites.items() if (b := site.build())]
        if not found:
            return Build()
        folder, build = min(found, key=lambda pair: self._rank(pair[0]))
        python = re.search(r"/python(\d\.\d+)", folder)
        return build._replace(python_version=versions.parse(python[1] if python else ""))

    def _is_answer(self, folder: str) -> bool:
        """Whether the folder has a whole torch, and no Python earlier on PATH could have one."""
        build = self._sites[folder].build() if folder in self._sites else None
        environments = [p for p in self._path if re.search("env|conda", p)]
        first = self._path.index(environments[0]) if environments else len(self._path) - 1
        return bool(build and (build.targets or build.cpu_only)) and self._rank(folder) <= first

    def _rank(self, folder: str) -> int:
        programs = re.sub(r"/lib(64)?/.*", "/bin", folder)
        return self._path.index(programs) if programs in self._path else len(self._path)

    def _is_hidden(self, path: str) -> bool:
        while path not in self._hidden and path != "/":
            path = posixpath.dirname(path)
        return path in self._hidden

    def _take(self, site: _Site, name: str, member: tarfile.TarInfo, file: ForwardFile) -> None:
        site.names.add(name.partition("/")[0])
        if "TensileLibrary" in name:
            site.blas_files.append(name)
        elif not member.isfile():
            return
        elif name in (_VERSION, _CONFIG):
            site.texts[name] = file.read(min(member.size, 1 << 20)).decode(errors="replace")
        elif name in _KERNELS:
            if _CONFIG not in site.texts and not site.kernels:
                site.kernels = read_member(file.read, member.size, name)
        elif native_code.is_worth_reading(name):
            library = read_member(file.read, member.size, name)
            if library:
                site.libraries.append(native_code.attributed(library, name))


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


def _is_of_interest(name: str) -> bool:
    return (
        name in (_VERSION, _CONFIG)
        or name in _KERNELS
        or name.endswith((".dist-info", ".dist-info/METADATA"))
        or "TensileLibrary" in name
        or native_code.is_worth_reading(name)
    )


def _members(file: ForwardFile) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.TarFile(fileobj=cast(IO[bytes], file)) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or memory grows with them
                yield member
    except tarfile.TarError as error:
        if file.tell():  # some builders write an empty layer as no bytes at all
            raise UnreadableImageError(f"a layer is corrupt: {error}") from None
