"""Account keys: the one to use, and all that must be kept out of pods."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

from podguard_entrypoint.errors import UsageError

from . import registered
from .registration import KeySource

_SHORTEST = 8


def require(source: KeySource) -> str:
    key = next(_from_environment(source), None) or next(from_files(source), None)
    if key is None:
        raise UsageError(source.if_missing)
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise UsageError("your account key holds spaces or characters that no key has")
    return key


def from_files(source: KeySource) -> Iterator[str]:
    return (key.strip() for key in source.in_files() if isinstance(key, str) and key.strip())


def all_known() -> frozenset[str]:
    """Return every account key on this machine, in use or not, so as to keep it out of pods."""
    keys: set[str] = set()
    for source in (each.key for each in registered() if each.key):
        keys.update(_from_environment(source))
        with contextlib.suppress(UsageError):
            keys.update(from_files(source))
    return frozenset(key for key in keys if len(key) >= _SHORTEST)


def is_among(texts: Iterable[str]) -> bool:
    known = all_known()
    return any(key in text for text in texts for key in known)


def _from_environment(source: KeySource) -> Iterator[str]:
    if key := os.environ.get(source.variable, "").strip():
        yield key


def files_with_one(files: Mapping[str, str]) -> list[str]:
    """Return the names of those of the paths whose files hold an account key."""
    needles = [key.encode(encoding) for key in all_known() for encoding in ("utf-8", "utf-16-le")]
    return [name for name, path in files.items() if needles and _holds(path, needles)]


def _holds(path: str, needles: list[bytes]) -> bool:
    overlap, window = max(map(len, needles)), b""
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                window = window[-overlap:] + block
                if any(needle in window for needle in needles):
                    return True
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return False
