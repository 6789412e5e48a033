"""A run's debug log: each call to a provider, and whatever was passed over or retried.

It has one JSON object a line. Notes go to the log that `recording` has opened in this thread, and
without one they go nowhere.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import os
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

FILE = "debug.log"
_SHORTEST_SECRET, _LONGEST_VALUE = 6, 4000
_LOGIN_IN_A_URL = re.compile(r"(?<=://)[^/@\s]+@")
_secrets: set[str] = set()


@dataclass
class _Log:
    path: Path | None
    waiting: list[dict[str, Any]] | None
    """The notes of a plan, whose run has no folder yet."""
    repeats: Counter[tuple[str, str]] = field(default_factory=Counter)


_current: contextvars.ContextVar[_Log | None] = contextvars.ContextVar("debug_log", default=None)


@contextlib.contextmanager
def recording(path: Path | None = None) -> Iterator[None]:
    """Write the block's notes to a file. Without one, hold them until `keep_in` has named it."""
    log = _Log(path, None if path else [])
    token = _current.set(log)
    try:
        yield
    finally:
        _current.reset(token)
        if log.path and log.waiting:
            _write(log.path, log.waiting)


def keep_in(path: Path) -> None:
    if (log := _current.get()) and log.path is None:
        log.path = path


def carried(function: Callable[P, T]) -> Callable[P, T]:
    """Return a function for another thread, whose notes go to this thread's log."""
    context = contextvars.copy_context()
    return lambda *arguments, **options: context.copy().run(function, *arguments, **options)


def hide(*secrets: str | None) -> None:
    """Keep these values out of every log, wherever they turn up."""
    _secrets.update(each for each in secrets if each and len(each) >= _SHORTEST_SECRET)


def note(event: str, **fields: Any) -> None:
    if (log := _current.get()) is None:
        return
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    entry = {"time": time, "event": event, "pid": os.getpid(), **fields}
    if log.waiting is not None:
        log.waiting.append(entry)
    elif log.path:
        _write(log.path, [entry])


def note_error(error: BaseException, event: str = "passed-over") -> None:
    """Note an error that was caught. One that keeps coming is noted ever more rarely."""
    if (log := _current.get()) is None:
        return
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    place = f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}" if frame else ""
    text = f"{type(error).__name__}: {error}"
    log.repeats[place, text] += 1
    if (times := log.repeats[place, text]).bit_count() == 1:
        note(event, error=text, place=place, times=times)


def note_crash(error: BaseException) -> None:
    """Note an error of podguard's own, with its traceback."""
    note("crashed", error=repr(error), traceback=traceback.format_exception(error))


class passing_over:  # noqa: N801
    """Like `contextlib.suppress`, but the error leaves a note."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        if error is None or not isinstance(error, self._kinds):
            return False
        note_error(error)
        return True


def _write(path: Path, entries: list[dict[str, Any]]) -> None:
    lines = "".join(json.dumps(_masked(entry)) + "\n" for entry in entries)
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        written = file.write(lines.encode())
        if written < len(lines):  # the disk is full, and half a line would spoil the next
            file.truncate(file.tell() - written)


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_masked, value)]
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return _LOGIN_IN_A_URL.sub("[login]@", text)[:_LONGEST_VALUE]
