"""Reads text and TOML files as people save them, with limits on size and nesting."""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import json
import re
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from podguard_entrypoint.errors import UsageError

from .units import size

MAX_BYTES = 32_000_000
MAX_DEPTH = 100
_BLOCK = 1 << 16
# tomllib's time and memory grow with the square of a dotted key's length.
_KEY = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
_LONG_KEY = rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY}[ \t]*\.[ \t]*){{{MAX_DEPTH}}}"


def read(path: Path | None, *, lossy: bool = False, limit: int = MAX_BYTES) -> str:
    """Return a file's text or, for None, that of standard input."""
    whole = io.StringIO()
    try:
        for block in _blocks(path, "replace" if lossy else "strict"):
            whole.write(block)
            if whole.tell() > limit:
                raise UsageError(f"{name_of(path)} is larger than the limit of {size(limit)}")
    except UnicodeDecodeError as error:
        line = whole.getvalue().count("\n") + error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{name_of(path)}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from None
    return whole.getvalue()


def log_blocks(path: Path | None) -> Iterator[bytes]:
    """Yield a log as UTF-8, which may be malformed, with LF for line ends and without its NULs.

    Truncation, Docker's framing and PowerShell's appending leave NULs in a log, so there they say
    nothing of the encoding.
    """
    chunks = _chunks(path)
    first = next(chunks, b"")
    encoding = json.detect_encoding(first[:4].replace(b"\0", b" "))
    chunks = itertools.chain([first], chunks)
    if encoding != "utf-8":  # decoding would take longer than the search
        chunks = map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
    after_cr = False
    for chunk in chunks:
        block = chunk.replace(b"\0", b"").removeprefix(b"\n" if after_cr else b"")
        after_cr = block.endswith(b"\r")
        yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def name_of(path: Path | None) -> str:
    return str(path or "standard input")


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read(path), str(path))


def parse_toml(
    content: str, name: str, parse_float: Callable[[str], Any] = float
) -> dict[str, Any]:
    try:
        if not re.search(_LONG_KEY, content):
            document = tomllib.loads(content, parse_float=parse_float)
            if _depth(document) <= MAX_DEPTH:
                return document
    except ValueError as error:
        raise UsageError(f"{name}: not valid TOML: {error}") from None
    except RecursionError:
        pass
    raise UsageError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels")


def plain(value: str) -> str:
    """Return a user's value for one line of ours: in quotes, if it would not be seen as it is."""
    return value if value and value.isprintable() and value == value.strip() else repr(value)


def _blocks(path: Path | None, errors: str) -> Iterator[str]:
    """Decode UTF-8, or UTF-16 as PowerShell writes it, and make every line end in LF."""
    chunks = _chunks(path)
    first = next(chunks, b"")
    encoding, lines = (
        json.detect_encoding(first),
        io.IncrementalNewlineDecoder(None, translate=True),
    )
    for text in codecs.iterdecode(itertools.chain([first], chunks), encoding, errors):
        yield lines.decode(text)
    yield lines.decode("", final=True)


def _chunks(path: Path | None) -> Iterator[bytes]:
    if path is None and sys.stdin is None:
        raise UsageError("standard input is closed; name a file, or pipe one in")
    try:
        with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as file:
            yield from iter(lambda: file.read(_BLOCK), b"")
    except OSError as error:
        raise UsageError(f"cannot read {name_of(path)}: {error.strerror}") from None


def _depth(value: Any) -> int:
    inner = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)
