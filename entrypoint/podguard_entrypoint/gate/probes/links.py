"""Whether an environment holds the CUDA libraries, and the torch, that a library was built for."""

from __future__ import annotations

import glob
import os
import re
from functools import cached_property
from typing import Sequence

from ..binaries import executables
from ..facts import Library, Unresolved
from .files import entries, read_text
from .native_code import OF_TORCH, is_vendor_library, links_of, read_binary
from .pythons import Python

_OF_THE_DRIVER = ("libcuda.", "libnvidia-")
_TORCHS_SYMBOL = re.compile(rb"_Z[A-Z]*(3c10|2at|5torch)|(aoti_)?torch_")
_IN_PACKAGES = ("nvidia/*/lib", "torch/lib", "*.libs", "tensorrt*libs", "lib*/lib64", "cu*/lib")
_IN_A_PREFIX = ("lib", "targets/*/lib")
_ON_THE_SYSTEM = ("/usr/local/cuda*/lib64", "/usr/lib/*-linux-gnu", "/usr/lib64")


class Links:
    def __init__(self, python: Python) -> None:
        self._python = python

    def unresolved(self, library: Library, opened: Sequence[str]) -> Unresolved | None:
        """Return what a library needs and the environment lacks, if anything.

        `opened` are the libraries that it loads while it runs.
        """
        needed, folders = links_of(library.path)
        wanted = [
            name
            for name in (*needed, *opened)
            if is_vendor_library(name) and ".so" in name and not name.startswith(_OF_THE_DRIVER)
        ]
        own = self._in_the_environment | _names_in(folders) if wanted else set()
        missing = tuple(n for n in wanted if n not in own and n not in self._on_the_system)
        stems = tuple(f"{name.partition('.so')[0]}.so." for name in missing)
        instead = {".".join(name.split(".")[:3]) for name in own if name.startswith(stems)}
        of_torch = self._lacking_in_torch(library.path, needed)
        found = Unresolved(library, missing, tuple(sorted(instead)), of_torch)
        return found if missing or of_torch else None

    def _lacking_in_torch(self, path: str, needed: Sequence[str]) -> tuple[str, ...]:
        linked = [name for name in needed if name.startswith(OF_TORCH)]
        if not (linked and self._torchs_files):
            return ()
        if absent := tuple(name for name in linked if name not in self._torchs_files):
            return absent
        required: list[bytes] = read_binary(path, executables.required_symbols, [])
        lacking = [
            n for n in filter(_TORCHS_SYMBOL.match, required) if n not in self._torchs_symbols
        ]
        if not lacking:
            return ()
        own = (
            read_binary(each, executables.symbol_names, b"") for each in self._beside(path, needed)
        )
        # The linker stores a name only once if it is the end of another.
        text = b"\0".join([*self._torchs_symbols, *own, b""])
        return tuple(name.decode(errors="replace") for name in lacking if name + b"\0" not in text)

    def _beside(self, path: str, needed: Sequence[str]) -> list[str]:
        """Return the package's own libraries that a binary links to, which may extend torch."""
        places = (os.path.join(folder, name) for folder in links_of(path)[1] for name in needed)
        own = (p for p in places if not os.path.basename(p).startswith(("libtorch_", "libc10")))
        return [place for place in own if os.path.isfile(place)]

    @cached_property
    def _torchs_files(self) -> dict[str, str]:
        """Its libraries by name; none if they lie in a place that is not known."""
        torch = self._python.torch
        folders = [os.path.join(self._prefix, "lib"), os.path.join(torch, "lib")] if torch else []
        found = (entry for folder in folders for entry in entries(folder))
        files = {entry.name: entry.path for entry in found if entry.name.startswith(OF_TORCH)}
        return files if "libtorch_cpu.so" in files else {}

    @cached_property
    def _torchs_symbols(self) -> set[bytes]:
        texts = (
            read_binary(path, executables.symbol_names, b"") for path in self._torchs_files.values()
        )
        return {name for text in texts for name in text.split(b"\0")}

    @cached_property
    def _in_the_environment(self) -> set[str]:
        """The libraries that a package might find, if it or torch looks for them."""
        places = [(folder, tail) for folder in self._python.paths for tail in _IN_PACKAGES]
        places += [(self._prefix, tail) for tail in _IN_A_PREFIX]
        patterns = (os.path.join(glob.escape(folder), tail) for folder, tail in places)
        return _names_in([folder for pattern in patterns for folder in glob.glob(pattern)])

    @cached_property
    def _on_the_system(self) -> set[str]:
        folders = [folder for pattern in _ON_THE_SYSTEM for folder in glob.glob(pattern)]
        folders += os.environ.get("LD_LIBRARY_PATH", "").split(":")
        return _names_in(folders).union(re.findall(r"lib[\w.+-]+", read_text("/etc/ld.so.cache")))

    @property
    def _prefix(self) -> str:
        return os.path.dirname(os.path.dirname(self._python.executable))


def _names_in(folders: Sequence[str]) -> set[str]:
    return {entry.name for folder in folders if folder for entry in entries(folder)}
