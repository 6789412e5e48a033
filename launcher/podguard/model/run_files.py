"""Each unfinished run as a plain file too, so that its pod can be found without the store.

An earlier release shares the folder, and must not take our runs for its own, which end in `.json`.
"""

from __future__ import annotations

import json
import signal
from pathlib import Path

from ..system import documents, home
from ..system.trace import passing_over
from . import migration
from .run import Run, RunState

_FOLDER = "unfinished"


def save(run: Run) -> None:
    """Keep the run's file up to date, as far as the disk allows."""
    if run.state is RunState.ENDED:
        remove(run.id)
        return
    with passing_over(OSError):
        path = _folder() / f"{run.id}.run"
        path.with_suffix(".new").write_text(documents.dumps(run))
        path.with_suffix(".new").replace(path)


def remove(run_id: str) -> None:
    with passing_over(OSError):
        for each in _folder().glob(f"{run_id}.*"):
            each.unlink()


def ids() -> list[str]:
    return [path.stem for path in _files()]


def load(prefix: str = "") -> list[Run]:
    runs = []
    for path in (path for path in _files() if path.name.startswith(prefix)):
        with passing_over(OSError, ValueError, TypeError, LookupError):
            run = json.loads(path.read_text())
            run = migration.converted(run) if path.suffix == ".json" else run
            runs.append(documents.from_document(Run, run))
    return runs


def note_cancel(run_id: str, *, discard: bool) -> None:
    """Record a cancellation that the store cannot take. An empty file fits on a full disk."""
    with passing_over(OSError):
        (_folder() / f"{run_id}.{'discard' if discard else 'cancel'}").touch()


def noted_cancel(run_id: str) -> tuple[int, bool] | None:
    """Return the signal of such a cancellation, and whether it gave up the results."""
    folder = home.home() / _FOLDER
    discard = (folder / f"{run_id}.discard").exists()
    return (signal.SIGTERM, discard) if discard or (folder / f"{run_id}.cancel").exists() else None


def _files() -> list[Path]:
    found = (home.home() / _FOLDER).glob("*")
    return sorted(path for path in found if path.suffix in (".run", ".json"))


def _folder() -> Path:
    return home.folder(_FOLDER)
