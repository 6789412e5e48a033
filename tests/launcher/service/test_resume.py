"""--resume: going on from a run's checkpoint, with its command and options."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from podguard.model.request import Request
from podguard.model.store import Store
from podguard.providers.sim.scenario import GpuSpec
from tests.support import write
from tests.support.rentals import A40, podguard, podguard_json, run_job

slow = pytest.mark.slow
COUNTS = """\
import os, pathlib, sys, time
step = pathlib.Path("state/step")
done = int(step.read_text()) if step.exists() else 0
print(done, *sys.argv[1:], os.environ.get("TOKEN"), os.environ.get("SEED"))
step.parent.mkdir(exist_ok=True), step.write_text(str(done + 1))
{}
"""
STATE = ("--checkpoint-dir", "state")


def until_it_is_copied():
    """Return an expression with which a job waits for its checkpoint to be at home."""
    pattern = os.path.abspath("outputs/*/state/*")
    is_there = f"lambda: bool(__import__('glob').glob({pattern!r}))"
    return f"[time.sleep(0.1) for _ in iter({is_there}, True)]"


def failed(*options, **more):
    return run_job(COUNTS.format("exit(done < 1)"), *STATE, *options, **more).report["id"]


@slow
def test_a_run_that_reaches_its_limit_prints_the_command_that_goes_on(cloud):
    cloud()
    source = COUNTS.format("done or time.sleep(600)")
    first = run_job(source, *STATE, "--timeout", "8s", "--gpu", "4090", "--", "--lr", "3")
    command = first.stderr.partition("`podguard run ")[2].partition("`")[0].split()
    assert (first.returncode, command) == (86, ["--resume", first.report["id"]]), first.stderr
    report = podguard_json("run", "--dry-run", *command, "--timeout", "1h")
    assert [offer["gpu"] for offer in report["offers"]] == ["NVIDIA GeForce RTX 4090"]
    second = podguard("run", *command, "--timeout", "1h")
    assert (second.returncode, second.stdout) == (0, "1 --lr 3 None None\n"), second.stderr
    assert Store().all()[-1].plan.timeout == 3600


@slow
def test_after_a_kill_in_a_save_it_is_the_last_whole_one(cloud):
    cloud()
    torn = f"done or ({until_it_is_copied()}, open(step, 'w'), os.kill(os.getpid(), 9))"
    first = run_job(COUNTS.format(torn), *STATE)
    assert podguard("run", "--resume", first.report["id"]).stdout == "1 None None\n"


@slow
def test_so_it_is_after_an_error_in_a_save(cloud):
    cloud()
    source = f"""if 1:
        import os, time, zipfile
        if os.path.exists("state"):
            exit(print(zipfile.ZipFile("state/model.pt").namelist()))
        os.mkdir("state")
        with zipfile.ZipFile("state/model.pt", "w") as model: model.writestr("whole", "x" * 999)
        {until_it_is_copied()}
        os.truncate("state/model.pt", 500), exit("No space left")"""
    assert podguard("run", "--resume", run_job(source, *STATE).report["id"]).stdout == "['whole']\n"


@slow
def test_a_flag_that_overruled_the_settings_file_with_the_default_still_does(cloud):
    cloud()
    write({"podguard.toml": "gpu = '4090'"})
    plan = podguard_json("run", "--resume", failed("--gpu", "any"), "--dry-run")
    assert len(plan["offers"]) == 2


@slow
def test_secrets_are_not_stored_and_are_asked_for_by_name(cloud):
    simulator = cloud()
    write({"vars": "SEED=7"})
    hook = "http://127.0.0.1:9/secret-hook"
    run_id = failed("--env", "TOKEN=hush-hush", "--env-file", "vars", "--notify", hook)
    assert "hush-hush" not in repr(Store().find(run_id))
    refused = podguard("run", "--resume", run_id)
    assert (refused.returncode, len(simulator.world.pods)) == (2, 1)
    assert refused.stderr.endswith("add --env TOKEN=...\n")
    done = podguard("run", "--resume", run_id, "--env", "TOKEN=new")
    assert (done.stdout, "--notify URL. That is not stored" in done.stderr) == ("1 new 7\n", True)


@slow
def test_by_name_from_another_folder_with_other_arguments_and_then_again(cloud):
    cloud()
    failed("--name", "tuning", "--", "old")
    write({"../elsewhere/podguard.toml": "gpu = 'h100'"})
    options = ("run", "--resume", "tuning")
    second = podguard(*options, "--report", "r.json", "--", "new", cwd="../elsewhere")
    assert (second.stdout, Path("../elsewhere/r.json").exists()) == ("1 new None None\n", True)
    assert podguard(*options).stdout == "2 new None None\n"


@slow
def test_at_another_provider(two_clouds):
    two_clouds(*[{"gpus": (GpuSpec(A40, 0.4),)}] * 2)
    del os.environ["PODGUARD_PROVIDER"]
    run_id = failed("--provider", "vast", "--spot")
    done = podguard("run", "--resume", run_id, "--provider", "runpod")
    assert (done.stdout, "--spot is dropped" in done.stderr) == ("1 None None\n", True), done.stderr
    assert Store().all()[-1].endpoint.name == "runpod"


@slow
def test_on_a_kept_pod(cloud):
    simulator = cloud()
    done = podguard("run", "--resume", failed("--keep", "5m"), "--keep", "0")
    assert (done.stdout, len(simulator.world.pods)) == ("1 None None\n", 1)


def test_without_a_checkpoint_nothing_is_rented(cloud):
    def refusal(run_id):
        done = podguard("run", "--resume", run_id)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
        return done.stderr

    simulator, store = cloud(), Store()
    assert "there is no run 'nope'" in refusal("nope")
    assert "had no --checkpoint-dir" in refusal(run_job("").report["id"])
    run = store.find(failed())
    migrated = Request(checkpoint_dir=run.plan.results.checkpoint_dir)
    store.save(replace(run, plan=replace(run.plan, request=migrated)))
    assert "were not stored; give them and its script" in refusal(run.id)
    assert podguard("run", "job.py", "--resume", run.id, "--dry-run").returncode == 0
    store.save(run), shutil.rmtree("outputs")
    assert "no whole checkpoint in" in refusal(run.id)
    assert len(simulator.world.pods) == 2
