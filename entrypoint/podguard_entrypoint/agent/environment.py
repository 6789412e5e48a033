"""What setup, the gate and the job all get: variables, a `python`, and a pip that can install."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shlex

from ..gate.probes import pythons, resources
from ..gate.probes.files import entries
from ..protocol.messages import JobOrder
from . import caches, guest, nodes
from .guest import own_folder
from .state import AgentState

# Unlike `python -m pip`, this does not let a types.py in the project shadow Python's own.
_PIP = (
    "import sys; sys.path[:] = [p for p in sys.path if p]; "
    "import runpy; runpy.run_module('pip', run_name='__main__', alter_sys=True)"
)
_RAM_FOR_FAST_DOWNLOADS = 64e9  # in that mode, hf_xet has been seen to take 20 GB
_SHIMS = {"python": (), "python3": (), "pip": ("-c", _PIP), "pip3": ("-c", _PIP)}
_DEBIAN_PACKAGES = "/usr/lib/python3/dist-packages"


def for_job(job: JobOrder, state: AgentState) -> dict[str, str]:
    env = {name: text for name, text in os.environ.items() if not name.startswith("PODGUARD_POD_")}
    env.setdefault("PYTHONUNBUFFERED", "1")
    env.setdefault("PIP_ROOT_USER_ACTION", "ignore")
    if guest.folder():
        nodes.forget_slurms_tasks(env)
        guest.keep_terminals_apart(env)
    else:
        _adapt_image_variables(env, state)
    env.update(job.env, PODGUARD_RUN_ID=job.run, PODGUARD_ATTEMPT=str(job.attempt))
    guest.confine_to_its_gpus(env)
    if state.python:
        folders = [
            _shims(state.python),
            os.path.dirname(state.python),
            *state.folders_of_commands,
            *os.get_exec_path(env),
        ]
        env["PATH"] = os.pathsep.join(folders)
        prefix = os.path.dirname(os.path.dirname(state.python))
        is_ours = state.installed or guest.folder()
        if is_ours and os.path.exists(os.path.join(prefix, "pyvenv.cfg")):
            env["VIRTUAL_ENV"] = prefix  # for `uv pip`, which goes by nothing else
    return env


def choose_python(job: JobOrder, state: AgentState, found: str | None) -> None:
    """Make `python`, `python3` and `pip` lead to the Python that was named, set up or found."""
    own = os.path.join(state.working_folder, ".venv", "bin", "python")
    named = job.python and os.path.join(
        state.working_folder if "/" in job.python else "", job.python
    )
    if named:
        python = pythons.ask(pythons.program_of(named))
        found = python.executable if python else found
    elif os.path.exists(own):
        found = own
    if found is not None and not guest.may_change(found):
        machines, found = found, guest.python_over(found)
        state.update(folders_of_commands=[*map(os.path.dirname, (found, machines))])
    if found is not None:
        state.update(python=found)


def allow_debian_upgrades() -> None:
    """Let pip upgrade a package that Debian or Ubuntu installed into the image's Python.

    Such a package has no list of its files, so pip cannot remove it and gives up. A list that names
    only its metadata lets pip go on, and the new version lands in /usr/local, which comes first.
    """
    for entry in entries(_DEBIAN_PACKAGES):
        with contextlib.suppress(OSError):
            if entry.name.endswith(".egg-info") and entry.is_file():
                os.rename(entry.path, f"{entry.path}.file")
                os.renames(f"{entry.path}.file", os.path.join(entry.path, "PKG-INFO"))
            if entry.name.endswith(".egg-info"):
                _list_files(entry.path, "installed-files.txt", "{name}\n")
            elif entry.name.endswith(".dist-info"):
                _list_files(entry.path, "RECORD", "{folder}/{name},,\n")


def _adapt_image_variables(env: dict[str, str], state: AgentState) -> None:
    env.setdefault("PIP_BREAK_SYSTEM_PACKAGES", "1")
    # RunPod's images set it without the package, and huggingface_hub 0.x then fails to download.
    env.pop("HF_HUB_ENABLE_HF_TRANSFER", None)
    if (resources.memory() or 0) < _RAM_FOR_FAST_DOWNLOADS:
        env.pop("HF_XET_HIGH_PERFORMANCE", None)
    caches.point_tools(env, state)


def _shims(python: str) -> str:
    """Return a folder of commands that lead to a Python, on a disk that is sure to allow chmod."""
    name = hashlib.sha256(os.fsencode(python)).hexdigest()[:8]
    folder = os.path.join(own_folder(), f"bin-{name}")
    os.makedirs(folder, exist_ok=True)
    for name, arguments in _SHIMS.items():
        path = os.path.join(folder, name)
        if not os.access(path, os.X_OK):
            with open(path, "w") as file:
                file.write(f'#!/bin/sh\nexec {shlex.join([python, *arguments])} "$@"\n')
            os.chmod(path, 0o755)
    return folder


def _list_files(folder: str, listing: str, line: str) -> None:
    names = [entry.name for entry in entries(folder)]
    if listing not in names:
        lines = (line.format(folder=os.path.basename(folder), name=n) for n in (*names, listing))
        with open(os.path.join(folder, listing), "w") as file:
            file.writelines(lines)
