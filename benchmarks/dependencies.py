"""Resolving at home and installing in the pod, against an index on loopback."""

import os
import shutil
import tempfile
import venv
from functools import partial
from importlib import metadata
from pathlib import Path
from unittest import mock

from podguard.job.resolution import remote_wheels
from podguard.providers.sim.scenario import ImageSpec
from podguard_entrypoint.agent import installing
from podguard_entrypoint.protocol.messages import Install
from tests.support import parts, write
from tests.support.indexes import Index
from tests.support.rentals import PODGUARD

from .measuring import Cost, Row, at_most, once, side_by_side
from .runs import cloud

FIRST_IMPORT = "import datasets, transformers"
PIP = "pip install -r requirements.txt"


def measure():
    others = {name: value for name, value in os.environ.items() if name[:3] not in ("PIP", "UV_")}
    folder = Path.cwd().parent
    with Index(folder / "index") as index:
        own = {"PIP_INDEX_URL": index.url, "PIP_CONFIG_FILE": os.devnull, "HF_HUB_OFFLINE": "1"}
        with mock.patch.dict(os.environ, others | own, clear=True):
            index.folders = [parts.part("project-wheels")]
            yield setup()
            yield unknown_torch(index)
            index.folders = [parts.part("index-metadata")]
            with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")):
                yield second_plan()


def setup():
    write({"requirements.txt": "transformers\ndatasets"})
    ours, pip = side_by_side(
        partial(in_a_new_image, by_podguard), partial(in_a_new_image, by_pip), times=3
    )
    return at_most("Setup with the first import; against `pip install -r`", ours, pip, 0.25)


def in_a_new_image(install):
    """Time an install into a Python that has only pip, with empty caches."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd().parent))
    venv.create(folder / "image", with_pip=True, symlinks=True)
    env = {"HOME": str(folder), "PATH": f"{folder}/image/bin:/usr/bin:/bin"}
    cost = install(folder, env)
    shutil.rmtree(folder)
    return cost


def by_podguard(folder, env):
    order = Install(
        arguments=["-r", "requirements.txt"], uv=f"uv=={metadata.version('uv')}", without_uv="false"
    )
    command = installing.command(str(folder / "image/bin/python"), order, str(folder))
    seconds = once(*command, env=env).seconds
    python, _ = installing.result(str(folder))
    return Cost(seconds + once(python, "-c", FIRST_IMPORT, env=env).seconds, 0)


def by_pip(_, env):
    return once(*PIP.split(), env=env)


def unknown_torch(index):
    wheel, before = parts.part("project-wheels/torch-2.14.1-*"), index.bytes_sent
    build = remote_wheels.build_of(index.url.replace("simple", f"files/{wheel.name}"))
    read, whole = (index.bytes_sent - before) / 1e6, wheel.stat().st_size / 1e6
    measure = "Read a torch that the table lacks; against its wheel"
    met = read < 3 and "sm_120" in build.targets
    return Row(measure, f"{read:.1f} MB", f"{whole:.0f} MB", f"{read:.1f} MB", "under 3 MB", met)


def second_plan():
    write({"job.py": "import vllm", "requirements.txt": "vllm==0.8.5.post1"})
    write({"../bare/job.py": "import torch"})
    with cloud(images=(ImageSpec(env=("PYTHON_VERSION=3.12.3",)),)):
        scripts = ("job.py", "../bare/job.py")
        ours, bare = side_by_side(
            *(partial(once, *PODGUARD, "run", s, "--dry-run") for s in scripts)
        )
    more = ours.seconds - bare.seconds
    measure = "Plan a vllm job for the second time; against a job without requirements"
    seconds = (f"{cost.seconds:.2f} s" for cost in (ours, bare))
    return Row(measure, *seconds, f"{more:.2f} s more", "under 1 s more", more < 1)
