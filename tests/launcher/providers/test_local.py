"""--provider local, on a simulated card."""

import os
import random
import shutil
from pathlib import Path

import pytest

from podguard import providers
from podguard.model.offer import Endpoint
from podguard.providers.machines.link import link_to
from tests.support import conformance, write
from tests.support.machines import card, environment
from tests.support.rentals import podguard, podguard_json, results, run_job

SHOWS = "import os; print(*(os.environ.get(name) for name in {}))"


@pytest.fixture(autouse=True)
def workstation(monkeypatch, tmp_path):
    """Its GPUs are its own, since a lock holds for the whole machine."""
    for name, value in card(count=3, machine=random.getrandbits(64)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PODGUARD_PROVIDER", "local")
    monkeypatch.setenv("PODGUARD_PYTHON", str(environment(tmp_path / "env", {"own.py": ""})))
    link_to.cache_clear()
    yield
    assert [each.name for each in Path.home().glob(".podguard-runs/*/pod.json")] == []


@pytest.mark.parametrize("check", conformance.CHECKS)
def test_conformance(check):
    check(providers.connect(Endpoint("local")), "")


def test_of_a_long_log_the_end_is_read():
    write({".podguard-runs/pod.log": "a line\n" * 10**6 + "the last line\n"}, Path.home())
    assert providers.connect(Endpoint("local")).logs("pod").endswith("a line\nthe last line\n")


def test_a_job_has_the_machines_packages_and_home_and_a_folder_of_its_own():
    done = run_job("import os, own; open('result', 'w').write(os.environ['HOME'])")
    assert results() == {"result": os.fsencode(Path.home())}, done.stderr
    assert (os.listdir(Path.home()), os.path.exists("result")) == ([".podguard-runs"], False)
    assert "goes on billing" not in done.stderr


def test_a_job_gets_the_shells_variables_but_no_secret_that_it_was_not_given():
    env = {"RUNPOD_API_KEY": "the-accounts-key", "A_TOKEN": "aaaaaaaa", "B_TOKEN": "b", "DATA": "d"}
    done = run_job(SHOWS.format([*env]), "--env", "B_TOKEN", env=env)
    assert done.stdout == "None None b d\n", done.stderr


def test_numbers_count_among_the_gpus_that_the_user_and_podguard_have_left():
    job, shown = SHOWS.format(["CUDA_VISIBLE_DEVICES"]), {"CUDA_VISIBLE_DEVICES": "2,1"}
    assert run_job(job, "--gpu-count", "2", env=shown).stdout == "2,1\n"
    assert run_job(job, "--env", "CUDA_VISIBLE_DEVICES=0", env=shown).stdout == "2\n"


@pytest.mark.parametrize("checkpoint", ["~/saves", "linked"])
def test_a_resumed_job_destroys_nothing_outside_its_folder(checkpoint):
    job = "import os; path = os.path.expanduser('~/saves/state')\n"
    saves = "os.system('mkdir ~/saves; ln -s ~/saves linked'); open(path, 'w').write('saved')"
    first = run_job(job + saves, "--checkpoint-dir", checkpoint).report["id"]
    write({"saves/state": "newer", "saves/unread": "the user's own"}, Path.home())
    write({"job.py": job + "print(open(path).read())"})
    assert podguard("run", "--resume", first).stdout == "newer\n"
    assert (Path.home() / "saves/unread").stat().st_atime > 1e9
    os.utime(Path.home() / "saves/state", (0, 0))
    assert podguard("run", "--resume", first).stdout == "saved\n"
    (aside,) = Path.home().glob(f".podguard-runs/replaced-by-*{Path.home()}/saves/state")
    assert aside.read_text() == "newer"


def test_tmux_in_a_job_has_a_server_of_its_own():
    done = run_job(SHOWS.format(["TMUX", "TMUX_TMPDIR"]), env={"TMUX": "/tmp/the-users,1,0"})
    assert done.stdout.startswith(f"None {Path.home()}/.podguard-runs/")


def test_sweep_does_not_go_back_to_a_machine_after_the_run():
    run_job("")
    shutil.rmtree(Path.home() / ".podguard-runs")
    assert (podguard("sweep").returncode, os.listdir(Path.home())) == (0, [])


def test_gpus_lists_each_card():
    assert [offer["stock"] for offer in podguard_json("gpus")["offers"]] == ["free"] * 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--gpu", "h100"), "There is no h100, only: NVIDIA A40."),
        (("--min-vram", "80"), "No GPU has the 80 GB"),
        (("--volume", "data"), "this machine has no network volumes"),
        (("--host", "box"), "--host is for --provider ssh or slurm, not local"),
        (("--sbatch=-pgpu",), "--sbatch is for --provider slurm, not local"),
        (("--provider", "ssh"), "--provider ssh needs --host"),
        (("--provider", "slurm,runpod"), "slurm cannot be combined with another"),
        (("--provider", "slurm", "--host", "a,b"), "takes one --host"),
        (("--provider", "runpod", "--nodes", "2"), "--nodes needs --provider slurm"),
    ],
)
def test_what_cannot_be_had_is_named(options, words):
    done = run_job("", *options)
    assert (done.returncode > 0, words in done.stderr.splitlines()[-1]) == (True, True), done.stderr
