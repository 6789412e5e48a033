"""What it costs to measure a host and to watch a job."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from podguard.providers.sim import filesystem
from tests.support.downloads import Downloads
from tests.support.machines import card
from tests.support.rentals import run_job

from .measuring import Cost, Row, once, side_by_side
from .runs import OLD_TORCH, cloud

LINE = 12_500_000  # 100 Mb/s
WINDOW = 60
GATE = """\
import sys
from podguard_entrypoint.gate.check import Options, run_gate
from podguard_entrypoint.gate.kernels import runner
if sys.argv[2] == "untimed":
    assert runner.UNDER_LOAD
    runner._on_all_gpus = lambda names, conditions, every=runner._on_all_gpus: every(
        [name for name in names if name not in runner.UNDER_LOAD], conditions
    )
sys.exit(run_gate(Options(python=sys.argv[1])).exit_code)"""
SAMPLER = """\
import os, sys, time
from podguard_entrypoint.agent import marks, output, state, usage
from podguard_entrypoint.gate.check import Options, run_gate
from podguard_entrypoint.gate.probes import processes
job, window = int(sys.argv[1]), int(sys.argv[2])
os.mkdir("../attempt")
pod = state.AgentState("../attempt")
pod.second_gate = run_gate(Options(kernels="none"))
log = output.Output("../attempt/output", pod.changed)
usage.Sampler(pod, log, processes.Family(job, marks.Mark("NONE").is_on), is_job=True)
def used():
    children = [each for each in processes.all_but() if each.parent == os.getpid()]
    return time.process_time() + sum(each.cpu_seconds for each in children)
time.sleep(5)
before = used()
time.sleep(window)
assert pod.usage.seconds > window and pod.usage.gpu_percent == 0 and pod.usage.ram
print(used() - before)"""


def measure():
    yield probes()
    yield sampling()


def probes():
    with_rates, without = downloads()
    python = Path(filesystem.unpack(OLD_TORCH, Path("../disk").resolve())[0], "python")
    gate = partial(once, sys.executable, "-c", GATE, python, env=card(torch=OLD_TORCH.torch))
    timed, untimed = side_by_side(partial(gate, "timed"), partial(gate, "untimed"))
    ours, baseline = with_rates.seconds + timed.seconds, without.seconds + untimed.seconds
    return Row(
        "Three download rates and the simulated load; against gates without them",
        f"{ours:.2f} s",
        f"{baseline:.2f} s",
        f"{ours - baseline:.2f} s more",
        "at most 2 s more",
        ours - baseline <= 2,
    )


def downloads():
    """Return the time until a job starts with its sources measured, and without that."""
    pages = {"/simple/uv/": '<a href="/uv-1.whl">', "/api/models/a/b/tree/main?recursive=true": 404}
    source = "def load():\n    import transformers; AutoModel.from_pretrained('a/b')"
    with cloud() as world, Downloads(rate=LINE, pages=pages) as server:
        setup = f"true || pip install a; true || wget {server.url}/data.zip"
        options = ("--force", "--setup", setup, "--env", f"HF_ENDPOINT={server.url}")
        options += ("--env", f"PIP_INDEX_URL={server.url}/simple")
        start_ups, delete = [], world.delete

        def note_and_delete(pod, by):
            (folder,) = pod.workspace.glob(".podguard/*/attempt-*")
            state = json.loads((folder / "state.json").read_text())
            rates = [row["bytes_per_second"] for row in state["first_gate"]["downloads"]]
            start_ups.append((state["job_started"] - (folder / "born").stat().st_mtime, rates))
            delete(pod, by)

        def start_up(floor, sources):
            assert run_job(source, *options, "--min-download", floor).returncode == 0
            seconds, rates = start_ups[-1]
            assert len([*filter(None, rates)]) == sources, rates
            return Cost(seconds, 0)

        world.delete = note_and_delete
        return side_by_side(partial(start_up, "5", 3), partial(start_up, "0", 0), times=3)


def sampling():
    workers = ["sh", "-c", f"for _ in $(seq 16); do sleep {WINDOW + 15} & done; wait"]
    with subprocess.Popen(workers, start_new_session=True) as job:
        command = [sys.executable, "-c", SAMPLER, str(job.pid), str(WINDOW)]
        seconds = float(subprocess.check_output(command, env=os.environ | card()))
    return Row(
        "Sampling a job of 17 processes and its GPU; against one core",
        f"{seconds:.2f} s",
        f"{WINDOW} s",
        f"{seconds / WINDOW:.2%}",
        "under 1%",
        seconds / WINDOW < 0.01,
    )
