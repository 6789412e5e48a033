"""`make test-gpu` itself, on the simulated card, with a Python that has only torch and pytest."""

import json
import shutil
import site
from pathlib import Path

import pytest

from podguard.providers.sim import filesystem
from podguard.providers.sim.scenario import ImageSpec
from tests.support import ROOT, driver_answers, run
from tests.support.machines import TORCH_AND_ITS_NEEDS, card, environment, installed

pytestmark = pytest.mark.slow

PYTEST_AND_ITS_NEEDS = (
    "pytest",
    "_pytest",
    "py.py",
    "pluggy",
    "iniconfig",
    "packaging",
    "pygments",
)


def test_it_installs_nothing_and_writes_the_drivers_answers_out(tmp_path):
    (tmp_path / "real").mkdir()
    for path in installed(*TORCH_AND_ITS_NEEDS, *PYTEST_AND_ITS_NEEDS):
        (tmp_path / "real" / path.name).symlink_to(path)
    python = environment("env", {"real.pth": str(tmp_path / "real")})
    filesystem.claim_torch(ImageSpec(torch="2.8.0+cu128"), next(Path("env").glob("lib/*/site-*")))
    (tmp_path / "gauges").write_bytes(bytes(64))
    settings = {
        **card(torch="2.8.0+cu128", driver="580.65.06", gauges=str(tmp_path / "gauges")),
        "PYTEST_ADDOPTS": "-k 'not binary'",  # a compiled program cannot use the simulated card
        "TEST_NO_SKIPS": "",  # it passes over the packages that a machine lacks
        "TEST_RECORDINGS": str(tmp_path / "answers"),
    }
    done = run(shutil.which("make"), "-C", ROOT, "test-gpu", f"PYTHON={python}", env=settings)
    assert (done.returncode, "\n8 passed" in done.stdout) == (0, True), done.stdout + done.stderr
    recording = json.loads((tmp_path / "answers/nvidia-a40-580.65.06.json").read_text())
    assert driver_answers.replay(recording)["gpus"][0]["name"] == "NVIDIA A40"


def test_it_does_a_whole_run_where_the_launcher_can(tmp_path):
    filesystem.unpack(image := ImageSpec(torch="2.8.0+cu128"), tmp_path)
    settings = card(torch=image.torch, host_packages=site.getsitepackages())
    settings["PYTEST_ADDOPTS"] = "-k test_local_run"
    python = f"PYTHON={tmp_path}/usr/local/bin/python"
    done = run(shutil.which("make"), "-C", ROOT, "test-gpu", python, env=settings)
    assert (done.returncode, "\n1 passed" in done.stdout) == (0, True), done.stdout + done.stderr
