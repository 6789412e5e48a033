"""The job's packages: for the record among the results, and to tell whether they have changed."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import subprocess
import sys
from typing import Any, Iterable, Mapping

from ..gate.probes.files import read_text
from ..protocol.messages import Software
from ..protocol.wire import checksum
from .state import AgentState

_PATIENCE = 20
_SYSTEMS_PACKAGES = "/var/lib/dpkg/status"
_QUESTION = """\
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import json, os
found = {}
for folder in filter(os.path.isdir, sys.path):
    for stem, end in map(os.path.splitext, os.listdir(folder)):
        if end in (".dist-info", ".egg-info") and "-" in stem:
            name, version = stem.split("-")[:2]
            found.setdefault(name.lower().replace("_", "-").replace(".", "-"), version)
print()
print(json.dumps([sys.version.split()[0], dict(sorted(found.items()))]))
"""


def note(state: AgentState, env: Mapping[str, str]) -> None:
    """Ask, unless the packages are the same as last time."""
    if (stamp := stamp_of(state.python)) == state.software_stamp:
        return
    command = [state.python or sys.executable, "-c", _QUESTION]
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
        )
        described = Software(*json.loads(done.stdout.splitlines()[-1]))
        state.update(software=described, software_stamp=stamp)


def note_inventory(state: AgentState) -> None:
    now_by_the_disk = os.path.getmtime(os.path.join(state.folder, "state.json"))
    state.update(inventory=inventory_of(state.python), ready_at=now_by_the_disk)


def stamp_of(python: str | None) -> str:
    return checksum(ascii(inventory_of(python)).encode())


def inventory_of(python: str | None) -> dict[str, Any]:
    """Return the folders that describe the packages which a Python has, and the system's."""
    prefixes = {os.path.dirname(os.path.dirname(interpreter)) for interpreter in _pythons(python)}
    roots = (*prefixes, *(f"{prefix}/local" for prefix in prefixes), os.path.expanduser("~/.local"))
    pattern = "lib/python*/*-packages/*-info"
    found = {path for root in roots for path in glob.glob(f"{glob.escape(root)}/{pattern}")}
    return {
        "python": python,
        "packages": sorted(found),
        "system": len(read_text(_SYSTEMS_PACKAGES)),
    }


def _pythons(python: str | None) -> Iterable[str]:
    return filter(None, (python, shutil.which("python"), shutil.which("python3")))
