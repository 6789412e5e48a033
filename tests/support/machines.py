"""Simulated cards, and Python environments that only claim to hold a torch."""

import contextlib
import json
import os
import site
import sys
import venv
from pathlib import Path

from podguard_entrypoint.gate.probes.host import HostProbe
from podguard_entrypoint.gate.tables.gpus import figures_of

from . import CARD, run, write

UP_TO_HOPPER = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
ENTRYPOINT = (sys.executable, "-m", "podguard_entrypoint")
TORCH_AND_ITS_NEEDS = (
    *("torch*", "functorch", "numpy*", "sympy*", "mpmath*", "networkx*", "jinja2*", "markupsafe*"),
    *("filelock*", "fsspec*", "typing_extensions*", "setuptools*"),
)


def installed(*patterns):
    """Return the files and folders of these packages of the tests' own Python."""
    return [path for name in patterns for path in Path(site.getsitepackages()[0]).glob(name)]


def card(sm=86, name="NVIDIA A40", **settings):
    """Return the variables that put a simulated card under any Python."""
    described = {"sm": sm, "name": name, "vram_gb": 48, "count": 1, "cuda": "13.0", **settings}
    good = figures_of(name)
    described.setdefault("tflops", good.tflops or 100)
    described.setdefault("gb_per_s", good.memory_gb_per_s or 900)
    described.setdefault("targets", UP_TO_HOPPER.split())
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CARD)]))
    return {"SIMCARD": json.dumps(described), "PYTHONPATH": path}


def torch_files(version="2.4.1+cu124", targets=UP_TO_HOPPER):
    variant = version.partition("+")[2]
    cuda = f"{variant[2:-1]}.{variant[-1]}" if variant.startswith("cu") else None
    hip = variant[4:] if variant.startswith("rocm") else None
    flags = ";".join(
        f"-gencode;arch=compute_{t.partition('_')[2]},code={t}" for t in targets.split()
    )
    return {
        "torch/__init__.py": "raise ImportError('this torch is only for reading')",
        "torch/version.py": f"__version__ = {version!r}\ncuda: str = {cuda!r}\nhip = {hip!r}\n",
        "torch/include/ATen/cuda/CUDAConfig.h": f'#define NVCC_FLAGS_EXTRA "{flags}"\n',
    }


def environment(folder, files):
    """Make a virtual environment with these files in its site-packages, and return its Python."""
    venv.create(folder, symlinks=True)
    write(files, next(Path(folder).glob("lib/*/site-packages")))
    return Path(folder).absolute() / "bin" / "python"


class Verdict:
    def __init__(self, done):
        self.exit_code = done.returncode
        self.json = json.loads(done.stdout or done.stderr.splitlines()[0])
        self.text = json.dumps(self.json["findings"])

    def with_status(self, status):
        return [finding for finding in self.json["findings"] if finding["status"] == status]

    def __repr__(self):
        return "\n".join(" | ".join(filter(None, f.values())) for f in self.json["findings"])


def gate(*arguments, env=None, before=()):
    return Verdict(run(*before, *ENTRYPOINT, "--json", *arguments, env=env))


def all_gpus():
    with contextlib.closing(HostProbe(60)) as probe:
        return probe.result().gpus
