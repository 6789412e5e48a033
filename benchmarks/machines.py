"""From the command to the job's start on a host that podguard has used before."""

import os
import subprocess
import time
from unittest import mock

from podguard_entrypoint import archive
from tests.support import write
from tests.support.hosts import Network
from tests.support.rentals import PODGUARD

from .measuring import Cost, Row, once, side_by_side

JOB = "import time\nprint(time.time(), flush=True)\nimport torch\n"


def measure():
    write({"job.py": JOB})
    with Network() as network, mock.patch.dict(os.environ, network.variables):
        host = network.add("alpha")
        write({"gate.pyz": archive.build(), "job.py": JOB}, host.home)
        host.run("python", "-m", "zipfile", "-e", host.home / "gate.pyz", host.home / "gate")
        gate = "PYTHONPATH=gate python -m podguard_entrypoint --require torch"
        ours, baseline = side_by_side(until_the_start, lambda: once("ssh", "alpha", gate))
    more = ours.seconds - baseline.seconds
    yield Row(
        "From the command to the job's start on a known host; against `ssh HOST` and the gate",
        f"{ours.seconds:.2f} s",
        f"{baseline.seconds:.2f} s",
        f"{more:.2f} s more",
        "at most 3 s more",
        more <= 3,
    )


def until_the_start():
    began = time.time()
    command = [*PODGUARD, "run", "job.py", "--host", "alpha"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Cost(float(done.stdout) - began, 0)
