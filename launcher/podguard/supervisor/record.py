"""What made a run's results. It lies among them, in `.podguard/`, at home as in a bucket."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from podguard_entrypoint import __version__, storage
from podguard_entrypoint.files.names import OWN_FOLDER
from podguard_entrypoint.protocol import wire
from podguard_entrypoint.protocol.buckets import log_url, patch_url, report_url
from podguard_entrypoint.protocol.messages import Software

from ..job import checkout
from ..model.request import OPTIONS
from ..model.run import Run
from ..system import room
from ..system.trace import passing_over
from .reports import report_of

_SOFTWARE = "software.json"
_NOT_IN_PROVENANCE = ("notify", "detach", "report")


def files_in(folder: Path) -> list[Path]:
    """Return what was noted of the checkout, in the folder of a run or batch."""
    return [path for name in (checkout.FACTS, checkout.PATCH) if (path := folder / name).exists()]


def note_software(run: Run, software: Software | None) -> None:
    if software:
        with passing_over(OSError):
            storage.save(str(run.folder / _SOFTWARE), software._asdict())


def report(run: Run, now: float) -> dict[str, Any]:
    """Return the run's report, with its provenance."""
    planned, request = run.plan.software.at(run.endpoint), run.request
    software = storage.load(str(run.folder / _SOFTWARE)) or {}
    values = ((each, getattr(request, each.name)) for each in OPTIONS)
    provenance = {
        "podguard": __version__,
        "saved_job": request.saved_job,
        "options": {
            option.key: value
            for option, value in values
            if value != option.default and option.name not in _NOT_IN_PROVENANCE
        },
        "git": storage.load(str(run.folder / checkout.FACTS)),
        "image": planned.image,
        "image_digest": key if "sha256:" in (key := planned.image_key) else None,
        "python": software.get("python"),
        "packages": software.get("packages", {}),
    }
    return report_of(run, now) | {"provenance": provenance}


def patch_of(run: Run) -> str:
    path = run.folder / checkout.PATCH
    return os.fsdecode(path.read_bytes()) if path.exists() else ""


def write_at_home(run: Run, now: float) -> None:
    """Raises OSError."""
    folder = run.results_folder
    (folder / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
    Path(report_url(str(folder))).write_text(json.dumps(report(run, now), indent=2) + "\n")
    if patch := patch_of(run):
        Path(patch_url(str(folder))).write_bytes(os.fsencode(patch))
    for attempt in run.attempts:
        if (source := run.output_path(attempt)).exists() and (size := source.stat().st_size):
            room.require(folder, size)
            (path := Path(log_url(str(folder), attempt.number))).parent.mkdir(exist_ok=True)
            with source.open("rb") as frames, path.open("wb") as text:
                text.writelines(data for _, data in wire.frames(frames))
