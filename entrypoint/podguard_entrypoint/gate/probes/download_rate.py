"""How fast this machine downloads from the places that a job will use."""

from __future__ import annotations

import base64
import configparser
import contextlib
import gzip
import html
import http.client
import json
import os
import re
import socket
import ssl
import sys
import time
import urllib.error
import urllib.request
from typing import Any, Iterator, Mapping, Sequence
from urllib.parse import quote, unquote, urljoin, urlsplit

from ... import web
from ...child import Send
from ..facts import DownloadSource, Rate
from .files import hugging_face_home

MOST_BYTES = 25_000_000
PYPI, HUB = "https://pypi.org/simple", "https://huggingface.co"
TIMEOUT = 6.0
"""The seconds that a slow transfer is watched, and that a silent server is waited for."""
_PAUSES = (0, 3)  # name resolution may take a moment after the boot
_QUICK = 0.3
_TELLING_SECONDS, _TELLING_BYTES = 1.0, 6_000_000
_SMALLEST_FILE = 500_000
_BLOCK = 1 << 16
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_WHEEL_LINK = re.compile(r"""(?:href=|"url": ?)["']([^"'#]+\.whl)""")  # in HTML or in JSON
_ON_THE_HUB = ("model", "dataset")
_PIP_FILES = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")


def work(order: dict[str, Any], send: Send) -> None:
    """Measure the sources in turn, since they share one line."""
    sources = [DownloadSource(**fields) for fields in order["sources"]]
    for source in sources:
        send(measure(source, order["floor"], MOST_BYTES // len(sources))._asdict())


def measure(source: DownloadSource, floor: float, most_bytes: int = MOST_BYTES) -> Rate:
    """Download from a source until its rate is known to be above or below `floor`."""
    url = source.url or (_own_index() if source.kind == "index" else _own_hub())
    host = urlsplit(url).hostname or ""
    if source.kind in _ON_THE_HUB and _is_cached(source):
        return Rate(host)
    trial = _Trial(source, url, floor, most_bytes)
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            return Rate(host, trial.run())
        except _NoAnswerError as error:
            problem = str(error)
        except (OSError, ValueError, EOFError, http.client.HTTPException):
            return Rate(host)  # such as a missing certificate, which says nothing of the host
    return Rate(host, unreachable=problem)


class _NoAnswerError(Exception):
    pass


class _SlowPageError(Exception):
    """Even the list of files came too slowly, at the rate that is the argument."""


class _Trial:
    def __init__(self, source: DownloadSource, url: str, floor: float, most_bytes: int) -> None:
        self._source = source
        self._url = url.rstrip("/")
        self._floor = floor
        self._bytes_left = most_bytes
        self._context = web.tls_context()

    def run(self) -> float | None:
        try:
            for url in self._files():
                if (rate := self._rate_of(url)) is not None:
                    return rate
        except _SlowPageError as slow:
            return float(slow.args[0])
        return None

    def _files(self) -> Iterator[str]:
        """Yield the URLs of files that may be large enough."""
        kind, names = self._source.kind, self._source.names
        if kind == "file":
            yield self._url
        elif kind == "index":
            until = time.monotonic() + 3 * _QUICK
            for name in names:
                yield from self._wheels_of(name)[-1:]
                if time.monotonic() > until:
                    return
        else:
            listing = self._page(f"{self._url}/api/{kind}s/{names[0]}/tree/main?recursive=true")
            rows = json.loads(listing) if listing.startswith("[{") else []
            largest: Any = max(rows, key=lambda row: row.get("size", 0), default={})
            prefix = "datasets/" if kind == "dataset" else ""
            folder = f"{self._url}/{prefix}{names[0]}/resolve/main"
            yield f"{folder}/{quote(largest.get('path', 'model.safetensors'))}"

    def _wheels_of(self, package: str) -> list[str]:
        page = f"{self._url}/{package}/"
        links = _WHEEL_LINK.findall(self._page(page).replace("\\/", "/"))
        return [urljoin(page, html.unescape(link)) for link in links]

    def _page(self, url: str) -> str:
        response = self._open(url, {"Accept-Encoding": "gzip"})
        if response is None:
            return ""
        blocks, began = [], time.monotonic()
        with response:
            for block in self._blocks(response):
                blocks.append(block)
                if time.monotonic() - began > TIMEOUT:
                    raise _SlowPageError(sum(map(len, blocks)) / (time.monotonic() - began))
        data = b"".join(blocks)
        is_packed = response.headers.get("Content-Encoding") == "gzip"
        return (gzip.decompress(data) if is_packed else data).decode(errors="replace")

    def _rate_of(self, url: str) -> float | None:
        response = self._bytes_left and self._open(
            url, {"Range": f"bytes=0-{self._bytes_left - 1}"}
        )
        if not response:
            return None
        with response:
            if int(response.headers.get("Content-Length") or _SMALLEST_FILE) < _SMALLEST_FILE:
                return None
            began, marks = time.monotonic(), [(0.0, 0)]
            for block in self._blocks(response):
                marks.append((time.monotonic() - began, marks[-1][1] + len(block)))
                seconds, count = marks[-1]
                if seconds >= TIMEOUT or (seconds >= _QUICK and count / seconds >= self._floor):
                    break
        (seconds, count), rate = marks[-1], _steady_rate(marks)
        is_telling = seconds >= _TELLING_SECONDS or count >= _TELLING_BYTES
        return rate if is_telling or rate >= self._floor else None

    def _blocks(self, response: Any) -> Iterator[bytes]:
        """Yield what arrives, and an empty block at the end if the server falls silent."""
        try:
            while self._bytes_left and (block := response.read1(min(_BLOCK, self._bytes_left))):
                self._bytes_left -= len(block)
                yield block
        except socket.timeout:
            yield b""

    def _open(self, url: str, headers: dict[str, str]) -> Any:
        """Return the answer, or None if it is a refusal, which proves that there is a route."""
        parts = urlsplit(url)
        plain = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if parts.scheme not in ("http", "https"):
            return None
        request = urllib.request.Request(plain, headers={"User-Agent": web.USER_AGENT, **headers})
        if login := self._login(url):
            request.add_unredirected_header("Authorization", login)
        try:
            return urllib.request.urlopen(request, timeout=TIMEOUT, context=self._context)
        except urllib.error.HTTPError:
            return None
        except (urllib.error.URLError, socket.timeout, ConnectionError) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, ssl.SSLError):
                raise
            raise _NoAnswerError(getattr(reason, "strerror", None) or reason) from None

    def _login(self, url: str) -> str | None:
        parts = urlsplit(url)
        if parts.username:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            return f"Basic {base64.b64encode(pair.encode()).decode()}"
        token = os.environ.get("HF_TOKEN") if self._source.kind in _ON_THE_HUB else None
        return token and f"Bearer {token.strip()}"


def index_in(variables: Mapping[str, str]) -> str | None:
    """Return the index that variables put in place of PyPI."""
    return next(filter(None, map(variables.get, _INDEX_VARIABLES)), None)


def _steady_rate(marks: Sequence[tuple[float, int]]) -> float:
    """Return the rate of a whole transfer or, since TCP starts slowly, of its second half."""
    seconds, count = marks[-1]
    middle = max(mark for mark in marks if mark[0] <= seconds / 2)
    rates = ((count - had) / (seconds - at) for at, had in (marks[0], middle) if seconds > at)
    return max(rates, default=0)


def _own_index() -> str:
    files = configparser.RawConfigParser(strict=False)
    paths = [*map(os.path.expanduser, _PIP_FILES), os.path.join(sys.prefix, "pip.conf")]
    with contextlib.suppress(configparser.Error, ValueError):
        files.read(paths, encoding="utf-8-sig")
    in_files = (files.get(part, "index-url", fallback=None) for part in ("install", "global"))
    return index_in(os.environ) or next(filter(None, in_files), PYPI)


def _own_hub() -> str:
    return os.environ.get("HF_ENDPOINT") or HUB


def _is_cached(source: DownloadSource) -> bool:
    """Whether the image or the volume holds a repository already."""
    home = hugging_face_home(os.environ)
    folder = f"{source.kind}s--{source.names[0].replace('/', '--')}"
    return os.path.isdir(os.path.join(os.environ.get("HF_HUB_CACHE") or f"{home}/hub", folder))
