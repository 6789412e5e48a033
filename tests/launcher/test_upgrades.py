"""Runs that an earlier release began, taken over by today's while they are live."""

import io
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from podguard.images import label, memory
from podguard.records.store import Store
from podguard.runs.checkpoints import last_checkpoint
from podguard.schedules.store import Schedules
from podguard.sim.apis import vast
from podguard_entrypoint import archive
from podguard_entrypoint.facts import Build, Library
from tests.support import ROOT, eventually, run, write
from tests.support.rentals import (
    PODGUARD,
    SLEEPS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    wait_for,
)

pytestmark = pytest.mark.slow

RELEASES = ("b1f3a66", "e05b06a")
FIRST_WITH_BATCHES = "6fb3610"


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """Unpack an earlier release, and return the variables that make `podguard` mean that one."""
    monkeypatch.setattr(vast, "_arrives", lambda _: True)  # or its pod would never have started
    sources = run("git", "archive", request.param, "entrypoint", "launcher", cwd=ROOT, text=False)
    if sources.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(sources.stdout)) as packed:
        packed.extractall(tmp_path / "release", filter="data")
    path = [*map(str, (tmp_path / "release").iterdir()), os.environ["PYTHONPATH"]]
    return {"PYTHONPATH": os.pathsep.join(path)}


@pytest.fixture
def begin(release):
    """Return a function that starts a job with that release, and then kills its launcher.

    Only `until` lets today's code open the store, after which that release no longer can.
    """

    def start(source, *options, until=None, kill=True):
        write({"job.py": source})
        process = subprocess.Popen(
            [*PODGUARD, "run", "job.py", *options],
            env=os.environ | release,
            stdout=subprocess.PIPE,
        )
        assert process.stdout.readline() == b"ready\n"
        listed = podguard_json("ps", env=release)
        assert "batches" not in listed, "it is today's"
        run_id = listed["runs"][0]["id"]
        if until:
            eventually(lambda: until(Store().find(run_id)))
        if not kill:
            return run_id, process
        kill_the_launcher(process, run_id)
        return run_id

    return start


def test_all_that_a_release_left_is_opened_attached_collected_and_swept(cloud, release, begin):
    simulator = cloud()

    def writes(name):
        return f"print('ready')\n{wait_for(f'../{name}')}open({name!r}, 'w').write('1')"

    write({"once.py": "print('done'); open('finished', 'w').write('1')"})
    finished = json.loads(
        podguard("run", "once.py", "--json", env=release).stdout.partition("\n")[2]
    )
    podguard("schedule", "add", "daily", "--cron", "@daily", "--", "once.py", env=release)
    stopped = begin(writes("stopped"), "--linger", "1s")
    Path("../stopped").touch()
    eventually(lambda: [pod.state for pod in simulator.world.living] == ["stopped"])
    running = begin(writes("running"))
    before = podguard_json("schedule", "list", env=release)

    listed = {each["id"]: each for each in podguard_json("ps", "--all")["runs"]}
    assert list(listed) == [running, stopped, finished["id"]]
    assert all(
        listed[finished["id"]][key] == finished[key] for key in finished if key != "attempts"
    )
    assert finished["attempts"][0].items() <= listed[finished["id"]]["attempts"][0].items()
    assert podguard("logs", finished["id"]).stdout == "done\n"
    assert podguard_json("schedule", "list") == before

    assert podguard("attach", stopped).returncode == 0
    assert [(a["run"], a["action"]) for a in podguard_json("sweep")["actions"]] == [
        (running, "resumed")
    ]
    Path("../running").touch()
    assert podguard("attach", running).returncode == 0
    assert results() == {"finished": b"1", "stopped": b"1", "running": b"1"}
    assert (podguard_json("sweep")["actions"], len(simulator.world.pods)) == ([], 3)

    schedules = Schedules()
    schedules.save(replace(schedules.all()[0], handled_until=0))
    (slot,) = podguard_json("schedule", "tick")["slots"]
    assert podguard("attach", slot["run"]).stdout == "done\n"


def test_a_supervisor_of_that_release_goes_on_after_the_store_is_migrated(cloud, begin):
    cloud()
    run_id, launcher = begin(SLEEPS, until=bool, kill=False)
    assert podguard_json("sweep")["actions"][0]["action"] == "spared"
    assert (podguard("cancel", run_id).returncode, results()) == (0, {"partial": b"x"})
    launcher.communicate()
    assert launcher.returncode == 143


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_a_running_job_is_attached_and_collected(cloud, begin, provider):
    cloud(provider=provider)
    source = f"open('a', 'w').write('1'); print('ready')\n{wait_for('../go')}os.symlink('a', 'b')"
    run_id = begin(source, until=lambda begun: (begun.results_folder / "a").exists())
    Path("../go").touch()
    done = podguard("attach", run_id)
    assert (done.returncode, results()) == (0, {"a": b"1", "b": b"1"}), done.stderr


def test_a_pod_that_stopped_itself_with_results_is_collected(cloud, begin):
    simulator = cloud()
    run_id = begin(
        f"print('ready')\n{wait_for('../go')}open('a', 'w').write('1')", "--linger", "1s"
    )
    Path("../go").touch()
    eventually(lambda: only_pod(simulator).state == "stopped")
    assert (podguard("attach", run_id).returncode, results()) == (0, {"a": b"1"})


def test_a_sweep_takes_a_running_job_up(cloud, begin):
    cloud()
    run_id = begin(f"print('ready')\n{wait_for('../go')}open('a', 'w').write('1')")
    assert podguard("sweep").returncode == 0
    Path("../go").touch()
    eventually(lambda: Store().find(run_id).ended)
    assert results() == {"a": b"1"}


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_a_pod_that_a_release_has_kept_is_left_alone_by_a_batch_and_can_be_deleted(cloud, release):
    cloud()
    write({"job.py": ""})
    keeper = podguard_json("run", "job.py", "--keep", "10m", env=release)["id"]
    done = podguard("run", "job.py", "--each", "n=1,2", "--", "{n}")
    assert (done.returncode, "another version of podguard rented it" in done.stderr) == (0, True)
    assert podguard("cancel", keeper).returncode == 0


@pytest.mark.parametrize("release", [FIRST_WITH_BATCHES], indirect=True)
def test_a_live_batch_goes_on_with_the_agent_and_pod_that_it_began_with(cloud, release):
    simulator = cloud()
    write({"job.py": f"import sys; print('ready')\n{wait_for('../go')}open(sys.argv[1], 'w')"})
    options = ("--each", "n=a,b", "--parallel", "1", "--budget", "5", "--", "{n}")
    process = subprocess.Popen(
        [*PODGUARD, "run", "job.py", *options], env=os.environ | release, stdout=subprocess.PIPE
    )
    assert process.stdout.readline().endswith(b"] ready\n")
    (batch,) = Store().batches()
    assert Store().find(batch.job_id(1)).agent_path.read_bytes() != archive.build(), "it is today's"
    kill_the_launcher(process, batch.id)
    Path("../go").touch()
    assert (podguard("attach", batch.id).returncode, results()) == (0, {"a": b"", "b": b""})
    assert only_pod(simulator).state == "deleted"


def test_a_running_job_is_cancelled(cloud, begin):
    cloud()
    assert (podguard("cancel", begin(SLEEPS)).returncode, results()) == (0, {"partial": b"x"})


def test_a_suspicion_that_the_old_agent_cannot_check_does_not_move_the_job(cloud, begin):
    simulator = cloud()
    error = "RuntimeError('CUDA error: unknown error')"
    run_id = begin(f"print('ready')\n{wait_for('../go')}raise {error}")
    Path("../go").touch()
    assert (podguard("attach", run_id).returncode, len(simulator.world.pods)) == (1, 1)


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_the_old_agent_and_checkpoint_move_to_a_pod_with_todays_loader(cloud, begin, provider):
    simulator = cloud(provider=provider)
    source = """if 1:
        import os, sys, time
        if os.path.exists("state"):
            sys.exit(print("resumed from", open("state/step").read()))
        os.mkdir("state"), open("state/step", "w").write("1"), print("ready"), time.sleep(600)"""
    run_id = begin(source, "--checkpoint-dir", "state", until=last_checkpoint)
    with simulator.world.lock:
        simulator.world.delete(only_pod(simulator), "fault")
    done = podguard("attach", run_id)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "resumed from 1"), done.stderr


@pytest.mark.parametrize("release", RELEASES[:1], indirect=True)
def test_the_label_and_image_facts_of_a_release_are_read_whole(release):
    program = (
        "from podguard.images import label, memory\n"
        "from podguard_entrypoint.facts import Build, Library\n"
        "vision = Library('_C.so', ((('sm_90',), 3),), package='torchvision')\n"
        "build = Build('2.4.1+cu124', (12, 4), targets=('sm_90',), libraries=(vision,))\n"
        "memory.remember('key', build, 'a gate')\n"
        "print(label.write(build, ['layer'], 'gate'))"
    )
    written = run(sys.executable, "-P", "-c", program, env=release).stdout
    assert "packages" not in json.loads(written)["build"], "it is today's"
    vision = Library("_C.so", ((("sm_90",), 3),), package="torchvision")
    build = Build("2.4.1+cu124", (12, 4), targets=("sm_90",), libraries=(vision,))
    image = SimpleNamespace(labels={label.NAME: written}, diff_ids=["layer", "gate"])
    assert (label.read(image), memory.recall("key")) == ((build, "gate", True), (build, "a gate"))
