"""Times commands and weighs their memory."""

import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(sys.executable).parent
# A child's peak memory starts from its parent's, so a small process starts each command.
_STOPWATCH = """\
import os, sys, time
began = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_WRONLY, 0) for n in (1, 2)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - began, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))"""


class Cost(NamedTuple):
    seconds: float
    mib: float

    def __str__(self):
        return f"{self.seconds:.3g} s, {self.mib:.0f} MiB"


class Row(NamedTuple):
    measure: str
    ours: str
    baseline: str
    result: str
    target: str
    met: bool


def once(*command, env=None, exit_code=0):
    stopwatch = [sys.executable, "-I", "-S", "-c", _STOPWATCH, *map(str, command)]
    seconds, mib, status = subprocess.check_output(stopwatch, env=os.environ | (env or {})).split()
    assert int(status) == exit_code, f"{command} exited with {int(status)}"
    return Cost(float(seconds), float(mib))


def side_by_side(*measurements, times=5):
    """Take turns, after a round that warms the caches, and return each one's median."""
    rounds = [[measure() for measure in measurements] for _ in range(times + 1)][1:]
    return [
        Cost(statistics.median(cost.seconds for cost in costs), max(cost.mib for cost in costs))
        for costs in zip(*rounds, strict=True)
    ]


def faster(measure, ours, baseline, times, under_mib):
    ratio = baseline.seconds / ours.seconds
    target = f"at least {times}, under {under_mib} MiB"
    met = ratio >= times and ours.mib < under_mib
    return Row(measure, str(ours), str(baseline), f"{ratio:.1f} times as fast", target, met)


def at_most(measure, ours, baseline, times):
    ratio = ours.seconds / baseline.seconds
    seconds = (f"{cost.seconds:.3g} s" for cost in (ours, baseline))
    return Row(measure, *seconds, f"{ratio:.2f} times as long", f"at most {times}", ratio <= times)
