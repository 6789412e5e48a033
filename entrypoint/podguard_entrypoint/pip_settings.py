"""Tells uv of the package indexes that pip would use, since uv reads none of pip's settings."""

from __future__ import annotations

import json
import os
from typing import Mapping

_DEFAULT_INDEX = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_YES = ("1", "y", "yes", "t", "true", "on")


def settings_in(env: Mapping[str, str]) -> dict[str, str]:
    """Return the settings of pip that variables make, by the names of its options."""
    return {
        name[4:].lower().replace("_", "-"): value
        for name, value in env.items()
        if name.startswith("PIP_")
    }


def configure(
    settings: Mapping[str, str], env: Mapping[str, str], folder: str, has_own_index: bool = False
) -> dict[str, str]:
    """Write pip's settings as uv's, and return the variables with which it finds them.

    They go in as the system's settings, which rank below a project's own. They would still win
    over the `--index-url` of a requirements file, so `has_own_index` leaves the index out.
    """
    indexes = [] if has_own_index else [*map(env.get, _DEFAULT_INDEX), settings.get("index-url")]
    links = settings.get("find-links", "").split()
    values = {
        "index-url": next(filter(None, indexes), None),
        "extra-index-url": settings.get("extra-index-url", "").split(),
        "find-links": [link for link in links if "://" in link or os.path.exists(link)],
        "no-index": settings.get("no-index", "").lower() in _YES,
        "allow-insecure-host": settings.get("trusted-host", "").split(),
        "prerelease": settings.get("pre", "").lower() in _YES and "allow",
    }
    # TOML writes texts, truth values and lists as JSON does
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in values.items()
        if value
    ]
    os.makedirs(os.path.join(folder, "uv"), exist_ok=True)
    with open(os.path.join(folder, "uv", "uv.toml"), "w", encoding="utf-8") as file:
        file.writelines(lines)
    folders = os.pathsep.join([folder, env.get("XDG_CONFIG_DIRS") or "/etc/xdg"])
    kept = {name: value for name, value in env.items() if name not in _DEFAULT_INDEX}
    return {**kept, "XDG_CONFIG_DIRS": folders}
