"""Saved jobs, a batch's unsuccessful jobs, and commands without a run's name."""

import os
from pathlib import Path

import pytest

from podguard.service import settings
from podguard_entrypoint.errors import UsageError
from tests.support import write
from tests.support.rentals import SLEEPS, podguard, podguard_json, run_job, start_job

JOBS = """\
gpu = "a40"
timeout = "1h"
env = {A = "file", B = "file"}

[jobs.train]
script = "train.py"
args = ["--lr", 0.10]
gpu = "h100"
env = {B = "job"}

[jobs.serve]
args = "python -m http.server '80 80'"
from = "train"
"""
FLAKY = """\
import os, sys
step = int(open("state/step").read()) if os.path.exists("state/step") else 0
print(sys.argv[1], os.environ["SEED"], step)
os.makedirs("state", exist_ok=True), open("state/step", "w").write(str(step + 1))
import time; time.sleep(2)
sys.exit(step < int(os.environ["SEED"]) - 1)
"""


def request_for(script, *arguments, **options):
    return settings.resolve({"script": script, "arguments": arguments, **options}).request


@pytest.mark.parametrize(
    "files",
    [
        {"podguard.toml": JOBS},
        {"podguard.toml": b"\xef\xbb\xbf" + JOBS.replace("\n", "\r\n").encode()},
        {"pyproject.toml": "[tool.podguard]\n" + JOBS.replace("[jobs", "[tool.podguard.jobs")},
    ],
)
def test_a_saved_job_has_its_command_and_goes_before_the_files_settings(files):
    write(files)
    request = request_for("train", "--fast")
    assert (request.script, request.arguments) == ("train.py", ("--lr", "0.10", "--fast"))
    assert (request.name, request.gpu, request.timeout) == ("train", "h100", 3600)
    assert request.env == ("A=file", "B=file", "B=job")


def test_flags_and_variables_go_before_a_saved_job(monkeypatch):
    write({"podguard.toml": JOBS})
    monkeypatch.setenv("PODGUARD_GPU", "l4")
    request = request_for("train", name="other")
    assert (request.gpu, request.name) == ("l4", "other")


def test_a_saved_job_without_a_script_is_a_command():
    write({"podguard.toml": JOBS})
    request = request_for("serve")
    assert (request.script, request.from_) == (None, "train")
    assert request.arguments == ("python", "-m", "http.server", "80 80")


def test_a_script_is_not_touched_by_the_saved_jobs():
    write({"podguard.toml": JOBS})
    assert request_for("train.py").gpu == "a40"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (JOBS.replace("jobs.train", "jobs.other"), "no saved job or file 'train'.*other, serve"),
        ("[jobs.train]\ngpu = 'a40'", "give it a script"),
        ("[jobs.train]\nscript = 'a.py'\ngpus = 1", "job train: there is no setting 'gpus'"),
        ("[jobs.train]\nargs = 'a \"b'", "no closing quotation"),
        ("[jobs.train]\nscript = ['a.py']", "script or args: expected text"),
        ("[jobs]\ntrain = 'a.py'", "as a table"),
        ("jobs = 4", "as a table"),
        ("[jobs.train]\nscript = 'a.py'\n[jobs.train.env]\nbudget = 1", "stands below"),
    ],
)
def test_a_job_that_cannot_be_read_gets_one_line(text, problem):
    write({"podguard.toml": text})
    with pytest.raises(UsageError, match=problem):
        request_for("train")


def test_a_job_of_a_folder_above_says_where_it_is():
    write({"podguard.toml": JOBS, "below/a": ""})
    os.chdir("below")
    with pytest.raises(UsageError, match=r"saved in \.\./podguard\.toml"):
        request_for("train")


@pytest.mark.slow
@pytest.mark.parametrize("to_a_bucket", [False, True])
def test_a_batch_is_resumed_with_its_unsuccessful_jobs_from_their_checkpoints(
    cloud, bucket, to_a_bucket
):
    cloud()
    saved = 'script = "job.py"\nargs = ["{seed}"]\neach = {seed = [1, 2, 3]}\n'
    saved += 'env = {SEED = "{seed}", TAG = "run-{seed}"}\ncheckpoint-dir = "state"\n'
    write({"job.py": FLAKY, "podguard.toml": f"[jobs.sweep]\n{saved}"})

    def printed(*words):
        done = podguard("run", *words)
        return done.returncode, [line.partition("] ")[2] for line in done.stdout.splitlines()]

    output = ["--output", bucket.url] if to_a_bucket else []
    assert printed("sweep", *output) == (1, ["1 1 0", "2 2 0", "3 3 0"])
    assert printed("--resume", "sweep") == (1, ["2 2 1", "3 3 1"])
    assert printed("--resume", "sweep") == (0, ["3 3 2"])
    assert "none to resume" in podguard("run", "--resume", "sweep").stderr


@pytest.mark.slow
def test_jobs_that_never_started_are_resumed_too(cloud):
    cloud()
    options = ["--each", "n=1,2,3,4,5", "--env", "N={n}", "--name", "it"]
    assert run_job("raise SystemExit(1)", *options).report["jobs"][-1]["outcome"] == "not-started"
    write({"job.py": ""})
    assert podguard_json("run", "--resume", "it")["message"] == "5 jobs succeeded."


@pytest.mark.slow
def test_the_only_run_need_not_be_named(cloud):
    cloud()
    process, run_id = start_job(SLEEPS)
    assert podguard("logs").stdout == "ready\n"
    assert podguard("exec", "--", "cat", "partial").stdout == "x"
    assert podguard("cp", ":partial", "copy").returncode == 0
    assert Path("copy").read_text() == "x"
    run_job("", "--keep", "10m", "--name", "other")
    for words in (["logs"], ["cancel"], ["attach"], ["port", "80"], ["exec", "--", "ls"]):
        done = podguard(*words)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert run_id in done.stderr
    podguard("cancel", "other")
    assert podguard_json("cancel")["id"] == run_id
    process.communicate()
