"""The account keys on this machine, all of which must be kept out of pods and logs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from podguard_entrypoint.errors import UsageError

from ..system.safeguards import safeguard
from ..system.trace import passing_over
from . import registered

_SHORTEST = 8


@safeguard("keys are known by value")
def all_known() -> frozenset[str]:
    """Return every account key on this machine, in use or not, so as to keep it out of pods."""
    keys: set[str] = set()
    for source in (each.key for each in registered() if each.key):
        keys.update(source.from_environment())
        with passing_over(UsageError):
            keys.update(source.from_files())
    return frozenset(key for key in keys if len(key) >= _SHORTEST)


def is_among(texts: Iterable[str]) -> bool:
    known = all_known()
    return any(key in text for text in texts for key in known)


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
