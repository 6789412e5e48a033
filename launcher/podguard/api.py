"""`podguard.launch` and `podguard.get_run`: the service of `podguard run`, without a terminal."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podguard_entrypoint.errors import UsageError

from .model import run as records
from .model.batch import Batch
from .model.store import Store
from .service import cancellation, resume, settings, watchers
from .service import launch as launching
from .service.job_views import JobViews
from .service.settings import Settings
from .service.watchers import View
from .system import trace

_log = logging.getLogger("podguard")
_log.addHandler(logging.NullHandler())
_launching = threading.Lock()
"""One launch at a time, so that threads do not all reach for the same kept pod."""
_TIME_TO_TAKE_A_POD = 10


@dataclass(frozen=True)
class RunHandle:
    """A run or a batch. It holds only the id, and each property says how things stand now."""

    id: str

    def wait(self) -> RunHandle:
        """Wait for the end, as `podguard attach` does, and return this run.

        A job that fails raises nothing; see `exit_code`. Interrupting the wait leaves it running.
        """
        with self._stored() as (store, work):
            watchers.watcher(store, watchers.reopen(store, work), View()).follow()
        return self

    def cancel(self) -> RunHandle:
        """End the job, collect what there is, delete the pod, also a kept one, and return."""
        with _only_our_errors():
            cancellation.cancel(self.id, View(), discard=False)
        return self

    def logs(self) -> str:
        """Return the output so far: setup's and both of the job's streams, in their order."""
        view = _Recording()
        with self._stored() as (store, work):
            watchers.watcher(store, work, view, JobViews(view)).follow(until=lambda: True)
        return view.data.decode(errors="replace")

    @property
    def report(self) -> dict[str, Any]:
        """What `podguard run --json` prints."""
        with self._stored() as (store, work):
            return watchers.report(store, work)

    @property
    def exit_code(self) -> int | None:
        """That of `podguard run`, or None while the run goes on."""
        code: int | None = self.report["exit_code"]
        return code

    @property
    def results(self) -> Path | str | None:
        """The folder with the results, their bucket's URL, or None if there are none yet."""
        place: str | None = self.report["results"]
        return Path(place) if place and os.path.isabs(place) else place

    @contextlib.contextmanager
    def _stored(self) -> Iterator[tuple[Store, records.Run | Batch]]:
        with _only_our_errors():
            store = Store()
            yield store, store.find_run_or_batch(self.id)


def launch(
    script: str | os.PathLike[str] | None = None,
    args: Sequence[str | float | os.PathLike[str]] = (),
    **options: Any,
) -> RunHandle:
    """Quote a job as `podguard run` does, start it, and return while its pod is being rented.

    The run outlives this process. The plan's warnings go to the logger `podguard`.

    Args:
        script: The script, in the current folder's project. Without one, `args` is the command.
        args: The script's arguments.
        **options: As in `podguard.toml`, such as `gpu="4090"`, `budget=5` or `env={"A": "1"}`.
            They go before variables and that file. None stands for one that is not given.

    Raises:
        PodguardError: The job cannot be planned, and nothing was rented.
    """
    with _only_our_errors(), _launching:
        store = Store()
        request, notes = resume.completed(_settings(script, args, options), store)
        with trace.recording():
            quote = launching.quote_for(request, store)
            for note in (*quote.notes, *notes):
                _log.warning("%s", note)
            work = launching.launch(quote, store)
        deadline = time.monotonic() + _TIME_TO_TAKE_A_POD
        while (keeper := quote.plan.takes_from) and time.monotonic() < deadline:
            if not store.find(keeper).kept:
                break
            time.sleep(0.05)
    return RunHandle(work.id)


def get_run(id: str) -> RunHandle:
    """Return the run or batch with this id or name, however it was started.

    Raises:
        PodguardError: There is no such run.
    """
    with _only_our_errors():
        return RunHandle(Store().find_run_or_batch(str(id)).id)


def _settings(script: object, args: object, options: dict[str, Any]) -> Settings:
    if not isinstance(args, list | tuple):
        raise UsageError("args takes a list, with an item for each argument")
    options = {name: value for name, value in options.items() if value is not None}
    resumed = options.pop("resume", None)
    asked = settings.resolve(
        settings.from_table(options)
        | {
            "script": None if script is None else _text("script", script),
            "arguments": tuple(_text("args", each) for each in args),
            "folder": Path.cwd(),
            "resume": None if resumed is None else str(resumed),
        }
    )
    if asked.request.dry_run:
        raise UsageError("launch makes no dry run; `podguard run --dry-run` does")
    return asked


def _text(what: str, value: object) -> str:
    try:
        return str(value) if isinstance(value, bool) else settings.as_text(value)
    except UsageError as error:
        raise UsageError(f"{what}: {error}") from None


@contextlib.contextmanager
def _only_our_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot use {error.filename or 'a file'}: {error.strerror or error}"
        ) from error


class _Recording(View):
    def __init__(self) -> None:
        self.data = bytearray()

    def output(self, stream: int, data: bytes) -> None:
        self.data += data
