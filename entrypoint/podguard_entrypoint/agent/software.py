"""Asks the job's Python for its version and its packages, for the record among the results."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from typing import Mapping

from ..protocol.messages import Software
from . import reuse
from .state import AgentState

_PATIENCE = 20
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
    if (stamp := reuse.software_stamp(state.python)) == state.described_at:
        return
    command = [state.python or sys.executable, "-c", _QUESTION]
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
        )
        described = Software(*json.loads(done.stdout.splitlines()[-1]))
        state.update(described=described, described_at=stamp)
