"""Where the agent keeps its own things, and how it behaves on a machine that is not the pod's.

A guest leaves the home folder, the caches and the machine's Python as they are. It looks for
results, and clears them away, only in the pod's folder.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import sys

from ..child import python_calling
from ..files.local import remove_path
from ..files.tree import is_within
from ..protocol.messages import GUEST

_DEVICES = "CUDA_VISIBLE_DEVICES"
_LONGEST_SHEBANG = 127


def folder() -> str | None:
    """Return the pod's folder, if the pod is a guest."""
    return os.environ.get(GUEST)


def own_folder() -> str:
    """Return podguard's folder on the container's own disk, or in the guest's folder."""
    top = folder()
    path = os.path.join(top, "own") if top else os.path.expanduser("~/.podguard-agent")
    os.makedirs(path, exist_ok=True)
    return path


def may_change(path: str) -> bool:
    """Whether a file or link is the pod's, for podguard to replace or remove."""
    top, (above, name) = folder(), os.path.split(path)
    return not top or is_within(os.path.join(os.path.realpath(above), name), top)


def place_for_replaced() -> str:
    """Return a folder that outlasts the pod, for the user's files that a restored one replaces."""
    runs, name = os.path.split(folder() or "")
    return os.path.join(runs, f"replaced-by-{name}-{os.getpid()}")


def keep_terminals_apart(env: dict[str, str]) -> None:
    """Give tmux and screen servers of the pod's own, which end with it and serve nothing else."""
    os.makedirs(sockets := os.path.join(own_folder(), "tty"), 0o700, exist_ok=True)
    env.update(TMUX_TMPDIR=sockets, SCREENDIR=sockets)
    for name in ("TMUX", "TMUX_PANE", "STY"):
        env.pop(name, None)


def confine_to_its_gpus(env: dict[str, str]) -> None:
    """Let the numbers that a job's variable gives count among the pod's GPUs, as in a container."""
    own = os.environ.get(_DEVICES)
    if folder() and own is not None and env[_DEVICES] != own:
        known = {str(index): number for index, number in enumerate(own.split(","))}
        wanted = (known.get(word.strip()) for word in env[_DEVICES].split(","))
        env[_DEVICES] = ",".join(filter(None, wanted))


def environments() -> str:
    return os.path.join(own_folder(), "pythons")


def python_over(python: str) -> str:
    """Return a Python that has this one's packages and commands, and takes what is installed."""
    place = os.path.join(environments(), hashlib.sha256(os.fsencode(python)).hexdigest()[:8])
    if not os.path.exists(os.path.join(place, "complete")):
        remove_path(place)
        command = python_calling("agent.guest", "make_environment", place, python=python)
        done = subprocess.run(command, cwd="/", capture_output=True, errors="replace")
        if done.returncode:
            problem = done.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"no environment can be made over {python}: {problem}")
    return os.path.join(place, "bin", "python")


def make_environment(place: str) -> None:
    """This runs in the machine's Python."""
    import site
    import sysconfig
    import venv

    from ..gate.probes.files import entries
    from .installing.overlay import Overlay

    venv.create(place, symlinks=True)
    made = Overlay(place)
    made.inherit()
    of_the_user = [os.path.join(site.getuserbase(), "bin")] if site.ENABLE_USER_SITE else []
    for scripts in (*of_the_user, sysconfig.get_path("scripts")):
        for entry in entries(scripts):
            target = os.path.join(place, "bin", entry.name)
            if not os.path.lexists(target) and (source := _script_for_this_python(entry.path)):
                with open(target, "wb") as file:
                    file.write(_first_lines(made.python) + source)
                os.chmod(target, 0o755)
    os.close(os.open(os.path.join(place, "complete"), os.O_CREAT))


def _script_for_this_python(path: str) -> bytes | None:
    """Return a command's text, less the lines that name this Python as its interpreter."""
    try:
        with open(path, "rb") as file:
            if file.read(2) != b"#!":
                return None
            first, _, rest = file.read().partition(b"\n")
        if rest.startswith(b"'''exec' "):  # as pip writes a path that is too long
            second, _, rest = rest.split(b"\n", 2)
            first = second[len(b"'''exec' ") :]
        interpreter = shlex.split(os.fsdecode(first))[0]
        is_beside = os.path.samefile(os.path.dirname(interpreter), os.path.dirname(sys.executable))
        return rest if is_beside and os.path.samefile(interpreter, sys.executable) else None
    except (OSError, ValueError, IndexError):
        return None


def _first_lines(python: str) -> bytes:
    if len(python) < _LONGEST_SHEBANG and shlex.quote(python) == python:
        return os.fsencode(f"#!{python}\n")
    return os.fsencode(f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''\n")
