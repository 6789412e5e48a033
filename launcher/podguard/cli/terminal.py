"""Connects this process's terminal, input and signals to a command in a pod."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from ..pods.channel import PodGoneError
from ..pods.remote_command import RemoteCommand, TerminalShape
from ..system.trace import passing_over
from .display.progress import OutputOnly

_resizing = threading.Lock()


def run_attached(command: RemoteCommand, *, interactive: bool, terminal: bool) -> int:
    """Run the command as if it were a local one, and return its exit code."""
    shape = TerminalShape(os.environ.get("TERM", "xterm"), *shutil.get_terminal_size())
    command.start(interactive=interactive, terminal=shape if terminal else None)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda n, _: _in_background(lambda: command.send_signal(n)))
    if terminal:
        signal.signal(signal.SIGWINCH, lambda *_: _in_background(lambda: _resize(command)))
    with _raw_input() if terminal and interactive and os.isatty(0) else contextlib.nullcontext():
        if interactive:
            _in_background(lambda: command.send_input(iter(lambda: os.read(0, 1 << 16), b"")))
        return command.show_output(OutputOnly())


def _resize(command: RemoteCommand) -> None:
    with _resizing:  # so that the latest size is the last to arrive
        command.resize(*os.get_terminal_size())


@contextlib.contextmanager
def _raw_input() -> Iterator[None]:
    settings = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _in_background(action: Callable[[], None]) -> None:
    def quietly() -> None:
        with passing_over(PodGoneError, OSError):  # the main thread reports it
            action()

    threading.Thread(target=quietly, daemon=True).start()
