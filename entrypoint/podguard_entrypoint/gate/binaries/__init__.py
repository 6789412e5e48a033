"""Lists the GPU targets in ELF and PE files from their headers.

Nothing in a file is trusted. A damaged one is reported as unreadable, within the limits that
`bounds.py` sets on memory and work.
"""

from __future__ import annotations

import re
from typing import IO, Iterable

from ...errors import UnreadableBinaryError
from ...versions import Version
from ..facts import Library
from . import decoders, fatbin, offload
from .bounds import Source, Tally
from .executables import read_links, read_sections

NO_DECODER = "its AMD code is compressed, and there is no zstd decoder"


def read_library(path: str) -> Library | None:
    """Return the GPU code in a file, or None if it is no binary or holds none."""
    try:
        with open(path, "rb", buffering=0) as file:
            return read_stream(file, file.seek(0, 2), path)
    except OSError as error:
        return Library(path, problem=f"could not read it: {error.strerror}")


def read_stream(file: IO[bytes], size: int, path: str) -> Library | None:
    """Like `read_library`, for any file that can seek."""
    source = Source(file, size)
    tally = Tally()
    try:
        sections = read_sections(source)
        hip = sections.get(".hip_fatbin") or sections.get(".hip_fat")
        fatbin.read_sections(source, sections, tally)
        if hip and not sections.keys() & {".rocm_kpack_ref", ".kpackrf"}:
            offload.read_section(source, hip, tally)
        needed = read_links(source)[0] if ".nv_fatbin" in sections else []
    except UnreadableBinaryError as error:
        return Library(path, problem=f"could not read it: {error}")
    except decoders.NoDecoderError:
        return Library(path, problem=NO_DECODER)
    library = tally.library(path)
    return library and library._replace(cuda=cuda_among(needed))


def cuda_among(needed: Iterable[str]) -> Version:
    """Return the major version of CUDA that the names of some shared libraries show."""
    majors = re.findall(r"libcu(?:dart|blas)[\w.-]*?\.so\.(\d+)", " ".join(needed))
    return (max(map(int, majors)), 0) if majors else ()
