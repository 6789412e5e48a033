"""What a job's files were at one moment: as its pod lists them, and as a stored copy names them."""

from __future__ import annotations

import hashlib
import json
import stat
from typing import Any, Mapping, NamedTuple, Sequence

from .tree import Entry

FORMAT = 2
CHECKPOINT = "checkpoint"
"""The root of the places of a checkpoint's files. A place is a root, a colon and a path."""
QUIET = 1.0
"""For so many seconds a checkpoint of several files must have stood still."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
DELETED = 0
"""The mode of an entry that stands for a file which the job found and has removed."""


class Listing(NamedTuple):
    """An entry without a name is no result, and only serves to put the job on another pod."""

    entries: Sequence[Entry] = ()
    taken: int = 0
    """When, in milliseconds."""
    origin: str = ""
    """What the version of each file starts with that this pod's job has written."""
    is_whole: bool = False
    """Whether it has a checkpoint, and no save was under way."""
    obstacle: str | None = None
    """Why not. It completes a sentence about the checkpoint."""
    unsettled: Sequence[str] = ()
    """The names of the files that cannot be taken now, whose last copy is to stand."""
    torn: Sequence[str] = ()
    """The names of the files of a save that was cut short, or may have been."""
    wiped: Sequence[str] = ()
    """The roots that a restart has emptied, whose last copy is to stand too."""
    outgrown: Sequence[str] = ()
    """The versions that the pod was given, and that may go once the job has replaced them."""
    started_over: bool = False
    """Whether the job has replaced the checkpoint that it was given without reading it."""
    missing: Sequence[str] = ()
    """The --collect patterns that matched nothing."""
    left: Mapping[str, int] = {}
    """The bytes of what the job made and is not listed, by path."""
    caches: Mapping[str, int] = {}
    too_large: Mapping[str, int] = {}
    """That part of `left` which only its size keeps out, and which would go with the pod."""


class Manifest(NamedTuple):
    """A copy exists only once its manifest does. The path of each file is its stored name."""

    number: tuple[int, int]
    """The attempt, and the moment. Of two copies of a run, the higher is the newer."""
    entries: Sequence[Entry]
    is_whole: bool = False
    torn: Sequence[str] = ()

    @property
    def rank(self) -> list[int]:
        """What is greater for the better copy to go on from, wherever the two are kept."""
        return [self.is_whole, *self.number]

    @property
    def checkpoint(self) -> list[Entry]:
        return list(filter(is_of_the_checkpoint, self.entries))

    def to_restore(self) -> list[Entry]:
        return [e for e in self.entries if e.place and e.name not in self.torn]

    def dump(self) -> bytes:
        def describe(entry: Entry) -> dict[str, Any]:
            common = {"name": entry.name, "place": entry.place, "mode": entry.mode}
            if not entry.is_file:
                return common if entry.link is None else {**common, "link": entry.link}
            own = {"key": entry.path, "size": entry.size, "time_ns": entry.modified}
            return {**common, **own, "version": entry.version}

        document = {"format": FORMAT, "number": self.number, "is_whole": self.is_whole}
        files = [describe(entry) for entry in self.entries]
        return json.dumps({**document, "torn": self.torn, "files": files}).encode()

    @classmethod
    def parse(cls, text: bytes) -> Manifest:
        """Raises ValueError."""
        try:
            document = json.loads(text)
            document = _from_format_1(document) if document["format"] == 1 else document
            entries = [
                Entry(
                    *(row["name"], row.get("size", 0), row.get("time_ns", 0), row["mode"]),
                    *(row.get("link"), row.get("version", ""), row["place"], row.get("key", "")),
                )
                for row in document["files"]
            ]
            attempt, moment = document["number"]
            return cls((attempt, moment), entries, document["is_whole"], document["torn"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"this is no manifest: {error!r}") from None


def digest_of(listing: Listing) -> str:
    """Return what is the same for two listings of the same files."""
    rows = sorted((e.name, e.place, e.version, e.link or "") for e in listing.entries)
    return hashlib.sha256(ascii((rows, listing.is_whole, listing.unsettled)).encode()).hexdigest()


def pause_between_copies(age: float, took: float) -> float:
    """Copy often while the job is young and later once a minute, and at most half of the time."""
    return min(max(age / 20, took - 2 * QUIET, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def root_of(entry: Entry) -> str:
    return entry.place.partition(":")[0]


def is_of_the_checkpoint(entry: Entry) -> bool:
    return root_of(entry) == CHECKPOINT


def _from_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """That format named only a checkpoint's files. A bucket may be read-only, so it stays."""

    def convert(row: dict[str, Any]) -> dict[str, Any]:
        kind = stat.S_IFLNK if "link" in row else stat.S_IFREG
        renamed = {"time_ns": int(row.get("time", 0) * 1e9), "version": row.get("key", "")}
        place = f"{CHECKPOINT}:{row['name']}"
        return {**row, **renamed, "mode": kind | row.get("mode", 0), "place": place}

    return {**document, "files": map(convert, document["files"]), "is_whole": True, "torn": ()}
