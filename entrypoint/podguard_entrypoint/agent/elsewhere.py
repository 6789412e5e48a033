"""What a job made outside its results, which deleting the pod would destroy."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections import Counter
from typing import Callable, Container, Iterable, Iterator, NamedTuple

from .listing import MOST_LOOKED_AT, Entry, is_environment, is_kind, is_within, scan
from .protocol import ELSEWHERE
from .state import AgentState

_LARGEST_COMPANION, _MOST_COMPANIONS = 64 << 20, 200
_MOST_NAMED = 20
_LONGEST_SEARCH_FOR_MODELS = 60
_AGENTS_FILES = ("attempt-", "baseline.json", "checkpoint.json", "finished.json", "inputs.jsonl")


class SearchRoot(NamedTuple):
    path: str
    shown: str
    """How people write its path."""
    name: str
    """Its folder among the results."""


class Found(NamedTuple):
    models: list[Entry]
    """Model and checkpoint files, with the settings that lie beside them."""
    others: list[Entry]
    unsearched: list[str]


def search(
    state: AgentState,
    is_made: Callable[[Entry], bool],
    listed: Container[str],
    were_results: Container[str],
) -> Found:
    """Return what the job made, but for known caches and the files whose paths are `listed`.

    A file that was a result before the job moved it away counts as a model, whatever its name.
    """

    def is_model(entry: Entry) -> bool:
        return is_kind("models", entry.name) or entry.stamp in were_results

    places, unsearched = _places(state), []
    found: list[Entry] = []
    for place in places:
        entries = _scan(place, state, {other.path for other in places})
        found += filter(is_made, itertools.islice(entries, MOST_LOOKED_AT))
        deadline = time.monotonic() + _LONGEST_SEARCH_FOR_MODELS
        for entry in entries:  # a data set must not hide a model
            unsearched += [place.shown] if place.shown not in unsearched else []
            found += [entry] if is_model(entry) and is_made(entry) else []
            if time.monotonic() > deadline:
                break
    made = [e for e in _with_links_followed(found) if e.path not in listed and is_made(e)]
    candidates = [entry for entry in made if not _stays_anyway(entry, state)]
    models = set(filter(is_model, candidates))
    models |= set(_companions(models, [e for e in candidates if e not in models]))
    return Found(sorted(models), [entry for entry in made if entry not in models], unsearched)


def within(limit: float, models: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Part models into those that fit and those that do not, by whole folders, the newest first."""
    folders: dict[str, list[Entry]] = {}
    for entry in sorted(models, key=lambda entry: -entry.modified):
        folders.setdefault(os.path.dirname(entry.name), []).append(entry)
    fitting: list[Entry] = []
    too_large: list[Entry] = []
    for files in folders.values():
        size = sum(entry.size for entry in files)
        (fitting if size <= limit else too_large).extend(files)
        limit -= size if size <= limit else 0
    return fitting, too_large


def sizes(state: AgentState, entries: list[Entry]) -> dict[str, int]:
    """Return the bytes of each file or, if they are many, of each top folder, the largest first."""
    places = _places(state)
    totals: Counter[str] = Counter()
    for entry in entries:
        place = next(place for place in places if is_within(entry.name, place.name))
        below = os.path.relpath(entry.name, place.name)
        folder, slash, _ = below.partition("/")
        shown = below if len(entries) <= _MOST_NAMED else folder + slash
        totals[os.path.join(place.shown, shown)] += entry.size
    largest = dict(totals.most_common(_MOST_NAMED))
    if rest := len(totals) - len(largest):
        largest[f"{rest} more"] = sum(totals.values()) - sum(largest.values())
    return largest


def _places(state: AgentState) -> list[SearchRoot]:
    """Return the folders to search.

    A network volume outlasts the pod and other runs write to it, so it is not searched.
    """
    temporary = os.environ.get("TMPDIR") or "/tmp"
    places = [
        (state.job_folder, "", "job"),
        (state.run_folder, "..", "parent"),
        (os.path.expanduser("~"), "~", "home"),
        (temporary, temporary, "tmp"),
        *([] if state.plan and state.plan.lasting_volume else [(state.volume,) * 2 + ("volume",)]),
        *([("/", "/", "disk")] if state.has_own_container else []),
    ]
    unique: dict[str, SearchRoot] = {}
    for path, shown, name in places:
        real = os.path.realpath(path)
        unique.setdefault(real, SearchRoot(real, shown, f"{ELSEWHERE}/{name}"))
    return list(unique.values())


def _scan(place: SearchRoot, state: AgentState, other_places: set[str]) -> Iterator[Entry]:
    def is_ours(path: str) -> bool:
        folder, name = os.path.split(path)
        is_in_run = folder == state.run_folder and name.startswith(_AGENTS_FILES)
        return is_in_run or name == ".podguard-agent"

    def enter(path: str, _: str) -> bool:
        if path == place.path:
            return True
        is_apart = path in other_places or path == state.volume or is_ours(path)
        is_cache = is_kind("caches", path) or os.path.exists(os.path.join(path, "CACHEDIR.TAG"))
        is_skipped = is_apart or is_cache or is_kind("system", path) or is_environment(path)
        return not is_skipped and os.access(path, os.R_OK | os.X_OK)

    with contextlib.suppress(PermissionError):  # the job could not have written there either
        for entry in scan(place.path, place.name, enter):
            is_skipped = is_ours(entry.path) or is_kind("caches", entry.path)
            if (entry.size or entry.link) and not is_skipped:
                yield entry


def _with_links_followed(entries: list[Entry]) -> Iterable[Entry]:
    """Return each file once. One that only a link leads to, as into a cache, takes its name."""
    files = {entry.path: entry for entry in entries if entry.link is None}
    for link in (entry for entry in entries if entry.link and is_kind("models", entry.name)):
        with contextlib.suppress(OSError):
            for file in scan(os.path.realpath(link.path), link.name, lambda *_: False):
                if file.size and "/models--" not in file.path:
                    files.setdefault(file.path, file)
    return files.values()


def _stays_anyway(entry: Entry, state: AgentState) -> bool:
    """Whether it was left out of the results on purpose, or can be downloaded again."""
    if is_within(entry.path, state.job_folder) or "/.cache/" in entry.name:
        return True
    folder, below = os.path.split(entry.path)
    while folder != "/":  # huggingface_hub keeps such a note on each file that it has fetched
        note = f"{folder}/.cache/huggingface/download/{below}.metadata"
        if os.path.exists(note):
            return entry.modified <= os.stat(note).st_mtime_ns / 1e9  # or the job saved over it
        folder, name = os.path.split(folder)
        below = f"{name}/{below}"
    return False


def _companions(models: set[Entry], others: list[Entry]) -> Iterator[Entry]:
    """Yield the small files that are needed to load these models.

    They may lie anywhere under a model's folder, or under the one above as in a diffusers pipeline.
    Where they are so many as to be data, only the settings right beside the model are taken.
    """
    small = [e for e in others if e.size <= _LARGEST_COMPANION or "onnx" in e.name[-10:]]
    counts = Counter(folder for entry in small for folder in _folders_above(entry))
    beside = {os.path.dirname(model.name) for model in models}
    around = {folder for model in models for folder in _folders_above(model)[:2]}
    whole = {folder for folder in around if counts[folder] <= _MOST_COMPANIONS}
    for entry in small:
        is_setting = os.path.dirname(entry.name) in beside and is_kind("companions", entry.name)
        if is_setting or whole.intersection(_folders_above(entry)):
            yield entry


def _folders_above(entry: Entry) -> list[str]:
    """Return a file's folders, from the nearest up to, but without, the search root."""
    parts = entry.name.split("/")
    return ["/".join(parts[:end]) for end in range(len(parts) - 1, 2, -1)]
