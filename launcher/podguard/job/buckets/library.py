"""The transfer library as it is installed here, packed for a pod."""

from __future__ import annotations

import gzip
import io
import re
import tarfile
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from podguard_entrypoint import versions
from podguard_entrypoint.protocol.wire import checksum

# botocore describes hundreds of services, and only S3's description is needed.
_NEEDED = re.compile(r"(?!\.\.).*\.(py|pem)|botocore/data/(s3/.*|[^/]*)")


def pack(path: Path) -> None:
    """Write the archive. It is pure Python, and so runs on any machine."""
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        for file in sorted(file for package in _packages() for file in package.files or ()):
            if _NEEDED.fullmatch(file.as_posix()):
                member, content = tarfile.TarInfo(file.as_posix()), file.read_binary()
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    path.write_bytes(gzip.compress(plain.getvalue(), compresslevel=1, mtime=0))


def name() -> str:
    """Return a name that is the same for the same releases, so that a kept pod has it already."""
    releases = " ".join(f"{package.name}=={package.version}" for package in _packages())
    return f"library-{checksum(releases.encode())[:16]}"


def oldest_python() -> versions.Version:
    limits = (each for p in _packages() for each in p.metadata.get_all("Requires-Python") or ())
    floors = (floor for limit in limits for floor in re.findall(r">=\s*([\d.]+)", limit))
    return max(map(versions.parse, floors), default=())


@cache
def _packages() -> list[metadata.Distribution]:
    return [metadata.distribution(name) for name in sorted({"certifi", *_with_needs("s3transfer")})]


def _with_needs(name: str) -> Iterator[str]:
    yield name
    for needed in map(Requirement, metadata.requires(name) or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            yield from _with_needs(needed.name)
