"""What this machine has put on a network volume. It is a hint: only the pod knows for sure."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from podguard_entrypoint import storage
from podguard_entrypoint.errors import UsageError

from ..system import home, locks

_MOST_STAMPS = 300_000


class Content(NamedTuple):
    stamp: str
    """Of the file here."""
    size: int
    digest: str


class VolumeContents:
    def __init__(self, volume: str) -> None:
        name = hashlib.sha256(os.fsencode(volume)).hexdigest()[:16]
        self._path = home.folder("volumes") / f"{name}.json"
        self._load()

    def digest_if_there(self, path: str, stamp: str, size: int) -> str | None:
        """Only a file that has changed, and has the size of one that is there, is read."""
        if size not in self._known_sizes:
            return None
        digest = self._digests.get(stamp) or digest_of(path)
        return digest if digest in self._sizes else None

    def note(
        self, sent: Iterable[Content], missing: Collection[str], run: str, over: Collection[str]
    ) -> None:
        """Record a run's upload, and forget the runs that are over."""
        with locks.held(self._path.with_suffix(".lock")):
            self._load()
            for stamp, size, digest in sent:
                self._digests.pop(stamp, None)  # so that it counts as the latest
                self._digests[stamp], self._sizes[digest] = digest, size
            document = {
                "digests": dict([*self._digests.items()][-_MOST_STAMPS:]),
                "sizes": {digest: n for digest, n in self._sizes.items() if digest not in missing},
                "runs": [each for each in dict.fromkeys([*self.runs, run]) if each not in over],
            }
            storage.save(str(self._path), document)

    def _load(self) -> None:
        document = storage.load(str(self._path)) or {}
        self._digests: dict[str, str] = document.get("digests", {})
        self._sizes: dict[str, int] = document.get("sizes", {})
        self._known_sizes = set(self._sizes.values())
        self.runs: list[str] = document.get("runs", [])
        """Those whose folders there still have copies of their own."""


def digest_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
