"""Starts a command so that it cannot tell that we were there."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
from typing import Callable, NoReturn, Sequence

from .secrets import name_in

_OWN_FAULTS = ("SIGFPE", "SIGILL", "SIGSEGV", "SIGBUS", "SIGABRT", "SIGTRAP", "SIGSYS")


def become(command: Sequence[str]) -> NoReturn:
    """Replace this process, failing as a shell does: 127 for not found, 126 for not runnable."""
    env = _original_environment()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores both, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    if os.getpid() == 1:
        _reap()  # what the gate's children left behind
    try:
        try:
            os.execvpe(command[0], list(command), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", "-c", '"$@"', "sh", *command], env)
    except (OSError, ValueError) as error:
        missing = isinstance(error, (FileNotFoundError, ValueError))
        reason = "command not found" if missing else os.strerror(getattr(error, "errno", 0))
        print(f"podguard: {name_in(command[0])}: {reason}", file=sys.stderr, flush=True)
        os._exit(127 if missing else 126)


def act_as_init(start: Callable[[], object]) -> tuple[int, bool]:
    """Call `start` in a child; pass signals on to it and reap orphans until it ends.

    Returns its exit code, and whether it was told to end.
    """
    interrupted = False
    unblockable = {signal.SIGKILL, signal.SIGSTOP, *(getattr(signal, n) for n in _OWN_FAULTS)}
    watched = signal.valid_signals() - unblockable
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    child = os.fork()
    if child == 0:
        _take_terminal()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        start()
        os._exit(0)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # some kernels discard it without a handler
    while True:
        status = _reap().get(child)
        if status is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return exit_code_of(returncode_of(status)), interrupted
        number = signal.sigwait(watched)
        interrupted |= number in (signal.SIGTERM, signal.SIGINT)
        if number not in (signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU):
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, number)


def returncode_of(wait_status: int) -> int:
    """As `os.waitstatus_to_exitcode`, which Python 3.8 lacks."""
    is_killed = os.WIFSIGNALED(wait_status)
    return -os.WTERMSIG(wait_status) if is_killed else os.WEXITSTATUS(wait_status)


def exit_code_of(returncode: int) -> int:
    """Return what a shell would say: for a signal, 128 and its number."""
    return 128 - returncode if returncode < 0 else returncode


def _take_terminal() -> None:
    """Make the child's group the terminal's foreground group.

    As the foreground group the child gets Ctrl-C itself, and not a second time from us.
    """
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) == os.getpgrp():
            os.setpgid(0, 0)
            os.tcsetpgrp(0, os.getpid())


def _reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            statuses[pid] = status
    return statuses


def _original_environment() -> dict[bytes, bytes]:
    """Return the variables that this process was started with.

    Python adds LC_CTYPE to its environment in the C locale; the kernel remembers what came.
    """
    env = dict(os.environb)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0") if entry)
        env.pop(b"LC_CTYPE", None)
        env.update({name: value for name, value in given.items() if name == b"LC_CTYPE"})
    return env
