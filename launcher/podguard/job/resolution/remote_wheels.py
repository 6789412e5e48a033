"""Reads a torch wheel's build from its index, with a few range requests."""

from __future__ import annotations

import io
import zipfile
import zlib
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.gate.probes import pythons, torch_build

from ...images import known_builds
from ...system import trace, transport

_BLOCK = 1 << 16
_MAX_BYTES = 8_000_000
_MAX_REDIRECTS = 5
_UNREADABLE = (
    *(OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error),
    *(transport.NoAnswerError, urllib3.exceptions.HTTPError),
)


def build_of(url: str) -> Build | None:
    """Return the build of the torch wheel at a URL or path, or None if it cannot be read."""
    parts = urlsplit(url)
    is_remote = parts.scheme in ("http", "https")
    key = f"{parts.hostname}{parts.path}"
    if is_remote and (known := known_builds.recall(key)):
        return known[0]
    try:
        file = io.BufferedReader(_Ranges(url), _BLOCK) if is_remote else unquote(parts.path)
        with zipfile.ZipFile(file) as wheel:
            build = described_in(wheel)
    except _UNREADABLE as error:
        trace.note_error(error)
        return None
    if not (build.targets or build.cpu_only):
        return None
    build = build._replace(platform=pythons.platform_name(parts.path.rpartition("-")[2]))
    if is_remote:
        known_builds.remember(key, build, "its wheel")
    return build


def described_in(wheel: zipfile.ZipFile) -> Build:
    """Return what the text files in a torch wheel say of its build."""
    names = wheel.namelist()
    version, config = (
        wheel.read(f"torch/{name}").decode(errors="replace") if f"torch/{name}" in names else ""
        for name in (torch_build.VERSION_FILE, torch_build.CONFIG_FILE)
    )
    build = torch_build.describe(version, config, ())
    return build._replace(blas_targets=torch_build.blas_targets(names))


class _Ranges(io.RawIOBase):
    """A file on a web server. A server that would send all of it counts as broken."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._bytes_left = _MAX_BYTES
        self._size = int(self._get(0, 1)[1].rpartition("/")[2])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = min(len(buffer), self._size - self._position)
        data = self._get(self._position, count)[0] if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _get(self, start: int, count: int) -> tuple[bytes, str]:
        self._bytes_left -= count
        headers = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        for _ in range(_MAX_REDIRECTS if self._bytes_left >= 0 else 0):
            with transport.request(
                "GET", self._url, timeout=10, headers=headers, stream=True
            ) as reply:
                if reply.status == 206:
                    return reply.read(count), reply.headers.get("Content-Range", "")
                if not (location := reply.get_redirect_location()):
                    break
            self._url = urljoin(self._url, location)
        raise OSError("the server does not send a part of the file")
