"""Fits names and links to a tree that cannot hold them all, so that no file is lost to another."""

from __future__ import annotations

import bisect
import hashlib
import posixpath
import re
from typing import Iterator, Sequence

from .tree import Entry, Tree

OWN_FOLDER = ".podguard"
"""Among a run's results, it holds all that is podguard's."""
_DOUBTFUL = re.compile(r"[^A-Za-z0-9._ +=,@%~()-]")
_LONGEST_PART = 255
_DEEPEST_LINKS = 4


def fitted(
    entries: Sequence[Entry], tree: Tree, reserved: Sequence[str] = (OWN_FOLDER,)
) -> list[tuple[str, Entry]]:
    """Return each name with the entry as the tree can hold it.

    A link that leads outside is left out. Where there are no links, each becomes a copy.
    """
    entries = [e for e in entries if e.link is None or _target_of(e) is not None]
    if not tree.holds_links:
        entries = list(_without_links(entries))
    names = _Names(tree, reserved)
    for entry in sorted(entries, key=lambda e: (names.spelled(e.name) != e.name, e.name)):
        names.held(entry.name)

    def fit(entry: Entry) -> Entry:
        name = names.held(entry.name)
        if entry.link is None:
            return entry if name == entry.name else entry._replace(name=name)
        link = relative_link(name, names.held(_target_of(entry) or ""))
        return entry._replace(name=name, link=link, version=link)

    return [(entry.name, fit(entry)) for entry in entries]


def relative_link(name: str, target: str) -> str:
    return posixpath.relpath(f"/{target}", posixpath.dirname(f"/{name}"))


class _Names:
    def __init__(self, tree: Tree, reserved: Sequence[str]) -> None:
        self._tree = tree
        self._held = {"": ""}
        self._taken = set(map(tree.fold, reserved))

    def spelled(self, name: str) -> str:
        """Return a name with each character that the tree refuses spelled out, as `%5C`."""

        def spell(found: re.Match[str]) -> str:
            if found[0] == "/" or not self._tree.refuses(found[0]):
                return found[0]
            return "".join(f"%{byte:02X}" for byte in _encoded(found[0]))

        return _DOUBTFUL.sub(spell, name)

    def held(self, name: str) -> str:
        if name not in self._held:
            folder, _, last = name.rpartition("/")
            wanted = posixpath.join(self.held(folder), last := self.spelled(last))
            stem, extension = posixpath.splitext(wanted)
            room = self._tree.longest_name - len(_encoded(wanted))
            if room < 0 or len(_encoded(last)) > _LONGEST_PART:
                digest = hashlib.sha256(_encoded(name)).hexdigest()[:12]
                stem = posixpath.join(
                    self.held(folder) if room >= 0 else "", f"{last[:40]}~{digest}"
                )
                wanted = stem + (extension := extension[:12])
            number = 1
            while self._tree.fold(wanted) in self._taken:
                number += 1
                wanted = f"{stem}~{number}{extension}"
            self._taken.add(self._tree.fold(wanted))
            self._held[name] = wanted
        return self._held[name]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _target_of(link: Entry) -> str | None:
    target = posixpath.normpath(posixpath.join(posixpath.dirname(link.name), link.link or ""))
    return None if target.split("/")[0] in ("", "..") else "" if target == "." else target


def _without_links(entries: Sequence[Entry]) -> Iterator[Entry]:
    by_name = {entry.name: entry for entry in entries}
    names = sorted(by_name)

    def copies(entry: Entry, name: str, depth: int) -> Iterator[Entry]:
        if entry.is_file:
            yield entry._replace(name=name)
        elif entry.link is not None and depth and (target := _target_of(entry)):
            if target in by_name:
                yield from copies(by_name[target], name, depth - 1)
            elif not entry.name.startswith(f"{target}/"):  # which would never end
                start, end = (bisect.bisect_left(names, target + each) for each in "/0")
                for below in names[start:end]:
                    yield from copies(by_name[below], name + below[len(target) :], depth - 1)

    for entry in entries:
        yield from copies(entry, entry.name, _DEEPEST_LINKS)
