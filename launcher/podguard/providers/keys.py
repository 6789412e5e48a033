"""Account keys, found where the providers' own tools keep them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from podguard_entrypoint.errors import UsageError

from ..plumbing import text

_SHORTEST = 8
_WHERE_TO_GET = {
    "runpod": (
        "no RunPod key: create one at https://console.runpod.io/user/settings with the scopes "
        "catalog:read, pods:read and pods:write (and GraphQL read, for logs), then set "
        "RUNPOD_API_KEY; or try --provider sim"
    ),
    "vast": (
        "no Vast.ai key: create one at https://cloud.vast.ai/manage-keys/ with the scopes misc, "
        "user_read, instance_read and instance_write, then set VAST_API_KEY"
    ),
}
KEY_FILES = {"runpod": "~/.runpod/config.toml", "vast": "~/.config/vastai/vast_api_key"}


def require(provider: str) -> str:
    key = next(_from_environment(provider), None) or from_files(provider)
    if key is None:
        raise UsageError(_WHERE_TO_GET[provider])
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise UsageError(f"the {provider} key holds spaces or characters that no key has")
    return key


def from_files(provider: str) -> str | None:
    return next(_from_files(provider), None)


def all_known() -> frozenset[str]:
    """Return every account key on this machine, in use or not, so as to keep it out of pods."""
    keys: set[str] = set()
    for provider in _WHERE_TO_GET:
        keys.update(_from_environment(provider))
        with contextlib.suppress(UsageError):
            keys.update(_from_files(provider))
    return frozenset(key for key in keys if len(key) >= _SHORTEST)


def is_among(texts: Iterable[str]) -> bool:
    known = all_known()
    return any(key in text for text in texts for key in known)


def _from_environment(provider: str) -> Iterator[str]:
    if key := os.environ.get(f"{provider.upper()}_API_KEY", "").strip():
        yield key


def _from_files(provider: str) -> Iterator[str]:
    found = _runpod_keys() if provider == "runpod" else _vast_keys()
    return (key.strip() for key in found if isinstance(key, str) and key.strip())


def _runpod_keys() -> Iterator[object]:
    path = Path(KEY_FILES["runpod"]).expanduser()
    if path.is_file():
        config = text.read_toml(path)
        yield config.get("apikey") or config.get("apiKey")  # runpodctl's
        if isinstance(config.get("default"), dict):  # the Python SDK's
            yield config["default"].get("api_key")


def _vast_keys() -> Iterator[object]:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "vastai"
    for path in (folder / "vast_api_key", Path("~/.vast_api_key").expanduser()):
        if path.is_file():
            yield text.read(path)
