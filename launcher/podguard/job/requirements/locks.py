"""What a uv.lock says of the project itself, and the pins in Poetry's or PDM's lock."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from podguard_entrypoint.errors import UsageError

from .steps import Line, Origin
from .toml_tables import Document


class LockFile(NamedTuple):
    folder: str
    pythons: str
    names: set[str]
    members: dict[str, str]
    """The names of the workspace's packages, by their folders in the project."""

    def member_with(self, script: str) -> str | None:
        """Return the folder of the member that holds a file."""
        return next((str(p) for p in PurePosixPath(script).parents if str(p) in self.members), None)


def of_uv(name: str, path: Path) -> LockFile:
    document, folder = Document.read(name, path), posixpath.dirname(name) or "."
    rows, members = document.list_of(dict, "package"), {}
    for row in rows:
        source = row.get("source") if isinstance(row.get("source"), dict) else {}
        place = source.get("editable") or source.get("virtual")
        if place and row.get("name") in document.list_of(str, "manifest", "members"):
            members[posixpath.normpath(f"{folder}/{place}")] = row["name"]
    return LockFile(
        folder, document.text("requires-python"), {r.get("name") for r in rows}, members
    )


def pins_in(name: str, path: Path) -> Iterator[Line]:
    """Yield the lines of a requirements file that hold packages to a poetry.lock or pdm.lock."""
    rows = Document.read(name, path).list_of(dict, "package")
    rows = [row for row in rows if not isinstance(row.get("extras"), list)]  # PDM lists it twice
    counts = Counter(str(row.get("name")) for row in rows)
    for row in rows:
        source = row.get("source") if isinstance(row.get("source"), dict) else {}
        package, marker = str(row.get("name")), row.get("markers")
        marker = marker.get("main") if isinstance(marker, dict) else marker
        if source.get("type") == "git":
            inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            commit = source.get("resolved_reference")
            yield Line(f"{package} @ git+{source.get('url')}@{commit}{inside}", Origin(name))
        elif source.get("type", "legacy") == "legacy" and not row.keys() & {"git", "path", "url"}:
            if not Line(f"{package}=={row.get('version', '')}", Origin(name)).name:
                raise UsageError(f"{name}: {package} has no valid version; write the lock anew")
            if "url" in source:
                yield Line(f"--extra-index-url {source['url']}", Origin(name))
            if counts[package] == 1:
                yield Line(f"{package}=={row.get('version')}", Origin(name))
            elif marker:
                yield Line(f"{package}=={row.get('version')} ; {marker}", Origin(name))
