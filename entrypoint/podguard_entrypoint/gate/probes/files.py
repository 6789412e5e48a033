"""File access for probes, to which a missing or forbidden file is just an absent fact."""

from __future__ import annotations

import os
from typing import Mapping

_LIMIT = 4 << 20


def read_text(path: str, limit: int = _LIMIT) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(limit)
    except (OSError, ValueError):
        return ""


def read_number(path: str) -> int | None:
    text = read_text(path).strip()
    return int(text) if text.isdigit() else None


def entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return list(found)
    except OSError:
        return []


def hugging_face_home(env: Mapping[str, str]) -> str:
    caches = env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return env.get("HF_HOME") or os.path.join(caches, "huggingface")
