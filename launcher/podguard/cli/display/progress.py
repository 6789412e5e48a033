"""A run as it happens: podguard's events on standard error, the job's output where it wrote it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections import deque
from datetime import UTC, datetime

from podguard_entrypoint.gate.report import render_finding, wants_colour
from podguard_entrypoint.protocol import wire

from ... import providers
from ...model.batch import Batch
from ...model.notice import Notice
from ...model.run import Run
from ...service.watchers import View
from .console import paint

_STYLES = {"warning": "yellow", "success": "green"}
_PAUSES, _PAUSES_WHILE_RUNNING = (3, 30), (60, 600)
"""The seconds until an activity is first mentioned, and until it is mentioned again."""
_QUIET = 0.3


class OutputOnly(View):
    """Shows the job's output and nothing else. The other views add to it."""

    has_reader = True
    write_failed = False

    def output(self, stream: int, data: bytes) -> None:
        target = sys.stdout if stream == wire.STDOUT else sys.stderr
        try:
            target.buffer.write(data)
            target.buffer.flush()
        except OSError as error:  # `| head` or a full disk is no reason to stop watching the run
            os.dup2(os.open(os.devnull, os.O_WRONLY), target.fileno())
            self.has_reader = False
            if not isinstance(error, BrokenPipeError):
                self.write_failed = True
                _tell(f"podguard: cannot write the job's output: {error.strerror}")

    def note(self, text: str) -> None:
        self.notice(Notice("note", text))


class Lines(OutputOnly):
    def __init__(self, *, simulated: bool) -> None:
        self._prefix = "podguard (simulated):" if simulated else "podguard:"
        self._activity = ("", 0.0)

    def notice(self, notice: Notice) -> None:
        findings, text = notice.findings, notice.text
        if any(finding.message == text for finding in findings):
            text = "This pod cannot run the job."
        text = f"[{notice.job}] {text}" if notice.job else text
        self._print(paint(text, _STYLES.get(notice.level), sys.stderr))
        for finding in findings:
            _tell(render_finding(finding, colour=wants_colour(sys.stderr)))

    def activity(self, text: str) -> None:
        """Show what the run is doing.

        Without a terminal to redraw, mention only what has been going on for a while.
        """
        topic, now = text.partition(":")[0], time.monotonic()
        first, then = _PAUSES_WHILE_RUNNING if topic == "Running" else _PAUSES
        if topic != self._activity[0]:
            self._activity = (topic, now + first)
        elif now >= self._activity[1] and text not in ("", "Running"):
            self._activity = (topic, now + then)
            self._print(f"{text} ...")

    def _print(self, text: str) -> None:
        _tell(f"{paint(self._prefix, 'dim', sys.stderr)} {text}")


class Terminal(Lines):
    """Adds a spinner, which gives way whenever there is anything else to show."""

    def __init__(self, *, simulated: bool) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        super().__init__(simulated=simulated)
        self._spinner = Spinner("dots")
        self._live = Live(
            self._spinner,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._at_line_start = True
        self._last_output = 0.0

    def output(self, stream: int, data: bytes) -> None:
        self.close()
        super().output(stream, data)
        self._at_line_start, self._last_output = data.endswith(b"\n"), time.monotonic()

    def notice(self, notice: Notice) -> None:
        self.close()
        if not self._at_line_start:
            print(file=sys.stderr)
            self._at_line_start = True
        super().notice(notice)

    def activity(self, text: str) -> None:
        from rich.text import Text

        would_flicker = (
            text.startswith("Running:") and time.monotonic() - self._last_output < _QUIET
        )
        if text in ("", "Running") or would_flicker or not self._at_line_start:
            self.close()
        else:
            self._spinner.update(text=Text(text, no_wrap=True, overflow="ellipsis"))
            self._live.start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()


class JsonLines(OutputOnly):
    def __init__(self, run_id: str, *, simulated: bool) -> None:
        self._of_the_run = {"run": run_id, "simulated": simulated}
        self._line_is_open: dict[int, bool] = {}

    def output(self, stream: int, data: bytes) -> None:
        super().output(stream, data)
        stream = stream if stream == wire.STDOUT else wire.STDERR
        self._line_is_open[stream] = not data.endswith(b"\n")

    def close(self) -> None:
        self._end_line(wire.STDOUT)

    def _end_line(self, stream: int) -> None:
        """JSON starts on a line of its own, although the job has left one unfinished."""
        if self._line_is_open.get(stream):
            self.output(stream, b"\n")

    def notice(self, notice: Notice) -> None:
        self._end_line(wire.STDERR)
        line = {
            **self._of_the_run,
            "level": notice.level,
            "text": notice.text,
            "findings": [finding.to_json() for finding in notice.findings],
            **({"job": notice.job} if notice.job else {}),
            "event": notice.event,
            "timestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        _tell(json.dumps(line))


def view_for(run: Run | Batch, *, as_json: bool) -> OutputOnly:
    simulated = providers.is_simulated(run.plan.endpoint)
    if as_json:
        return JsonLines(run.id, simulated=simulated)
    return (Terminal if wants_colour(sys.stderr) else Lines)(simulated=simulated)


class LastLines(OutputOnly):
    """Holds the output back until the watcher has caught up, and then shows only its end."""

    def __init__(self, count: int, view: View) -> None:
        self._view = view
        self._count = count
        self._held: deque[tuple[int, bytes]] | None = deque()
        self._line_ends = 0

    def output(self, stream: int, data: bytes) -> None:
        if self._held is None:
            self._view.output(stream, data)
            return
        self._held.append((stream, data))
        self._line_ends += data.count(b"\n")
        while self._line_ends - self._held[0][1].count(b"\n") > self._count:
            self._line_ends -= self._held.popleft()[1].count(b"\n")

    def activity(self, text: str) -> None:
        self._release()

    def close(self) -> None:
        self._release()
        self._view.close()

    def _release(self) -> None:
        held, self._held = self._held, None
        if not (held and self._count):
            return
        to_skip = self._line_ends + (not held[-1][1].endswith(b"\n")) - self._count
        for stream, data in held:
            *skipped, rest = data.split(b"\n", max(to_skip, 0))
            to_skip -= len(skipped)
            if to_skip <= 0 and rest:
                self.output(stream, rest)


def _tell(text: str) -> None:
    """Print to standard error, which may be a file on a full disk."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)
