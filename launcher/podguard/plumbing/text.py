"""Text files as people save them."""

from __future__ import annotations

import codecs
import sys
import tomllib
from pathlib import Path
from typing import Any

from podguard_entrypoint.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, *, lossy: bool = False) -> str:
    """Decode UTF-8, or UTF-16 as PowerShell writes it, and make every line end in LF."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if encoding == "utf-8-sig" and abs(even - odd) > len(data[:4096]) / 4:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    text = data.decode(encoding, "replace" if lossy else "strict")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read(path: Path, *, lossy: bool = False) -> str:
    try:
        return decode(path.read_bytes(), lossy=lossy)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from None


def read_piped() -> str:
    if sys.stdin is None:
        raise UsageError("standard input is closed; name a file, or pipe one in")
    return decode(sys.stdin.buffer.read(), lossy=True)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
