"""A run's debug log explains what happened, and holds no secret."""

import json
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import Fault
from podguard.providers.sim.world import ACCOUNT_KEY
from podguard.supervisor.phases import boot
from podguard.system import trace
from podguard_entrypoint import __version__
from tests.support import write
from tests.support.rentals import podguard, run_job, supervise_here

SECRET = "a-token-of-the-job"


def notes_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_it_has_each_call_to_the_provider_from_the_plan_on_and_no_secret(cloud, provider):
    simulator = cloud(provider=provider, faults=(Fault("create-500"),))
    done = run_job("", "--env", f"TOKEN={SECRET}", "--", SECRET)
    run = Store().find(done.report["id"])
    notes, text = notes_in(run.log_path), run.log_path.read_text()
    answers = [note["status"] for note in notes if note["event"] == "http"]
    of_the_account = [call for call in simulator.world.calls if call.caller == "account"]
    assert len(answers) == len(of_the_account)
    assert max(answers) >= 500
    (pod,) = simulator.world.pods.values()
    settings = [value for name, value in pod.env.items() if name.endswith(("SECRET", "TLS0"))]
    assert [each for each in (ACCOUNT_KEY, SECRET, pod.key, *settings) if each in text] == []


def test_a_batchs_log_says_what_ran_and_leads_to_the_log_of_each_job(cloud):
    cloud()
    done = run_job("raise SystemExit(3)", "--each", "n=1", "--env", "A=b", "--", "{n}")
    notes = {note["event"]: note for note in notes_in(Store().batch(done.report["id"]).log_path)}
    assert notes["stored"]["version"] == __version__
    assert notes["stored"]["command"].endswith("job.py 1")
    assert "A" in notes["stored"]["variables"]
    of_the_job = notes_in(notes["job-ended"]["log"])
    assert [note["exit_code"] for note in of_the_job if note["event"] == "ended"] == [3]


def test_an_error_of_ours_names_the_log_which_has_its_traceback(cloud, monkeypatch):
    cloud()
    monkeypatch.setattr(boot, "_BootWatch", None)
    conclusion, path = supervise_here(""), Store().find("id").log_path
    assert str(path) in conclusion.message
    crash = next(note for note in notes_in(path) if note["event"] == "crashed")
    assert "wait_for_a_pod" in "".join(crash["traceback"])


def test_so_does_one_while_planning(cloud, monkeypatch):
    cloud()
    patch = "from podguard.service import launch; launch.quote_for = lambda *_: 1 / 0"
    write({"job.py": "", "../defective/sitecustomize.py": patch})
    done = podguard("run", "job.py", env={"PYTHONPATH": str(Path("../defective").absolute())})
    (run,) = Store().all()
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert str(run.log_path) in done.stderr
    assert "ZeroDivisionError" in notes_in(run.log_path)[-1]["error"]


def test_an_error_that_is_passed_over_again_and_again_is_noted_ever_more_rarely():
    with trace.recording(Path("log")):
        for _ in range(100):
            with trace.passing_over(OSError):
                raise OSError("no route")
    assert [note["times"] for note in notes_in("log")] == [1, 2, 4, 8, 16, 32, 64]


def test_an_error_of_another_kind_is_not_passed_over():
    with pytest.raises(KeyError), trace.passing_over(OSError):
        raise KeyError


def test_secrets_and_logins_are_masked_at_any_depth():
    trace.hide(SECRET)
    with trace.recording(Path("log")):
        trace.note("event", deep={"list": [f"say {SECRET}", "https://me:word@index.invalid/"]})
    assert notes_in("log")[0]["deep"] == {
        "list": ["say [secret]", "https://[login]@index.invalid/"]
    }
