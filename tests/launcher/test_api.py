"""`podguard.launch` and `podguard.get_run`."""

import json
import logging
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import podguard
from podguard.providers.sim.scenario import ImageSpec
from tests.support import ROOT, eventually, parts, run, write
from tests.support.rentals import SLEEPS, podguard_json, run_job
from tests.support.schemas import conforms

slow = pytest.mark.slow
ECHOES = """\
import json, os, sys
json.dump([*sys.argv[1:], os.environ.get("V")], open("seen", "w"))
print("out", flush=True), print("err \\N{SNOWMAN}", file=sys.stderr), sys.exit(3)
"""


def seen(folder):
    return json.loads((folder / "seen").read_text())


def with_users_packages():
    return {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{parts.part('api-users')}"}


def test_a_job_is_launched_and_awaited_in_silence(cloud, capfd, caplog):
    cloud()
    write({"job.py": ECHOES, "podguard.toml": "name = 'mine'\nenv = {V = 'file'}\nspot = true"})
    arguments = ["a b", 1e-3, True, Path("x/y")]
    launched = podguard.launch(
        Path("job.py"), arguments, env={"V": 1}, spot=False, timeout="1h", parallel=2, budget=None
    )
    assert (launched.exit_code, launched.report["outcome"]) == (None, "running")
    assert launched.wait() is launched
    assert (launched.exit_code, launched.logs()) == (3, "out\nerr \N{SNOWMAN}\n")
    assert seen(launched.results) == ["a b", "0.001", "True", "x/y", "1"]
    assert launched.results == Path("outputs", launched.id).absolute()
    assert launched.report == podguard_json("cancel", launched.id)
    assert podguard.get_run("mine") == pickle.loads(pickle.dumps(launched)) == launched.cancel()
    assert capfd.readouterr() == ("", "")
    warning = ("podguard", logging.WARNING, "--parallel does nothing without --each.")
    assert warning in caplog.record_tuples


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (["absent.py"], {}, "no such file"),
        ([], {}, "name a script"),
        (["job.py", "--lr 1"], {}, "args takes a list"),
        (["job.py", [["nested"]]], {}, "args: expected text or a number"),
        (["job.py", ["a\0"]], {}, "args: expected text or a number"),
        ([["python", "job.py"]], {}, "script: expected text or a number"),
        (["job.py"], {"budgit": 1}, "did you mean budget"),
        (["job.py"], {"budget": -1}, "budget: '-1' is not a positive number"),
        (["job.py"], {"env": {"A": None}}, "env: expected text or a number"),
        (["job.py"], {"dry_run": True}, "no dry run"),
        (["job.py"], {"dry-run": "yes"}, "no dry run"),
        (["job.py"], {"resume": "nope"}, "there is no run 'nope'"),
        (["job.py"], {"resume": "\udc80"}, "there is no run"),
        (["job.py", ["{n}"]], {"each": {"n": []}}, "--each n has no values"),
    ],
)
def test_whatever_is_wrong_raises_one_error_and_rents_nothing(cloud, arguments, options, words):
    simulator = cloud()
    write({"job.py": ""})
    with pytest.raises(podguard.PodguardError, match=words) as raised:
        podguard.launch(*arguments, **options)
    assert (raised.value.exit_code, simulator.world.pods) == (2, {})


def test_a_provider_that_refuses_and_a_bad_variable_raise_it_too(cloud, monkeypatch):
    cloud()
    write({"job.py": ""})
    for name, exit_code in (("RUNPOD_API_KEY", 87), ("PODGUARD_BUDGET", 2)):
        monkeypatch.setenv(name, "wrong")
        with pytest.raises(podguard.PodguardError) as raised:
            podguard.launch("job.py")
        assert raised.value.exit_code == exit_code
    with pytest.raises(podguard.PodguardError, match="there is no run"):
        podguard.get_run("")


def test_importing_the_package_loads_no_launcher():
    program = "import sys, podguard; podguard.PodguardError; assert 'click' not in sys.modules"
    assert run(sys.executable, "-c", program).returncode == 0


@slow
def test_the_types_are_public():
    uses = ["run: podguard.RunHandle = podguard.launch('a', [1]).wait()", "x: str = run.exit_code"]
    write({"user.py": "\n".join(["import podguard", *uses, "podguard.lanuch"])})
    paths = {"MYPYPATH": f"{ROOT / 'launcher'}{os.pathsep}{ROOT / 'entrypoint'}", "PYTHONPATH": ""}
    done = run(sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py", env=paths)
    errors = [line.split(":")[1] for line in done.stdout.splitlines() if ": error" in line]
    assert errors == ["3", "4"], done.stdout


@slow
def test_threads_share_kept_pods_and_none_is_rented_twice(cloud):
    simulator = cloud()
    write({"job.py": ECHOES})

    def trial(number):
        return podguard.launch("job.py", [number], keep="5m").wait()

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(trial, range(12)))
        list(pool.map(podguard.RunHandle.cancel, runs))
    assert [seen(each.results)[0] for each in runs] == [*map(str, range(12))]
    assert len(simulator.world.pods) <= 4


@slow
def test_a_run_of_the_command_line_is_found_and_one_of_ours_is_cancelled(cloud):
    cloud()
    assert podguard.get_run(run_job("print(1)").report["id"][:5]).logs() == "1\n"
    write({"job.py": SLEEPS})
    launched = podguard.launch(args=["python", "job.py"])
    eventually(lambda: launched.logs() == "ready\n")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(launched.wait)
        assert launched.cancel().exit_code == waiting.result().exit_code == 143
    assert (launched.results / "partial").read_text() == "x"


@slow
def test_a_batch_is_a_run_with_jobs(cloud):
    cloud()
    write({"job.py": ECHOES})
    batch = podguard.launch("job.py", ["{n}"], each={"n": range(2)}, parallel=2).wait()
    jobs = [podguard.get_run(job["id"]) for job in batch.report["jobs"]]
    assert [(job.exit_code, seen(job.results)[0]) for job in jobs] == [(3, "0"), (3, "1")]
    assert (batch.exit_code, conforms("batch", batch.report)) == (3, True)
    assert (batch.results, batch.logs().count("] out\n")) == (Path("outputs").absolute(), 2)


@slow
def test_a_notebook_launches_a_job(cloud):
    cloud()
    write({"job.py": ECHOES})
    program = """import nbclient, nbformat.v4 as v4
cell = v4.new_code_cell("import podguard; podguard.launch('job.py').wait().exit_code")
nbclient.execute(v4.new_notebook(cells=[cell]))
print([each.get("data", each)["text/plain"] for each in cell.outputs])"""
    done = run(sys.executable, "-c", program, env=with_users_packages())
    assert done.stdout == "['3']\n", done.stderr


@slow
def test_the_search_with_optuna_needs_two_pods_and_leaves_none(cloud):
    simulator = cloud(images=(ImageSpec(torch="2.8.0+cu128"),))
    shutil.copytree(ROOT / "examples/search", ".", dirs_exist_ok=True)
    done = run(sys.executable, "search.py", env=with_users_packages())
    losses = [float(path.read_text()) for path in Path("outputs").glob("*/loss.txt")]
    assert f"The best loss is {min(losses):.4f}," in done.stdout, done.stderr
    assert (len(losses), len(simulator.world.pods)) == (6, 2)
