"""Answers from the network that may be used again for a while, and lost at any time."""

from __future__ import annotations

import hashlib
import time
from pathlib import Path
from typing import Any

import platformdirs

from podguard_entrypoint import __version__, storage

from .trace import passing_over

_MAX_AGE = 3600


def folder() -> Path:
    return platformdirs.user_cache_path("podguard")


def recall(question: str) -> Any:
    """Return the answer that was stored in the last hour, or None."""
    path = _path(question)
    return storage.load(str(path)) if _is_fresh(path) else None


def remember(question: str, answer: Any) -> None:
    path = _path(question)
    with passing_over(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for other in path.parent.glob("*.json"):
            if not _is_fresh(other):
                other.unlink()
        storage.save(str(path), answer)


def _is_fresh(path: Path) -> bool:
    try:
        return 0 <= time.time() - path.stat().st_mtime < _MAX_AGE
    except OSError:
        return False


def _path(question: str) -> Path:
    key = hashlib.sha256(f"{__version__} {question!a}".encode()).hexdigest()
    return folder() / "answers" / f"{key}.json"
