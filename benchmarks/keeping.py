"""From the command to the job's start, on a kept pod and on a new one."""

import os
import shutil
import subprocess
import time
from pathlib import Path
from unittest import mock

from podguard.providers.sim.scenario import ImageSpec, Scenario
from tests.support import ROOT, parts, write
from tests.support.indexes import Index
from tests.support.rentals import PODGUARD, podguard

from .measuring import Cost, Row, side_by_side
from .runs import cloud

FILES = 10_000
JOB = """\
import time
print(time.time(), flush=True)
def train():  # the {}th edit
    import datasets, peft, torch, transformers
"""
IGNORED = "__pycache__/ *.py[cod] *.so build/ dist/ *.egg-info/ .venv .env *.log wandb/ .DS_Store"


def measure():
    write({f"data/{n // 100}/{n}.txt": f"sample {n}\n" * 100 for n in range(FILES)})
    write({".gitignore": "\n".join(IGNORED.split())})
    shutil.copy(ROOT / "examples/lora/requirements.txt", ".")
    others = {name: value for name, value in os.environ.items() if name[:3] not in ("PIP", "UV_")}
    folder = Path.cwd().parent
    with Index(folder / "index") as index:
        index.folders = [parts.part("project-wheels")]
        own = {"PIP_INDEX_URL": index.url, "PIP_CONFIG_FILE": os.devnull, "HF_HUB_OFFLINE": "1"}
        own["XDG_CACHE_HOME"] = str(folder / "cache")
        image = ImageSpec(torch="2.8.0+cu128", env=("PYTHON_VERSION=3.11.7",))
        with (
            mock.patch.dict(os.environ, others | own, clear=True),
            cloud(images=(image,), boot_seconds=Scenario.boot_seconds) as world,
        ):
            (new,) = side_by_side(until_the_start, times=3)
            (kept,) = side_by_side(lambda: until_the_start("--keep", "10m"))
            podguard("cancel", "--all")
            time.sleep(3)  # for the last keeper's supervisor to leave
    assert len(world.pods) == 5
    share = kept.seconds / new.seconds
    yield Row(
        f"To the job's start on a kept pod, with 1 of {FILES:,} files changed; against a new pod",
        f"{kept.seconds:.2f} s",
        f"{new.seconds:.1f} s",
        f"{share:.2f} times as long",
        "at most 2 s",
        kept.seconds <= 2,
    )


def until_the_start(*options):
    write({"job.py": JOB.format(time.time_ns())})
    began = time.time()
    done = subprocess.run([*PODGUARD, "run", "job.py", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Cost(float(done.stdout) - began, 0)
