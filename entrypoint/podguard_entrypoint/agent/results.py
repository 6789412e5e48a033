"""A job's results: all that it wrote in the pod, but for caches, installed software and logins."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
from collections import Counter
from typing import Callable, Iterable, Iterator, Mapping

from ..files.local import entry_at, open_unnoticed
from ..files.manifests import DELETED, Listing
from ..files.names import relative_link
from ..files.tree import Entry, folders_of, is_within
from ..protocol.messages import ELSEWHERE
from . import baseline
from .places import Places, Statuses, below, statuses_under
from .state import AgentState

_MOST_NAMED = 20
_LARGEST_LOGIN = 1 << 16
_NAME_OF_A_LOGIN = re.compile(
    r"/\.(ssh|aws|gnupg|kube|docker|azure|config/gcloud)/|"
    r"/\.?(netrc|pypirc|(git-)?credentials)(\.\w+)?$|/(access_)?token$"
)
_TEXT_OF_A_LOGIN = re.compile(
    rb"PRIVATE KEY-----|(?i:password[\"']?\s*[:=]"
    rb"|(token|secret|(api_?|access_|\b)key|auth)[\"']?\s*[:=]\s*[\"']?[\w+/=.-]{16})"
)


class Results:
    """One look at the pod. A file keeps its name in the job's folder, or the link's to it."""

    def __init__(self, state: AgentState, checkpoint: Statuses) -> None:
        """`checkpoint` has its files as they were a moment ago."""
        self._state = state
        self.places = places = Places(state)
        self._baseline, self._scan = baseline.load(state), places.scan()
        self.caches = {*self._scan.caches, *filter(os.path.exists, places.caches)}
        self._made = {
            path: status
            for path, status in self._scan.files.items()
            if self._baseline.get(path) != baseline.stamp(status)
        }
        self._aliases: dict[str, str] = {}
        """The name of each folder outside the job's that is asked for, or linked to."""
        self._follow_links()
        named, self._missing = self._named()
        self._is_narrowed = bool(state.settings and state.settings.collect and not self._missing)
        if top := places.checkpoint:
            given = (state.settings and state.settings.checkpoint_dir) or ""
            self._add_alias(os.path.join(state.job_folder, os.path.expanduser(given)), given)
            self._made = {p: each for p, each in self._made.items() if not is_within(p, top)}
            named.update(checkpoint)
        self._wanted = named if self._is_narrowed else {**self._made, **named}
        for path in [path for path in self._wanted if path not in named and self._is_a_login(path)]:
            del self._wanted[path]

    def add(self, path: str, name: str) -> None:
        """Count a file in a cache as a result, since the job has moved it there."""
        with contextlib.suppress(FileNotFoundError):
            self._wanted[path], self._aliases[path] = os.stat(path), name

    def files(self) -> Statuses:
        return self._wanted

    def listing(self, limit: float, version_of: Callable[[Entry], str]) -> Listing:
        """List the results. Those that lie elsewhere come up to `limit` bytes, by whole folders."""
        names = self._names()
        too_large = _beyond(limit, {p: self._wanted[p] for p in names if self._is_elsewhere(p)})
        entries = []
        for path, name in names.items():
            with contextlib.suppress(FileNotFoundError):
                if path not in too_large:
                    entry = entry_at(path, name, self._wanted[path])
                    entries.append(entry._replace(place=self.places.place_of(path)))
        links = [entry for entry in entries if entry.link is not None]
        entries = [entry for entry in entries if entry.is_file]
        elsewhere = (e for e in entries if self._is_elsewhere(e.path))
        room = limit - sum(entry.size for entry in elsewhere)
        entries += self._empty_folders()
        entries += self._links_as_results(links, entries, room)
        entries = [
            e._replace(version=version_of(e) if e.is_file else e.link or "") for e in entries
        ]
        left = {p: each for p, each in self._made.items() if p not in self._wanted}
        at_risk = {p: each for p, each in too_large.items() if not self.places.outlasts_the_pod(p)}
        return Listing(
            [*entries, *map(self._link_as_it_is, links), *self._deletions()],
            unsettled=[names[path] for path in too_large],
            missing=self._missing,
            left=self._sizes({**left, **too_large}),
            too_large=self._sizes(at_risk),
        )

    def _follow_links(self) -> None:
        """Name what the job wrote behind a link in its folder as the job did.

        A link to a part of another link's folder names nothing, and stays a link.
        """
        job = self._state.job_folder
        links = (p for p, each in self._scan.files.items() if stat.S_ISLNK(each.st_mode))
        for real, path in sorted((os.path.realpath(p), p) for p in links if is_within(p, job)):
            if os.path.isdir(real) and not (is_within(job, real) or self._alias_of(real)):
                self._add_alias(path)
                if self.places.outlasts_the_pod(real) and real not in self._scan.folders:
                    self._made.update(self._written_since_the_start(real))

    def _written_since_the_start(self, folder: str) -> Statuses:
        """Of the rest of a network volume there is no baseline, so there a file's age tells."""
        if any(is_within(folder, cache) for cache in self.caches):
            return {}
        start = os.stat(baseline.path_on_the_volume(self._state)).st_mtime_ns
        return {p: each for p, each in statuses_under(folder).items() if each.st_ctime_ns >= start}

    def _add_alias(self, path: str, given: str = "") -> None:
        """Name a place outside the job's folder by the link or absolute path that is given."""
        real, path, job = os.path.realpath(path), os.path.normpath(path), self._state.job_folder
        if is_within(real, job):
            return
        name = path.lstrip("/") if os.path.isabs(given) else self._name_elsewhere(real)
        self._aliases.setdefault(real, below(path, job) if is_within(path, job) else name)

    def _named(self) -> tuple[Statuses, list[str]]:
        """Return what --collect names, and its patterns that match nothing that the job wrote."""
        job, named, missing = self._state.job_folder, {}, []
        for pattern in self._state.settings.collect if self._state.settings else ():
            exact = os.path.join(job, os.path.expanduser(pattern))
            wild = os.path.join(glob.escape(job), os.path.expanduser(pattern))
            found: Statuses = {}
            for path in [exact] if os.path.exists(exact) else glob.glob(wild, recursive=True):
                self._add_alias(path, pattern)
                found.update(statuses_under(os.path.realpath(path)))
                if os.path.islink(path) and is_within(path, job):
                    found[os.path.normpath(path)] = os.lstat(path)
            named.update(found)
            if all(self._baseline.get(p) == baseline.stamp(each) for p, each in found.items()):
                missing.append(pattern)  # and a typo must not cost the results
        return named, missing

    def _is_a_login(self, path: str) -> bool:
        return is_a_login(path, self.places.home) and self.places.root_of(path).name == "home"

    def _alias_of(self, path: str) -> str | None:
        tops = (top for top in self._aliases if is_within(path, top))
        return max(tops, key=len, default=None)

    def _is_elsewhere(self, path: str) -> bool:
        return not (is_within(path, self._state.job_folder) or self._alias_of(path))

    def _name_of(self, path: str) -> str:
        if (top := self._alias_of(path)) and not is_within(self._state.job_folder, top):
            return f"{self._aliases[top]}/{below(path, top)}".rstrip("/")
        if is_within(path, self._state.job_folder):
            return below(path, self._state.job_folder)
        return self._name_elsewhere(path)

    def _name_elsewhere(self, path: str) -> str:
        root = self.places.root_of(path)
        return f"{ELSEWHERE}/{root.name}/{below(path, root.path)}".rstrip("/")

    def _names(self) -> dict[str, str]:
        """Return a name of its own for each path, those in the job's folder choosing first."""
        names: dict[str, str] = {}
        taken = set()
        for path in sorted(
            self._wanted, key=lambda p: (not is_within(p, self._state.job_folder), p)
        ):
            name = self._name_of(path)
            if not stat.S_ISLNK(self._wanted[path].st_mode):
                while name in taken:
                    name += "~"
                taken.add(name)
            names[path] = name
        return names

    def _empty_folders(self) -> Iterator[Entry]:
        """Outside the job's folder they are no results, but the next pod needs them."""
        scan = self._scan
        full = folders_of((*scan.files, *scan.folders, *scan.software, *scan.caches))
        new = sorted(scan.folders - full - self._baseline.keys())
        if self._is_narrowed:
            return
        for path in new:
            place = self.places.place_of(path, may_be_the_checkpoint=False)
            name = self._name_of(path) if place.startswith("job:") else ""
            yield Entry(name, mode=stat.S_IFDIR | 0o755, place=place)

    def _links_as_results(
        self, links: list[Entry], others: list[Entry], room: float
    ) -> Iterator[Entry]:
        """Keep a link whose target is a result too. Otherwise a file's content takes its place.

        That is not the job's work, so it comes only as far as there is room, and holds no pod.
        """
        names = {entry.name for entry in others}
        names |= {"", *folders_of(entry.name for entry in (*others, *links))}  # "" is the top
        for link in (link for link in links if link.name not in names):
            real = os.path.realpath(link.path)
            target = self._name_of(real)
            is_dangling = not os.path.lexists(real) and is_within(real, self._state.job_folder)
            if target != link.name and (target in names or is_dangling):
                yield link._replace(link=relative_link(link.name, target), place="")
            elif (
                os.path.isfile(real) and not is_within(real, "/proc") and not self._is_a_login(real)
            ):
                place = "" if real in self._baseline else self.places.place_of(real)
                entry = entry_at(real, link.name)._replace(place=place)
                is_shared = self.places.outlasts_the_pod(real) and not is_within(
                    real, self._state.run_folder
                )
                if entry.size <= room and not is_shared:
                    room -= entry.size
                    yield entry

    def _link_as_it_is(self, link: Entry) -> Entry:
        """Return the link for the next pod. An absolute target becomes a slash and a place."""
        target = link.link or ""
        if os.path.isabs(target):
            target = f"/{self.places.place_of(target, may_be_the_checkpoint=False)}"
        return Entry("", mode=link.mode, link=target, place=link.place)

    def _deletions(self) -> Iterator[Entry]:
        scan = self._scan
        gone = self._baseline.keys() - scan.files.keys() - scan.folders - scan.software
        if self._is_narrowed:
            return
        for path in sorted(gone):
            was_a_file = self._baseline[path] != baseline.FOLDER
            if not os.path.lexists(path) or (was_a_file and path in scan.folders):
                place = self.places.place_of(path, may_be_the_checkpoint=False)
                yield Entry("", mode=DELETED, place=place)

    def _sizes(self, files: Statuses) -> dict[str, int]:
        sizes = {path: s.st_size for path, s in files.items() if stat.S_ISREG(s.st_mode)}
        return largest_first(self.places, sizes)


def is_a_login(path: str, home: str) -> bool:
    """Whether a file looks like a credential that a tool has saved in the home folder."""
    if not (path.startswith(f"{home}/.") or (path.endswith(".conf") and is_within(path, home))):
        return False
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError), open_unnoticed(path) as file:
        text = file.read(_LARGEST_LOGIN)
        looks_so = _NAME_OF_A_LOGIN.search(path) or _TEXT_OF_A_LOGIN.search(text)
        return bool(looks_so) and len(text) < _LARGEST_LOGIN
    return True


def largest_first(places: Places, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the bytes of each file or, if they are many, of each top folder, for people."""
    totals: Counter[str] = Counter()
    for path, size in sizes.items():
        root = places.root_of(path)
        top = "".join(below(path, root.path).partition("/")[:2])
        totals[
            places.shown(path) if len(sizes) <= _MOST_NAMED else os.path.join(root.shown, top)
        ] += size
    largest = dict(totals.most_common(_MOST_NAMED))
    if rest := len(totals) - len(largest):
        largest[f"{rest} more"] = sum(totals.values()) - sum(largest.values())
    return largest


def _beyond(limit: float, files: Statuses) -> Statuses:
    """Return the files that do not fit. A folder's fit together, and the newest folder first."""
    folders: dict[str, list[str]] = {}
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        folders.setdefault(os.path.dirname(path), []).append(path)
    beyond: list[str] = []
    for paths in folders.values():
        if (size := _total(files[path] for path in paths)) <= limit:
            limit -= size
        else:
            beyond += paths
    return {path: files[path] for path in beyond}


def _total(statuses: Iterable[os.stat_result]) -> int:
    return sum(status.st_size for status in statuses)
