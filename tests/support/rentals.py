"""The command line against a simulator in this process, reached by ordinary settings."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from podguard.model.store import Store
from podguard.providers.sim import scenario
from podguard.providers.sim.pod import SimulatedPod
from podguard.providers.sim.server import Simulator
from podguard.providers.sim.world import ACCOUNT_KEY
from podguard.service import launch
from podguard.supervisor import checkpoints
from podguard.supervisor.loop import supervise
from podguard.supervisor.reports import report_of
from podguard.system.clock import Clock, Timeouts

from . import CARD, eventually, results_in, run, write
from .plans import quote_for
from .warm import server as warm

PODGUARD = (sys.executable, "-P", "-m", "podguard")
A40, BLACKWELL, RTX_4090 = "NVIDIA A40", "NVIDIA RTX PRO 4000 Blackwell", "NVIDIA GeForce RTX 4090"
V100, RTX_5090 = "Tesla V100-SXM2-16GB", "NVIDIA GeForce RTX 5090"
SLEEPS = "import time; open('partial', 'w').write('x'); print('ready'); time.sleep(600)"
TIMEOUTS = dataclasses.replace(Timeouts().scaled(0.1), start_again=5, log=1)
# Without a torch the gate runs a PTX kernel, and a whole run takes a second or two.
QUICK = {
    "gpus": (scenario.GpuSpec(A40, 0.44), scenario.GpuSpec(RTX_4090, 0.89)),
    "images": (scenario.ImageSpec(),),
    "boot_seconds": 0.05,
    "listing_lag_seconds": 0,
    "calls_per_minute": 100_000,
    "call_gap_scale": 0,
}


def _podguard():
    return (*warm.CLIENT, "podguard") if warm.ADDRESS in os.environ else PODGUARD


def podguard(*arguments, **options):
    has_own_limits = "preexec_fn" in options
    return run(*(PODGUARD if has_own_limits else _podguard()), *arguments, **options)


def podguard_json(*arguments, **options):
    done = podguard(*arguments, "--json", **options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def simulator(**changes):
    return Simulator(dataclasses.replace(scenario.Scenario(), **{**QUICK, **changes}))


def share_compiled_code():
    """Spare this process's simulated pods the compiling. A benchmark must not do so."""
    usual = SimulatedPod._environment

    def environment(*arguments):
        env = usual(*arguments)
        if env["PYTHONPATH"] == str(CARD):
            env["PYTHONPATH"] = os.pathsep.join(
                [str(Path(__file__).with_name("compiled")), str(CARD)]
            )
        return env

    SimulatedPod._environment = environment


def settings_for(simulator):
    return {
        "PODGUARD_PROVIDER": simulator.world.scenario.provider,
        "PODGUARD_IMAGE": f"127.0.0.1:{simulator.server_port}/example/job:1",
        "PODGUARD_RUNPOD_PROXY_URL": simulator.proxy_url,
        **dict.fromkeys(("RUNPOD_API_BASE_URL", "VAST_URL"), simulator.url),
        **dict.fromkeys(("RUNPOD_API_KEY", "VAST_API_KEY"), ACCOUNT_KEY),
    }


def settings_for_both(runpod, vast):
    return settings_for(runpod) | {"PODGUARD_PROVIDER": "runpod,vast", "VAST_URL": vast.url}


def run_job(source, *options, **more):
    """Run a script to its end. The result carries the run's report."""
    write({"job.py": source})
    done = podguard("run", "job.py", "--report", "../report.json", *options, **more)
    path = Path("../report.json")
    done.report = json.loads(path.read_text()) if path.exists() else None
    return done


def supervise_here(source, *options, clock=None, **waits):
    """Drive the run `id` in this process, with short waits, until it ends or is held."""
    write({"job.py": source})
    launch.commit(quote_for(["job.py", *options], Store()), Store(), "id")
    supervise("id", clock or Clock(), dataclasses.replace(TIMEOUTS, **waits))
    return Store().find("id").conclusion


def said():
    """Return all that the run `id` has told its watchers."""
    return "\n".join(notice.text for _, notice in Store().notices("id"))


def attempts(key):
    """Return one key of each attempt in the report of the run `id`."""
    return [attempt[key] for attempt in report_of(Store().find("id"), time.time())["attempts"]]


def blames(done):
    return [attempt["blame"] for attempt in done.report["attempts"]]


def start(*arguments, command="run"):
    words = [*_podguard(), command, *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def start_job(source, *options):
    """Start a script that prints `ready`, and return the command and the run's id once it has."""
    write({"job.py": source})
    process = start("job.py", *options)
    assert process.stdout.readline() == "ready\n", process.communicate()
    (folder,) = Path(os.environ["PODGUARD_HOME"], "runs").iterdir()
    return process, folder.name


def wait_for(path):
    """Return a line of Python that waits until a test makes this file."""
    absolute = str(Path(path).absolute())
    return f"import os, time\nwhile not os.path.exists({absolute!r}): time.sleep(0.02)\n"


def results():
    files = (each for folder in Path("outputs").glob("*") for each in results_in(folder).items())
    return {name: path.read_bytes() for name, path in files}


def supervisors_of(run_id):
    listing = subprocess.run(["ps", "-axww", "-o", "pid=,args="], capture_output=True, text=True)
    lines = listing.stdout.splitlines()
    return [int(line.split()[0]) for line in lines if f"supervisor {run_id}" in line]


def supervisor_of(run_id):
    return eventually(lambda: supervisors_of(run_id))[0]


def count_traffic(simulator):
    """Return a list that gets the size of each request to the simulator and its pods."""
    sizes, answer = [], simulator.answer
    simulator.answer = lambda request, url: sizes.append(len(request.body)) or answer(request, url)
    return sizes


def only_pod(simulator):
    (pod,) = simulator.world.pods.values()
    return pod


def kill_the_launcher(process, run_id):
    process.kill()
    process.communicate()
    os.kill(supervisor_of(run_id), signal.SIGKILL)


def strike(simulator, kind):
    """Let a fault befall the latest pod."""
    with simulator.world.lock:
        simulator.world.strike(kind, list(simulator.world.pods.values())[-1])


def last_checkpoint(run):
    """Return the files of a live run's last whole checkpoint at home, by their names."""
    with contextlib.suppress(FileNotFoundError):  # the next has just replaced it
        store = checkpoints.store_of(run)
        if (best := store.best()) and best.is_whole:
            return {e.name: store.tree.load(e.path) for e in best.checkpoint if e.is_file}
    return {}
