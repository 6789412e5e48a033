"""Serves listings in pages and files in pieces, no request taking long."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Sequence

from . import checkpoints, results
from .interrupted_saves import Witness
from .listing import Entry, version_of
from .protocol import MAX_WAIT
from .state import State

_PAGE = 2000


class Downloads:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lister = ThreadPoolExecutor(1)
        self._snapshots = checkpoints.Snapshots(os.path.join(state.folder, "snapshot"))
        self._token = ""
        self._listing: Future[tuple[list[Entry] | None, list[str]]] = Future()

    def page(self, what: str, token: str, start: int) -> dict[str, Any]:
        """Return part of a listing, which is made once for each token."""
        if token != self._token:
            if start:
                return {"expired": True}
            self._token, self._listing = token, self._lister.submit(self._list, what)
        if not wait([self._listing], MAX_WAIT).done:
            return {"pending": True}
        files, missing = self._listing.result()
        page = [entry._replace(path="") for entry in (files or [])[start : start + _PAGE]]
        return {"entries": page, "total": None if files is None else len(files), "missing": missing}

    def read(self, token: str, pieces: Sequence[Sequence[int]]) -> tuple[dict[str, Any], bytes]:
        """Return pieces of listed files. A piece is left out if its file has changed since."""
        if token != self._token:
            return {"expired": True}, b""
        files = self._listing.result()[0] or []
        parts = [_read(files[index], offset, length) for index, offset, length in pieces]
        return {"fresh": [part is not None for part in parts]}, b"".join(filter(None, parts))

    def _list(self, what: str) -> tuple[list[Entry] | None, list[str]]:
        if what == "results":
            return results.final(self._state)
        if what == "results-so-far":
            return results.so_far(self._state), []
        return self._checkpoint(), []

    def _checkpoint(self) -> list[Entry] | None:
        state, folder = self._state, results.checkpoint_folder(self._state)
        if folder is None:
            return None
        snapshot = self._snapshots.take(folder)
        is_in_doubt = state["ending"] and Witness(folder, state.run_folder).has_doubts()
        return None if is_in_doubt else snapshot


def _read(entry: Entry, offset: int, length: int) -> bytes | None:
    try:
        with open(entry.path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), length, offset)
            same = version_of(os.fstat(file.fileno())) == entry.version
    except FileNotFoundError:
        return None
    return data if same and len(data) == length else None
