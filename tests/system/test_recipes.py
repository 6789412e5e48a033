"""The recipes for SkyPilot and dstack, as those engines read them, on a simulated card."""

import json
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

import pytest

from podguard.providers.sim.filesystem import claim_torch
from podguard.providers.sim.scenario import ImageSpec
from podguard_entrypoint import archive
from tests.support import GUARD, ROOT, parts, run, write
from tests.support.machines import UP_TO_HOPPER, card, environment

pytestmark = pytest.mark.slow

RECIPES = {"skypilot": "examples/skypilot.yaml", "dstack": "examples/train.dstack.yml"}
ENOUGH = 20


def ask(engine, old="", new=""):
    """Have the engine read its recipe, changed like this, in a checkout after `make pyz`."""
    recipe = (ROOT / RECIPES[engine]).read_text()
    assert old in recipe
    files = {
        RECIPES[engine]: recipe.replace(old, new),
        "examples/train.py": (ROOT / "examples/train.py").read_text(),
        "dist/podguard-entrypoint.pyz": archive.build(),
    }
    write(files)
    env = {
        "HOME": tempfile.mkdtemp(dir=Path.home()),
        "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
        "DSTACK_SENTRY_DSN": "",
    }
    script = Path(__file__).with_name("engines") / f"ask_{engine}.py"
    return run(parts.part(f"{engine}/bin/python"), script, RECIPES[engine], 80, ENOUGH, env=env)


def answer(*question):
    done = ask(*question)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def on_a_pod(serve, monkeypatch):
    """Run an engine's scripts on a RunPod pod that has only the recipe's files, and torch."""
    calls, python = [], environment("env", {})
    image = ImageSpec(torch="2.4.1+cu124", targets=UP_TO_HOPPER)
    run(python, "-m", "ensurepip", "--default-pip")
    claim_torch(image, next(python.parents[1].glob("lib/*/site-packages")))
    url = serve(lambda request: (calls.append(request.path), (200, {}, b"{}"))[1])

    def start(plan, **settings):
        home = Path(tempfile.mkdtemp(dir=Path.home()))
        for there, here in plan["files"].items():
            copy = shutil.copytree if Path(here).is_dir() else shutil.copy
            copy(here, there.replace("~", str(home)))
        monkeypatch.setenv("PYTHONPATH", str(GUARD))
        env = card(torch=image.torch, host_packages=site.getsitepackages(), **settings) | {
            "RUNPOD_POD_ID": "pod",
            "RUNPOD_API_BASE_URL": url,
            "PODGUARD_HOLD": "0s",
            "PODGUARD_VOLUME_PATH": str(home),
            "HOME": str(home),
            "PATH": f"{python.parent}:{Path(sys.executable).parent}:{os.defpath}",
            "VIRTUAL_ENV": str(python.parents[1]),
            "UV_OFFLINE": "1",
        }
        options = {"env": env, "cwd": home, "start_new_session": True}  # with no terminal
        *setup, last = (run("bash", "-c", lines, **options) for lines in plan["scripts"])
        assert all(done.returncode == 0 for done in setup), setup
        return last, calls

    return start


@pytest.mark.parametrize(("engine", "machines"), [("skypilot", 3), ("dstack", 1)])
def test_a_good_gpu_trains_and_a_bad_one_exits_on_few_machines(engine, machines, on_a_pod):
    plan = answer(engine)
    good, _ = on_a_pod(plan)
    assert (good.returncode, "epoch 8" in good.stdout) == (0, True), good.stderr
    bad, calls = on_a_pod(plan, sm=120)
    assert (bad.returncode, "epoch" in bad.stdout, calls) == (80, False, []), bad.stderr
    assert plan["machines"] == machines


@pytest.mark.parametrize("engine", RECIPES)
def test_without_its_option_the_gate_would_stop_the_pod(engine, on_a_pod):
    done, calls = on_a_pod(answer(engine, " --on-fail exit --", " --"), sm=120)
    assert (done.returncode, calls) == (80, ["/v2/pods/pod/action"])


@pytest.mark.parametrize(
    "change",
    [
        ("skypilot", "on_errors: 2", "on_errors: 2\n    recover_on_exit_codes: [80]"),
        ("dstack", "[no-capacity]", "[no-capacity, error]"),
    ],
    ids=RECIPES,
)
def test_the_retry_that_a_recipe_warns_of_would_never_end(change):
    assert answer(*change)["machines"] == ENOUGH


@pytest.mark.parametrize(
    ("engine", "old", "new"),
    [
        ("skypilot", "num_nodes", "node_count"),
        ("skypilot", "dist/podguard", "nowhere/podguard"),
        ("dstack", "idle_duration", "idle_for"),
    ],
)
def test_the_engines_refuse_a_wrong_recipe(engine, old, new):
    done = ask(engine, old, new)
    assert done.returncode
    assert new in done.stderr
