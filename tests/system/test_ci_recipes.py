"""The workflows for GitHub Actions and the agent skill, run as written against the simulator."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from podguard.model.store import Store
from podguard.pods import names
from podguard.providers.sim.scenario import GpuSpec, HostSpec, ImageSpec
from tests.support import ROOT, eventually, parts, run, write
from tests.support.rentals import A40, only_pod, supervisors_of

pytestmark = pytest.mark.slow

WORKFLOWS = ROOT / "examples/github-actions"
SKILL = ROOT / "launcher/podguard/.agents/skills/podguard/SKILL.md"
WITH_PYTEST = (ImageSpec(torch="2.8.0+cu128"),)
STUCK = (GpuSpec(A40, 0.4, hosts=(HostSpec(fault="never-starts"),)),)
HANGS = """\
import os, signal, time
def test_hangs():
    signal.signal(signal.SIGINT, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("begun", "w"), time.sleep(600)
"""


class Runner:
    """Runs a workflow's shell steps as GitHub does. Its pipx leads to this podguard."""

    def __init__(self, workflow, monkeypatch):
        (job,) = YAML(typ="safe").load((WORKFLOWS / workflow).read_text())["jobs"].values()
        self.steps = {step["name"]: step for step in job["steps"] if "run" in step}
        self.temp = temp = Path(f"../runner-{workflow}").resolve()
        self._values = {"secrets.RUNPOD_API_KEY": os.environ["RUNPOD_API_KEY"]}
        self._values["vars.PODGUARD_SOURCE"] = str(Path(sys.executable).with_name("podguard"))
        self._values["runner.temp"] = str(temp)
        write({"bin/pipx": f'#!/bin/sh\nln -s "$2" {temp}/bin/podguard\n'}, temp)
        (temp / "bin/pipx").chmod(0o755)
        self._env = {n: v for n, v in os.environ.items() if not n.endswith("_API_KEY")}
        self._env |= {"RUNNER_TEMP": str(temp)}
        self._env |= {"PATH": f"{temp}/bin:/usr/bin:/bin", "PODGUARD_HOME": str(temp / "home")}
        assert self.start("Install podguard").wait() == 0
        monkeypatch.setenv("PODGUARD_HOME", str(temp / "podguard"))

    def start(self, name):
        step = self.steps[name]
        own = {
            name: re.sub(r"\$\{\{ (\S+) }}", lambda found: self._values[found[1]], text)
            for name, text in step["env"].items()
        }
        return subprocess.Popen(["bash", "-e", "-c", step["run"]], env=self._env | own)

    def vanish(self, process):
        process.kill(), process.wait()
        for pid in supervisors_of(Store().all()[0].id):
            os.kill(pid, signal.SIGKILL)

    def cancel(self, process):
        for number, patience in ((signal.SIGINT, 7.5), (signal.SIGTERM, 2.5)):
            process.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
        self.vanish(process)


def test_actionlint_accepts_them():
    tools = parts.part("actionlint/bin")
    done = run(tools / "actionlint", *WORKFLOWS.glob("*.yml"), env={"PATH": str(tools)})
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(("expected", "exit_code"), [(2, 0), (3, 1)])
def test_the_step_has_the_tests_result_and_their_report(cloud, monkeypatch, expected, exit_code):
    cloud(images=WITH_PYTEST)
    runner = Runner("gpu-tests.yml", monkeypatch)
    on_the_gpu = "torch.ones(2, device='cuda').sum()"
    write({"test_sum.py": f"import torch\ndef test_sum(): assert {on_the_gpu} == {expected}"})
    assert runner.start("Test on a GPU").wait() == exit_code
    assert runner.start("Leave no pod").wait() == 0
    (report,) = runner.temp.glob("results/*/junit.xml")
    assert f'failures="{exit_code}"' in report.read_text()


@pytest.mark.parametrize("ending", [Runner.cancel, Runner.vanish])
@pytest.mark.parametrize("is_up", [True, False])
def test_a_cancelled_workflow_leaves_no_pod(cloud, monkeypatch, ending, is_up):
    world = (cloud(images=WITH_PYTEST) if is_up else cloud(gpus=STUCK)).world
    runner = Runner("gpu-tests.yml", monkeypatch)
    write({"test_hangs.py": HANGS})
    process = runner.start("Test on a GPU")
    (pod,) = eventually(lambda: world.living)
    eventually(lambda: not is_up or any(pod.workspace.glob(".podguard/run/job/begun")))
    ending(runner, process)
    assert runner.steps["Leave no pod"]["if"] == "always()"
    assert (runner.start("Leave no pod").wait(), world.living) == (0, [])


def test_the_sweep_ends_the_bill_that_a_lost_runner_has_left(cloud, monkeypatch):
    simulator = cloud(gpus=STUCK)
    lost = Runner("gpu-tests.yml", monkeypatch)
    lost.steps["Test on a GPU"]["run"] = lost.steps["Test on a GPU"]["run"].replace("15m", "5s")
    write({"test_hangs.py": HANGS})
    process = lost.start("Test on a GPU")
    eventually(lambda: simulator.world.living)
    lost.vanish(process)
    pod = only_pod(simulator)
    eventually(lambda: time.time() > names.read(pod.name).up_by)
    assert Runner("sweep.yml", monkeypatch).start("Sweep the account").wait() == 0
    assert pod.state == "stopped"
    with simulator.world.lock:
        simulator.world.close()


def test_the_skills_commands_work_and_give_the_keys_that_it_names(cloud):
    cloud()
    _, head, text = SKILL.read_text().split("---\n", 2)
    assert YAML(typ="safe").load(head)["name"] == "podguard"
    write({"train.py": "import sys, time; time.sleep(0 if sys.argv[1:] else 3); open('a', 'w')"})
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines()
    plan, *_, last = printed = [run("sh", "-c", each, env={"PATH": path}) for each in commands]
    assert [each.returncode for each in printed] == [0] * len(commands)
    assert {"offers", "worst_case_usd", "warnings", "left_out"} <= json.loads(plan.stdout).keys()
    report = json.loads(last.stdout.splitlines()[-1])
    assert {"outcome", "message", "job_exit_code", "results"} <= report.keys()
