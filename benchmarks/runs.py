"""Runs against the simulator."""

import contextlib
import copy
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from podguard.model.store import Store
from podguard.pods.start_command import start_command
from podguard.providers.sim import filesystem
from podguard.providers.sim.scenario import GpuSpec, ImageSpec
from tests.support import write
from tests.support.machines import card
from tests.support.rentals import A40, BLACKWELL, PODGUARD, run_job, settings_for, simulator

from .measuring import SCRIPTS, Cost, Row, at_most, once, side_by_side

OLD_TORCH = ImageSpec(torch="2.4.1+cu124")
HEAVY_JOB = """\
import hashlib, os, sys
digest = hashlib.sha256()
with open("result", "wb") as file:
    for _ in range(2000):
        block = os.urandom(10**6)
        digest.update(block), file.write(block)
for number in range(10**6):
    print(number)
print(digest.hexdigest())
"""


def measure():
    yield from latencies()
    yield heavy_job()
    yield from scaling()
    yield many_at_once()


@contextlib.contextmanager
def simulated(**changes):
    fresh = {"PODGUARD_HOME": tempfile.mkdtemp(dir=Path.cwd().parent)}
    with simulator(**changes) as cloud, mock.patch.dict(os.environ, settings_for(cloud) | fresh):
        yield cloud


@contextlib.contextmanager
def cloud(**changes):
    with simulated(**changes) as whole:
        yield whole.world


def latencies():
    python = Path(filesystem.unpack(OLD_TORCH, Path("../disk").resolve())[0], "python")
    alone = (SCRIPTS / "podguard-entrypoint", "--python", python)
    delays = []

    def start_up():
        rejected, passed = states_at_deletion()
        delays.append(rejected["deleted"] - rejected["since"])
        return Cost(passed["job_started"] - passed["born"], 0)

    ours, gate = side_by_side(start_up, partial(once, *alone, env=card(torch=OLD_TORCH.torch)))
    delay = f"{max(delays):.3f} s"
    measure = "From a failing verdict to the delete call"
    yield Row(measure, delay, "", delay, "under 1 s", max(delays) < 1)

    more = ours.seconds - gate.seconds
    measure = "From a reachable pod to the job's start; against the gate alone"
    seconds = (f"{cost.seconds:.2f} s" for cost in (ours, gate))
    yield Row(measure, *seconds, f"{more:.2f} s more", "at most 2 s more", more <= 2)


def states_at_deletion():
    """Run a job whose first pod fails the gate, and return each agent's last state."""
    gpus = (GpuSpec(BLACKWELL, 0.3), GpuSpec(A40, 0.4))
    with cloud(gpus=gpus, images=(OLD_TORCH,), first_kernel_seconds=0) as world:
        seen, delete = [], world.delete

        def note_and_delete(pod, by):
            (folder,) = pod.workspace.glob(".podguard/*/attempt-*")
            state = json.loads((folder / "state.json").read_text())
            seen.append(state | {"deleted": time.time(), "born": (folder / "born").stat().st_mtime})
            delete(pod, by)

        world.delete = note_and_delete
        run_job("")
    return seen


def heavy_job():
    write({"job.py": HEAVY_JOB})
    peaks = {"podguard run": 0, "supervisor": 0, "agent": 0}
    with cloud() as world, open("../output", "w+") as output:
        began = time.monotonic()
        process = subprocess.Popen(
            [*PODGUARD, "run", "job.py"], stdout=output, stderr=subprocess.DEVNULL
        )
        while process.poll() is None:
            time.sleep(0.1)
            for name, mib in peak_memory(process.pid, world):
                peaks[name] = max(peaks[name], mib)
        seconds = time.monotonic() - began
        output.seek(0)
        *numbers, digest = output.read().split()
    with next(Path("outputs").glob("*/result")).open("rb") as file:
        whole = hashlib.file_digest(file, "sha256").hexdigest() == digest
    whole &= numbers == [str(number) for number in range(10**6)]
    shutil.rmtree("outputs")
    home, pod = peaks["podguard run"] + peaks["supervisor"], peaks["agent"]
    result = f"{'whole' if whole else 'DAMAGED'}; {home:.0f} MiB at home, {pod:.0f} MiB in the pod"
    met = whole and min(peaks.values()) > 0 and max(home, pod) < 150
    return Row(
        "A 2 GB result and a million lines",
        f"{seconds:.0f} s",
        "",
        result,
        "whole, under 150 MiB each",
        met,
    )


class Process(NamedTuple):
    id: str
    role: str
    peak_mib: float
    cpu_seconds: float


def peak_memory(command, world):
    return ((each.role, each.peak_mib) for each in own_processes(command, world))


def own_processes(command, world):
    """Yield each process of this run, and no other."""
    home = f"PODGUARD_HOME={os.environ['PODGUARD_HOME']}\0"
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, TypeError, UnicodeError):
            words, env = (folder / "cmdline").read_text(), (folder / "environ").read_text()
            roles = {
                "podguard run": folder.name == str(command),
                "supervisor": "podguard.supervisor" in words and home in env,
                "agent": start_command()[-1] in words and str(world.root) in env,
                "transfer": "agent.buckets.library" in words and str(world.root) in env,
            }
            peak = int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) / 1024
            ticks = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
            cpu = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
            yield from (Process(folder.name, r, peak, cpu) for r, is_it in roles.items() if is_it)


def scaling():
    def timed(source):
        began = time.monotonic()
        assert run_job(source).returncode == 0
        return Cost(time.monotonic() - began, 0)

    def files(count):
        write({f"data/{number}": "in" for number in range(count)})
        cost = timed(f"for n in range({count}): open(f'{{n}}.out', 'w').write('out')")
        shutil.rmtree("data"), shutil.rmtree("outputs")
        return cost

    def past_runs(count):
        store = Store()
        known = store.all()
        for number in range(len(known), count):
            run = replace(copy.deepcopy(known[-1]), id=f"{number:08}")
            for lease in run.leases:
                lease.name, lease.holder = f"{lease.name}-{number}", run.id
            store.save(run)
        commands = (("ps", "--all"), ("sweep",), ("run", "--", "true"))
        return Cost(sum(once(*PODGUARD, *command).seconds for command in commands), 0)

    with cloud():
        for name, cost, count in [
            ("files up and down", files, 1000),
            ("lines", lambda count: timed(f"for n in range({count}): print(n)"), 100_000),
            ("past runs (`ps`, `sweep` and a run)", past_runs, 300),
        ]:
            few, many = cost(count), cost(count * 10)
            yield at_most(f"{count * 10:,} {name}; against a tenth", many, few, 10)


def many_at_once(count=50):
    with cloud(calls_per_minute=180, boot_seconds=5, listing_lag_seconds=2) as world:
        began = time.monotonic()
        command = [*PODGUARD, "run", "--", "sleep", "5"]
        processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(count)]
        succeeded = sum(process.wait() == 0 for process in processes)
        refused, left = sum(call.status == 429 for call in world.calls), len(world.living)
        ours = f"{len(world.calls)} calls in {time.monotonic() - began:.0f} s"
    result = f"{succeeded} succeeded, {refused} calls refused, {left} pods left"
    met = (succeeded, refused, left) == (count, 0, 0)
    return Row(f"{count} runs at once", ours, "180 calls a minute", result, "none refused", met)
