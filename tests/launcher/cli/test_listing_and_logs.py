"""Names, times and totals; the end of a log; cancelling all; trying a schedule."""

import time
from dataclasses import replace
from datetime import datetime

import pytest

from podguard.cli.display.progress import LastLines, OutputOnly
from podguard.model.store import Store
from podguard.service.schedules.schedule import Schedules
from tests.support import write
from tests.support.rentals import SLEEPS, podguard, podguard_json, results, run_job, start, wait_for

slow = pytest.mark.slow


def test_a_run_has_a_name_a_command_times_and_results(cloud):
    cloud()
    began = time.time() - 1
    run_job("print('first')", "--name", "lr-sweep")
    report = run_job("print('second'); open('out', 'w')", "--name", "lr-sweep", "--", "a b").report
    times = [
        datetime.fromisoformat(report[key]).timestamp() for key in ("created", "started", "ended")
    ]
    assert began <= times[0] <= times[1] <= times[2] <= time.time()
    assert (report["name"], report["command"]) == ("lr-sweep", ["python", "job.py", "a b"])
    assert podguard_json("ps", "--all")["runs"][0].items() >= report.items()
    row = podguard("ps", "--all").stdout.splitlines()[1]
    assert all(word in row for word in ("lr-sweep", f" outputs/{report['id']} ", "job.py 'a b'"))
    assert podguard("logs", "lr-sweep").stdout == "second\n"
    assert "will not do as a name" in podguard("run", "job.py", "--name", "a:b").stderr


def test_since_adds_up_what_was_spent(cloud):
    cloud()
    store = Store()
    recent = store.find(run_job("").report["id"])
    store.save(replace(recent, id="old", attempts=[], created=1e9, ended=1e9))
    for since, count in {"1h": 1, "2001-01-01": 2, "2999-01-01 10:00": 0}.items():
        listing = podguard_json("ps", "--since", since)
        assert len(listing["runs"]) == count
        assert listing["cost_usd"] == pytest.approx(recent.cost(0) * bool(count), abs=1e-6)
    assert (
        podguard("ps", "--since", "7d")
        .stdout.splitlines()[-1]
        .startswith("1 run; estimated cost $0.00")
    )
    assert "'yesterday' is no time" in podguard("ps", "--since", "yesterday").stderr


@pytest.mark.parametrize(
    "pieces", [[b"a\nb\n\nc\n"], [b"a", b"\nb", b"b\n", b"c"], [b"\n"] * 3, []]
)
@pytest.mark.parametrize("count", range(6))
def test_the_last_lines_are_those_of_tail(capsysbinary, pieces, count):
    view = LastLines(count, OutputOnly())
    for piece in pieces:
        view.output(1, piece)
    view.close()
    lines = b"".join(pieces).splitlines(keepends=True)
    assert capsysbinary.readouterr().out == b"".join(lines[max(len(lines) - count, 0) :])


@slow
def test_logs_can_begin_near_the_end_and_follow(cloud):
    cloud()
    write({"job.py": f"print(*range(9999), sep='\\n')\n{wait_for('../go')}print('later')"})
    job = start("job.py", "--name", "it")
    assert "9998\n" in iter(job.stdout.readline, "")
    logs = start("it", "--tail", "2", "-f", command="logs")
    assert [logs.stdout.readline(), logs.stdout.readline()] == ["9997\n", "9998\n"]
    write({"../go": ""})
    assert (logs.stdout.read(), logs.communicate()[1], job.communicate()[0]) == (
        "later\n",
        "",
        "later\n",
    )


@slow
def test_cancel_all_collects_from_each_and_leaves_no_pod(cloud):
    simulator = cloud()
    write({"job.py": SLEEPS, "../other/job.py": ""})
    podguard("run", "../other/job.py", "--keep", "10m")
    jobs = [start("job.py", "--name", "twin") for _ in range(2)]
    assert [job.stdout.readline() for job in jobs] == ["ready\n"] * 2
    assert "could be" in podguard("cancel", "twin").stderr
    assert [podguard("cancel", *words).returncode for words in ([], ["twin", "--all"])] == [2, 2]
    outcomes = [run["outcome"] for run in podguard_json("cancel", "--all")["runs"]]
    assert (outcomes, simulator.world.living) == (["succeeded", "cancelled", "cancelled"], [])
    assert all("Collected 1 file" in job.communicate()[1] for job in jobs)
    assert podguard("cancel", "--all").stdout == "There is no run to cancel.\n"


@slow
def test_a_schedule_can_be_tried_now_from_anywhere(cloud):
    cloud()
    write({"job.py": "print('tried'); open('out', 'w'); exit(4)"})
    podguard("schedule", "add", "nightly", "--cron", "@daily", "--", "job.py")
    before = Schedules().all()
    done = podguard("schedule", "run", "nightly", cwd="..")
    assert (done.returncode, done.stdout, results()) == (4, "tried\n", {"out": b""}), done.stderr
    assert "The key is only in this shell" in done.stderr
    assert Schedules().all() == before
    assert podguard_json("schedule", "list")["schedules"][0]["last"]["outcome"] == "failed"
    assert "there is no schedule" in podguard("schedule", "run", "weekly").stderr
