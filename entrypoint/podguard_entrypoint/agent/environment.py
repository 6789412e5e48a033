"""The variables and the `python` that setup, the gate and the job all get."""

from __future__ import annotations

import os
import shlex

from ..probes import pythons
from ..probes.files import entries
from .protocol import Job
from .state import State

_SHIMS = {"python": "", "python3": "", "pip": "-m pip ", "pip3": "-m pip "}


def for_job(job: Job, state: State) -> dict[str, str]:
    env = {name: text for name, text in os.environ.items() if not name.startswith("PODGUARD_POD_")}
    env.setdefault("PYTHONUNBUFFERED", "1")
    env.setdefault("PIP_BREAK_SYSTEM_PACKAGES", "1")
    env.setdefault("PIP_ROOT_USER_ACTION", "ignore")
    cache = env.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
    if not entries(os.path.join(cache, "hub")):  # models that come with the image stay in use
        env["HF_HOME"] = os.path.join(state.volume, "huggingface")
    env.update(job.env, PODGUARD_RUN_ID=job.run, PODGUARD_ATTEMPT=str(job.attempt))
    if state["python"]:
        folders = [_shims(state), os.path.dirname(state["python"]), *os.get_exec_path(env)]
        env["PATH"] = os.pathsep.join(folders)
    return env


def choose_python(job: Job, state: State, found: str | None) -> None:
    """Make `python`, `python3` and `pip` lead to the Python that was named, set up or found."""
    own = os.path.join(state.job_folder, ".venv", "bin", "python")
    named = job.python and os.path.join(state.job_folder if "/" in job.python else "", job.python)
    if named:
        python = pythons.ask(pythons.program_of(named))
        found = python.executable if python else found
    elif os.path.exists(own):
        found = own
    if found is None:
        return
    os.makedirs(_shims(state), exist_ok=True)
    for name, arguments in _SHIMS.items():
        path = os.path.join(_shims(state), name)
        with open(path, "w") as file:
            file.write(f'#!/bin/sh\nexec {shlex.quote(found)} {arguments}"$@"\n')
        os.chmod(path, 0o755)
    state.update(python=found)


def _shims(state: State) -> str:
    return os.path.join(state.folder, "bin")
