"""The jobs of a batch in one view, each line after its job's number."""

from __future__ import annotations

from ..model.notice import Notice
from ..model.run import Run
from ..system.text import plain
from .watchers import View

_LONGEST_LINE = 1 << 16
_ROUTINE = ("kept", "taken", "uploaded", "collected")
_SAID_ONCE = ("gate-passed", "not-kept", "waiting", "replanned")


class JobViews:
    def __init__(self, view: View) -> None:
        self._view = view
        self._said: set[str] = set()

    def __call__(self, run: Run) -> View:
        return _JobView(run, self._view, self._said)


class _JobView(View):
    """Passes on whole lines only. Of a progress bar that redraws its line, the last state stays."""

    def __init__(self, run: Run, view: View, said: set[str]) -> None:
        self._label = run.id.rpartition("-")[2]
        self._settings = run.plan.job.settings if run.plan.job else {}
        self._view = view
        self._said = said
        self._attempt = 0
        self._unfinished: dict[int, bytes] = {}

    def output(self, stream: int, data: bytes) -> None:
        *lines, rest = (self._unfinished.pop(stream, b"") + data).split(b"\n")
        rest = _last_state(rest) + (b"\r" if rest.endswith(b"\r") else b"")
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            self._unfinished[stream] = rest
        prefix = f"[{self._label}] ".encode()
        if lines:
            self._view.output(stream, b"".join(prefix + _last_state(x) + b"\n" for x in lines))

    def notice(self, notice: Notice) -> None:
        kind, text = notice.event, notice.text
        if kind == "job-ended" or notice.attempt != self._attempt:
            self._attempt = notice.attempt
            self.close()
        if kind in _ROUTINE or (kind in _SAID_ONCE and text in self._said):
            return
        if kind in _SAID_ONCE:
            self._said.add(text)
        elif kind == "job-started":
            values = (f"{name}={plain(value)}" for name, value in self._settings.items())
            text = f"The job starts: {' '.join(values)}"
        self._view.notice(notice._replace(text=text, job=self._label))

    def close(self) -> None:
        for stream in [*self._unfinished]:
            self.output(stream, b"\n")


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]
