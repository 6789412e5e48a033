"""A run's folder at home or in a bucket: its results by name, and the copy that a new pod gets.

    NAME                                    a result
    .podguard/checkpoints/N-M.json          the manifest of a copy that attempt N made
    .podguard/checkpoints/files/N/VERSION   a file of such a copy, which is never written twice
    .before-attempt-N/NAME                  what attempt N was given, and began anew

While the job runs, a copy is a sync and then a manifest, and only then do its files get their
names. So nothing half-sent replaces anything whole. The last copy goes straight to the names.
"""

from __future__ import annotations

import hashlib
import re
from typing import Generic, Iterable, NamedTuple, Sequence, TypeVar

from .manifests import Listing, Manifest, is_of_the_checkpoint, root_of
from .names import OWN_FOLDER, fitted
from .tree import Entry, Progress, StoringTree, Tree, folders_of, lacking, silent, sync

T = TypeVar("T", bound=StoringTree)
EARLIER = ".before-attempt-"
_COPIES = f"{OWN_FOLDER}/checkpoints"
_MANIFEST = re.compile(rf"{re.escape(_COPIES)}/(\d+)-(\d+)\.json")
_STORED = re.compile(rf"{re.escape(_COPIES)}/files/(\d+)/.*")


class DamagedCopyError(Exception):
    pass


class Update(NamedTuple):
    changed: Sequence[str] = ()
    """The names of the files that changed in the pod on the way, and did not arrive."""
    renamed: Sequence[Sequence[str]] = ()
    """Each name that the tree cannot hold, and the one that it has there."""
    set_aside: bool = False
    """Whether there are files in `.before-attempt-N`."""
    is_overtaken: bool = False
    """Whether the next save began to overwrite the checkpoint before that had arrived."""

    def obstacle(self) -> str | None:
        return "is saved anew before it has been copied" if self.is_overtaken else None


class ResultStore(Generic[T]):
    def __init__(self, tree: T) -> None:
        self.tree = tree
        self._parsed: dict[str, Manifest] = {}

    def manifests(self, have: Iterable[str] | None = None) -> list[Manifest]:
        """Return those that count, the oldest first: the last whole one, and all after it."""
        found = filter(None, map(_MANIFEST.fullmatch, self.tree.list() if have is None else have))
        wanted: dict[str, Manifest] = {}
        for match in sorted(found, key=lambda match: (int(match[1]), int(match[2])), reverse=True):
            try:
                wanted[match[0]] = self._parsed.get(match[0]) or self._load(match[0])
            except ValueError:
                raise DamagedCopyError(f"{match[0]} is damaged") from None
            if wanted[match[0]].is_whole:
                break
        self._parsed = wanted
        return list(wanted.values())[::-1]

    def best(self) -> Manifest | None:
        """Return the copy for a job to go on from: the last whole one, or else the last."""
        return max(self.manifests(), key=lambda manifest: manifest.rank, default=None)

    def check(self, manifest: Manifest) -> None:
        """Raise DamagedCopyError if a file of a copy has since been deleted or replaced."""
        have = self.tree.list()
        for entry in (entry for entry in manifest.to_restore() if entry.is_file):
            if entry.path not in have or have[entry.path].size != entry.size:
                fate = "has changed" if entry.path in have else "is gone"
                raise DamagedCopyError(f"its file {entry.path} {fate}")

    def update(
        self,
        listing: Listing,
        attempt: int,
        progress: Progress = silent,
        *,
        source: Tree | None = None,
        is_last: bool = False,
    ) -> Update:
        """Make the folder equal to a pod's listing. If a file has changed, it may be repeated."""
        self.tree.refresh()
        have = self.tree.list()
        before = self.manifests(have)
        if before and before[-1].number[0] > attempt:  # a pod that was given up, and still runs
            return Update()
        stored = {e.version: e.path for m in before for e in m.entries if _is_there(e, have)}
        entries = _with_what_stands(listing, before, stored, is_last=is_last)
        changed: list[str] = []
        is_overtaken = False
        if not is_last:
            changed = self._store(entries, stored, attempt, progress, source)
            is_overtaken = any(is_of_the_checkpoint(e) and e.name in changed for e in entries)
            listing = listing._replace(is_whole=listing.is_whole and not is_overtaken)
            listing = listing._replace(unsettled=[*listing.unsettled, *changed])
            entries = _with_what_stands(listing, before, stored, is_last=False)
        pairs = fitted([entry for entry in entries if entry.name], self.tree)
        shown = [entry for _, entry in pairs]
        self._set_aside(before, entries, listing, attempt)
        self._free_the_names(before, shown, stored, attempt)
        moment = max([listing.taken, *(m.number[1] + 1 for m in before if m.number[0] == attempt)])
        manifest = Manifest((attempt, moment), entries, listing.is_whole, listing.torn)
        if not is_last:
            manifest = self._publish(manifest, stored)
        self._remove_others(before, shown)
        rest = self._show(shown, stored)
        if is_last:
            if failed := sync(rest, self.tree, progress, source=source):
                return Update([name for name, entry in pairs if entry.name in failed])
            manifest = self._publish(manifest, {entry.version: entry.name for entry in shown})
        self._prune([*before, manifest])
        renamed = [(name, entry.name) for name, entry in pairs if name != entry.name]
        set_aside = any(name.startswith(EARLIER) for name in self.tree.list()) if is_last else False
        return Update(changed, renamed, set_aside, is_overtaken)

    def show(self, last: Manifest) -> None:
        """Give the last copy's files their names, in case that was broken off."""
        have = self.tree.list()
        stored = {entry.version: entry.path for entry in last.entries if _is_there(entry, have)}
        self._show([e for _, e in fitted([e for e in last.entries if e.name], self.tree)], stored)

    def inherit(self, entries: Sequence[Entry]) -> None:
        """Begin with a whole copy of files on this machine, as if an attempt 0 had made it."""
        stored: dict[str, str] = {}
        if changed := self._store(entries, stored, 0, silent, None):
            raise DamagedCopyError(f"{changed[0]} changed while it was read")
        self._publish(Manifest((0, 0), entries, is_whole=True), stored)

    def _load(self, name: str) -> Manifest:
        return Manifest.parse(self.tree.load(name))

    def _store(
        self,
        entries: Sequence[Entry],
        stored: dict[str, str],
        attempt: int,
        progress: Progress,
        source: Tree | None,
    ) -> list[str]:
        """Add the files that no copy has to `stored`. Return the names of those that changed."""
        new = {_key(e, attempt): e for e in entries if e.is_file and e.version not in stored}
        wanted = [entry._replace(name=key) for key, entry in new.items()]
        failed = sync(wanted, self.tree, progress, source=source)
        stored.update((entry.version, key) for key, entry in new.items() if key not in failed)
        return [new[key].name for key in failed]

    def _publish(self, manifest: Manifest, stored: dict[str, str]) -> Manifest:
        entries = [e._replace(path=stored[e.version]) if e.is_file else e for e in manifest.entries]
        manifest = manifest._replace(entries=entries)
        self.tree.save(_name_of(manifest), manifest.dump())
        self._parsed[_name_of(manifest)] = manifest
        return manifest

    def _set_aside(
        self, before: list[Manifest], entries: Sequence[Entry], listing: Listing, attempt: int
    ) -> None:
        """Keep the work of earlier pods that this one has replaced without building on it."""
        spared = {*listing.outgrown, *(entry.version for entry in entries)}
        same = {(entry.name, entry.size, entry.modified) for entry in entries}
        have = self.tree.list() if before else {}
        lost = {
            entry.name: entry
            for manifest in _in_force(before)  # so a whole copy's file wins
            for entry in manifest.entries
            if entry.place and _is_there(entry, have)
            if not entry.version.startswith(listing.origin)
            if entry.version not in spared and (entry.name, entry.size, entry.modified) not in same
        }
        aside = [e._replace(name=f"{EARLIER}{attempt}/{name}") for name, e in lost.items()]
        wanted = [entry for _, entry in fitted(aside, self.tree) if entry.name not in have]
        self._link_all(wanted)

    def _free_the_names(
        self, before: list[Manifest], shown: Sequence[Entry], stored: dict[str, str], attempt: int
    ) -> None:
        """Move an earlier pod's last copy off those of its names that are to be written anew."""
        staying = {(entry.name, entry.version) for entry in shown}
        for index, manifest in enumerate(before):
            moving = [
                entry._replace(name=_key(entry, attempt))
                for entry in manifest.entries
                if entry.is_file and stored.get(entry.version) == entry.path
                if not _STORED.fullmatch(entry.path) and (entry.path, entry.version) not in staying
            ]
            self._link_all(moving)
            stored.update((entry.version, entry.name) for entry in moving)
            paths = {e.version: stored.get(e.version, e.path) for e in manifest.entries}
            if any(e.is_file and e.path != paths[e.version] for e in manifest.entries):
                before[index] = self._publish(manifest, paths)

    def _link_all(self, entries: Sequence[Entry]) -> None:
        if failed := self.tree.link(entries):
            raise DamagedCopyError(f"the store refuses to copy a file to {min(failed)}")

    def _remove_others(self, before: list[Manifest], shown: Sequence[Entry]) -> None:
        """Remove the results that an earlier copy has named, and this one does not."""
        have, wanted = self.tree.list(), {entry.name for entry in shown}
        named = {name for name, entry in have.items() if entry.version}
        for manifest in before if len(named) < len(have) else ():
            named.update(
                e.name for _, e in fitted([e for e in manifest.entries if e.name], self.tree)
            )
        others = (named & have.keys()) - wanted
        self.tree.remove([n for n in others if not n.startswith((f"{OWN_FOLDER}/", EARLIER))])

    def _show(self, shown: Sequence[Entry], stored: dict[str, str]) -> list[Entry]:
        """Give what is stored its name, and return the files that have yet to get theirs."""
        wanted = lacking(shown, self.tree.list())
        self.tree.write([entry for entry in wanted if not entry.is_file], silent)
        files = [e for e in wanted if e.is_file and stored.get(e.version) != e.name]
        at_hand = [e._replace(path=stored[e.version]) for e in files if e.version in stored]
        failed = self.tree.link(at_hand)
        return [entry for entry in files if entry.name in failed or entry.version not in stored]

    def _prune(self, manifests: list[Manifest]) -> None:
        """Delete what only older copies need, but nothing of a later attempt."""
        newest, kept = manifests[-1], _in_force(manifests)
        needed = {_name_of(manifest) for manifest in kept}
        needed.update(entry.path for manifest in kept for entry in manifest.entries)
        have = self.tree.list()
        for pattern in (_MANIFEST, _STORED):  # a manifest must not outlast its files
            found = filter(None, map(pattern.fullmatch, have.keys() - needed))
            self.tree.remove([each[0] for each in found if int(each[1]) <= newest.number[0]])


def _in_force(manifests: list[Manifest]) -> list[Manifest]:
    """Return the newest copy, and then the best one. A lost pod may have left others undeleted."""
    return [manifests[-1], max(manifests, key=lambda manifest: manifest.rank)] if manifests else []


def _with_what_stands(
    listing: Listing, before: list[Manifest], stored: dict[str, str], *, is_last: bool
) -> list[Entry]:
    """Return a listing's entries, with the last copy of each file that it cannot give."""
    unsettled = set(listing.unsettled)
    entries = [entry for entry in listing.entries if entry.name not in unsettled]
    if not before:
        return entries
    if not (listing.is_whole or is_last) and before[0].is_whole:  # a save is under way
        saved = {e.name: e for e in before[0].checkpoint if e.is_file and e.version in stored}
        entries = [saved.get(entry.name, entry) for entry in entries]
    names = {entry.name for entry in entries}
    taken = names | folders_of(names)
    standing = (e for e in before[-1].entries if e.name in unsettled or root_of(e) in listing.wiped)
    return entries + [
        entry
        for entry in standing
        if entry.version in stored or not entry.is_file
        if not (entry.name and (entry.name in taken or folders_of([entry.name]) & names))
    ]


def _is_there(entry: Entry, have: dict[str, Entry]) -> bool:
    """Whether a copy's file is still stored. A bucket knows the versions only of its own pod."""
    found = have.get(entry.path) if entry.is_file else None
    return bool(found and found.size == entry.size and found.version in ("", entry.version))


def _key(entry: Entry, attempt: int) -> str:
    digest = hashlib.sha256(ascii(entry.version).encode()).hexdigest()
    return f"{_COPIES}/files/{attempt}/{digest[:24]}"


def _name_of(manifest: Manifest) -> str:
    return f"{_COPIES}/{manifest.number[0]}-{manifest.number[1]}.json"
