"""Each unfinished run as a plain file too, so that its pod can be found without the store."""

from __future__ import annotations

import contextlib
import signal
from pathlib import Path

from ..plumbing import documents, home
from .run import Run, RunState


def save(run: Run) -> None:
    """Keep the run's file up to date, as far as the disk allows."""
    if run.state is RunState.ENDED:
        return remove(run.id)
    with contextlib.suppress(OSError):
        path = _folder() / f"{run.id}.json"
        path.with_suffix(".new").write_text(documents.dumps(run))
        path.with_suffix(".new").replace(path)
    return None


def remove(run_id: str) -> None:
    with contextlib.suppress(OSError):
        for each in _folder().glob(f"{run_id}.*"):
            each.unlink()


def ids() -> list[str]:
    return [path.stem for path in (home.home() / "open-runs").glob("*.json")]


def load(prefix: str = "") -> list[Run]:
    runs = []
    for path in sorted((home.home() / "open-runs").glob("*.json")):
        with contextlib.suppress(OSError, ValueError):
            runs += [documents.loads(Run, path.read_text())] if path.name.startswith(prefix) else []
    return runs


def note_cancel(run_id: str, *, discard: bool) -> None:
    """Record a cancellation that the store cannot take. An empty file fits on a full disk."""
    with contextlib.suppress(OSError):
        (_folder() / f"{run_id}.{'discard' if discard else 'cancel'}").touch()


def noted_cancel(run_id: str) -> tuple[int, bool] | None:
    """Return the signal of such a cancellation, and whether it gave up the results."""
    folder = home.home() / "open-runs"
    discard = (folder / f"{run_id}.discard").exists()
    return (signal.SIGTERM, discard) if discard or (folder / f"{run_id}.cancel").exists() else None


def _folder() -> Path:
    return home.folder("open-runs")
