"""A pod can always be stopped, whatever is wrong with the user's machine."""

import contextlib
import os
import re
import shutil
import signal
import sqlite3
import time
from pathlib import Path

import pytest

from podguard.model import run_files
from podguard.model.store import Store
from podguard.pods.pod import Accounts
from podguard.providers.rate_limit import Priority, RateLimit
from podguard.providers.sim.scenario import Fault, Volume
from podguard.supervisor import emergency, upload
from podguard.supervisor import ending as closing
from podguard.supervisor.events import ClockSet
from podguard.supervisor.transitions import transition
from podguard.system.clock import Clock, Timeouts
from podguard_entrypoint.files.tree import silent
from tests.support import eventually
from tests.support.disks import fill, small_disk
from tests.support.rentals import (
    SLEEPS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    start_job,
    supervise_here,
    wait_for,
)

pytestmark = pytest.mark.slow

HASTE = Timeouts().scaled(0.1)


@pytest.fixture
def state():
    with small_disk(os.environ["PODGUARD_HOME"], 16) as folder:
        yield folder


def fill_for_good(state):
    """As a program does that also takes whatever podguard frees."""
    (state / "reserve").unlink()
    return fill(state)


def close_cleanly(state):
    """Leave the store as after a reboot: without the files that SQLite needs room to make."""
    for name in ("runs.db", "rates.db"):
        with contextlib.closing(sqlite3.connect(state / name)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def test_cancel_works_as_ever_on_a_full_disk_thanks_to_the_reserve(cloud, state):
    cloud()
    process, run_id = start_job(SLEEPS)
    kill_the_launcher(process, run_id)
    close_cleanly(state)
    fill(state)
    done = podguard("cancel", run_id)
    assert (done.returncode, results()) == (0, {"partial": b"x"}), done.stderr


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_without_any_room_cancel_stops_the_pod_and_the_results_come_later(cloud, state, provider):
    simulator = cloud(provider=provider)
    process, run_id = start_job(SLEEPS, "--restartable")
    kill_the_launcher(process, run_id)
    close_cleanly(state)
    filler = fill_for_good(state)
    swept = podguard("sweep")
    assert (swept.returncode, only_pod(simulator).state) == (2, "running")
    assert f"podguard cancel {run_id}" in swept.stderr
    done = podguard("cancel", run_id)
    assert (done.returncode, only_pod(simulator).state) == (85, "stopped")
    assert re.fullmatch(
        r"podguard: cannot use .* its disk is full\. Pod .* is stopped .*\n", done.stderr
    )
    filler.unlink()
    assert podguard("attach", run_id).returncode == 128 + signal.SIGTERM
    assert (results(), len(simulator.world.pods)) == ({"partial": b"x"}, 1)


def test_a_job_outlives_a_full_disk_and_its_pod_is_then_stopped(cloud, state):
    simulator = cloud()
    process, run_id = start_job(
        f"print('ready')\n{wait_for('../go')}open('result', 'w').write('x')"
    )
    close_cleanly(state)
    filler = fill_for_good(state)
    Path("../go").touch()
    errors = process.communicate()[1]
    assert (process.returncode, only_pod(simulator).state) == (85, "stopped"), errors
    assert "its disk is full" in errors
    filler.unlink()
    assert (podguard("attach", run_id).returncode, results()) == (0, {"result": b"x"})


def test_an_upload_needs_no_room_at_home(cloud, state, monkeypatch):
    send = upload.project

    def on_a_full_disk(context, _):
        filler = fill(state)
        try:
            send(context, silent)
        finally:
            filler.unlink()

    cloud(volumes=(Volume("data"),))
    monkeypatch.setattr(upload, "project", on_a_full_disk)
    conclusion = supervise_here("open('result', 'w').write('x')", "--volume", "data")
    assert conclusion.outcome == "succeeded"
    assert results() == {"result": b"x"}


def test_results_that_do_not_fit_leave_room_for_the_store_and_warn_early(cloud, state):
    simulator = cloud()
    source = f"open('big', 'wb').write(bytes(15_000_000)); print('ready')\n{wait_for('../go')}"
    process, run_id = start_job(source, "--output", state / "outputs")
    next(line for line in process.stderr if "cannot be copied home while the job runs" in line)
    Path("../go").touch()
    assert "the disk is full" in process.communicate()[1]
    assert (process.returncode, only_pod(simulator).state) == (85, "stopped")
    assert (state / "reserve").exists()
    assert podguard("cancel", "--discard", run_id).returncode == 0


def damage(path):
    content = path.read_bytes()
    path.write_bytes(content[:4096] + os.urandom(len(content) - 4096))


def test_with_a_damaged_store_the_pod_can_be_stopped_and_a_new_store_takes_the_run_over(cloud):
    simulator, state = cloud(), Path(os.environ["PODGUARD_HOME"])
    process, run_id = start_job(SLEEPS)
    kill_the_launcher(process, run_id)
    close_cleanly(state)
    damage(state / "runs.db"), damage(state / "rates.db")
    listed = podguard("ps")
    assert (listed.returncode, listed.stderr.count("\n")) == (2, 1)
    assert "runs.db is damaged" in listed.stderr
    assert (podguard("cancel", run_id).returncode, only_pod(simulator).state) == (85, "stopped")
    for path in state.glob("runs.db*"):
        path.unlink()
    assert (podguard("cancel", run_id).returncode, results()) == (0, {"partial": b"x"})


def test_a_store_that_was_emptied_hides_no_pod(cloud):
    cloud()
    state = Path(os.environ["PODGUARD_HOME"])
    process, run_id = start_job(SLEEPS)
    kill_the_launcher(process, run_id)
    close_cleanly(state)
    (state / "runs.db").write_bytes(b"")
    assert (podguard("cancel", run_id).returncode, results()) == (0, {"partial": b"x"})


@pytest.fixture
def orphan(cloud):
    """A simulator, and a run whose job is running without a launcher."""
    simulator = cloud()
    process, run_id = start_job(SLEEPS)
    kill_the_launcher(process, run_id)
    yield simulator, Store().find(run_id)
    podguard("cancel", "--discard", run_id)


def test_cancel_stops_the_pod_although_not_even_an_empty_file_can_be_made(orphan, monkeypatch):
    simulator, run = orphan
    monkeypatch.setattr(run_files, "_folder", lambda: Path("/proc/nowhere"))
    assert emergency.cancel(run, Accounts(Clock(), HASTE), discard=False).action == "stopped"
    assert only_pod(simulator).state == "stopped"


def test_without_a_store_a_job_behind_a_broken_proxy_gets_its_time(orphan):
    simulator, run = orphan
    simulator.world.faults.append(Fault("proxy-502", times=999))
    assert emergency.end_bill(run, Accounts(Clock(), HASTE)).action == "spared"
    run.attempts[0] = transition(run.attempts[0], ClockSet(-run.plan.timeout), run.plan).attempt
    assert emergency.end_bill(run, Accounts(Clock(), HASTE)).action == "stopped"


def test_without_a_store_a_pod_is_not_gone_because_another_account_lacks_it(orphan):
    _, run = orphan
    run.leases[0].key_id, run.leases[0].pod_id = "of another account", "unknown"
    assert emergency.end_bill(run, Accounts(Clock(), HASTE)).action == "failed"


@pytest.mark.parametrize("setup", [(), ("--setup", "sleep 2; echo ready; sleep 2")])
@pytest.mark.parametrize("hours", [3, -3])
def test_a_job_goes_on_and_costs_the_same_when_the_clock_is_set(cloud, hours, setup):
    cloud()
    output = Path(os.environ["PODGUARD_HOME"], "runs/id/output-1")

    class SetOnceTheJobRuns(Clock):
        def now(self):
            return time.time() + hours * 3600 * (
                output.exists() and b"ready" in output.read_bytes()
            )

    source = "import time; print('ready'); time.sleep(3)"
    conclusion = supervise_here(
        source, "--timeout", "2h", "--budget", "1", *setup, clock=SetOnceTheJobRuns()
    )
    assert conclusion.outcome == "succeeded"
    assert 3 < Store().find("id").attempts[0].billed_seconds(0) < 200


def test_calls_from_before_the_clock_was_set_back_hold_no_delete_up():
    class Ahead(Clock):
        def now(self):
            return time.time() + 3 * 3600

    before = RateLimit("account", Ahead(), (1, 60))
    before.acquire(Priority.URGENT), before.pause(30)
    assert RateLimit("account", Clock(), (1, 60)).acquire(Priority.POLL) is None


def test_a_runs_variables_are_gone_when_it_ends_although_another_run_is_live(cloud):
    cloud()
    process, run_id = start_job(SLEEPS)
    assert run_job("", "--env", "HF_TOKEN=hf_the_secret").returncode == 0
    files = [path for path in Path(os.environ["PODGUARD_HOME"]).rglob("*") if path.is_file()]
    holding = [path.name for path in files if b"hf_the_secret" in path.read_bytes()]
    podguard("cancel", run_id), process.communicate()
    assert holding == []


def test_a_run_that_printed_much_says_how_to_get_the_room_back(cloud, monkeypatch):
    cloud()
    monkeypatch.setattr(closing, "_MUCH_OUTPUT", 1000)
    supervise_here("print('x' * 2000)")
    run = Store().find("id")
    assert f"Delete {run.folder} " in run.warnings[0]
    shutil.rmtree(run.folder)
    assert (podguard("logs", "id").returncode, len(podguard_json("ps", "--all")["runs"])) == (0, 1)


def test_ps_gives_programs_a_state_from_a_closed_set(cloud):
    cloud()
    process, run_id = start_job(SLEEPS)

    def state():
        return podguard_json("ps", "--all")["runs"][0]["state"]

    states = [state()]
    kill_the_launcher(process, run_id)
    states += [eventually(lambda: state() != "running" and state())]
    podguard("cancel", run_id)
    assert [*states, state()] == ["running", "unwatched", "ended"]
