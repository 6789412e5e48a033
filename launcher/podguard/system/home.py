"""Where podguard keeps its state on the user's machine."""

from __future__ import annotations

import os
from pathlib import Path

from podguard_entrypoint.errors import UsageError


def home() -> Path:
    """Return the state folder. It holds the secrets of running jobs, so it is private."""
    if os.environ.get("PODGUARD_HOME"):
        path = Path(os.path.expanduser(os.environ["PODGUARD_HOME"])).absolute()
    else:
        import platformdirs

        path = platformdirs.user_state_path("podguard")
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {path} for state: {error.strerror}") from None
    return path


def folder(*parts: str) -> Path:
    path = home()
    for part in parts:
        path /= part
        path.mkdir(mode=0o700, exist_ok=True)
    return path
