"""Runs that are unfinished at an upgrade: today's, with their rows put back into version 4."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from podguard.model.store import Store
from podguard.pods.channel import Channel
from podguard.service import cancellation
from podguard.supervisor import ownership
from podguard.system import locks
from tests.support import eventually, write
from tests.support.old_formats import in_version_4
from tests.support.rentals import (
    SLEEPS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    start,
    start_job,
)

pytestmark = pytest.mark.slow

SECRET = "a-token-of-the-job"
TO_VERSION_4 = """
    CREATE TABLE runs AS SELECT * FROM run_records;
    CREATE TABLE batches AS SELECT * FROM batch_records;
    CREATE TABLE leases (name, holder, document);
    DROP TABLE run_records; DROP TABLE batch_records; DROP TABLE lease_records;
    PRAGMA user_version = 4;
"""


def state():
    return Path(os.environ["PODGUARD_HOME"])


def make_old():
    store = Store()
    documents = {each.id: in_version_4(each) for each in (*store.all(), *store.batches())}
    for path in state().glob("unfinished/*.run"):
        path.with_suffix(".json").write_text(json.dumps(documents[path.stem]))
        path.unlink()
    del store
    with closing(sqlite3.connect(state() / "runs.db")) as database, database:
        database.executescript(f"PRAGMA secure_delete = ON; BEGIN; {TO_VERSION_4}")
        for name, document in documents.items():
            for attempt in document.get("attempts", ()):
                lease, attempt["lease"] = attempt["lease"], attempt["lease"]["name"]
                row = (lease["name"], name, json.dumps(lease))
                database.execute("INSERT INTO leases VALUES (?, ?, ?)", row)
            for table in ("runs", "batches"):
                query = f"UPDATE {table} SET document = ? WHERE id = ?"
                database.execute(query, (json.dumps(document), name))


def sql(query):
    with closing(sqlite3.connect(state() / "runs.db")) as database, database:
        return database.execute(query).fetchall()


@pytest.fixture
def simulator(cloud):
    """Its pods are deleted in the end, since many tests are about leaving one alone."""
    started = cloud()
    yield started
    with started.world.lock:
        for pod in list(started.world.living):
            started.world.delete(pod, "fault")


@pytest.fixture
def old_run(simulator):
    """The id of a run whose job is running, and whose supervisor is dead."""
    process, run_id = start_job(SLEEPS, "--env", f"TOKEN={SECRET}")
    kill_the_launcher(process, run_id)
    make_old()
    return run_id


@pytest.fixture
def old_batch(simulator):
    write({"job.py": SLEEPS})
    process = start("job.py", "--each", "n=1,2", "--parallel", "1", "--", "{n}")
    assert process.stdout.readline().endswith("ready\n")
    (batch,) = Store().batches()
    kill_the_launcher(process, batch.id)
    make_old()
    return batch.id


def test_it_is_listed_with_its_release(old_run):
    (line,) = [line for line in podguard("ps").stdout.splitlines() if old_run in line]
    assert "af05d1d" in line


@pytest.mark.parametrize("command", [("attach", "{}"), ("exec", "{}", "--", "true")])
def test_what_needs_its_agent_is_refused_with_the_way_to_finish_it(old_run, command):
    done = podguard(*(word.format(old_run) for word in command))
    assert done.returncode == 2
    assert f"release af05d1d beside this one and run `podguard attach {old_run}`" in done.stderr


def test_a_sweep_spares_its_running_job(simulator, old_run):
    assert [each["action"] for each in podguard_json("sweep")["actions"]] == ["spared"]
    assert only_pod(simulator).state == "running"


@pytest.mark.parametrize("command", [("sweep",), ("cancel", "--all")])
def test_a_pod_that_is_still_booting_is_deleted(cloud, command):
    simulator = cloud(boot_seconds=600)
    write({"job.py": SLEEPS})
    process = start("job.py")
    (run,) = eventually(lambda: [run for run in Store().all() if run.rented])
    kill_the_launcher(process, run.id)
    make_old()
    assert podguard(*command).returncode == 0
    assert only_pod(simulator).state == "deleted"


def test_cancel_stops_its_pod_and_says_how_to_get_the_results(simulator, old_run):
    done = podguard("cancel", old_run)
    assert only_pod(simulator).state == "stopped"
    assert (done.returncode, "install release af05d1d" in done.stderr) == (85, True)


def test_cancel_stops_a_pod_whose_agent_lacks_the_listing(simulator, old_run, monkeypatch):
    """This is how the first release's agent answers."""
    exchange = Channel._exchange

    def answer(channel, verb, message):
        if verb == "listing":
            return b'{"entries": [], "total": null, "missing": []}\n'
        return exchange(channel, verb, message)

    monkeypatch.setattr(Channel, "_exchange", answer)
    list(cancellation.cancel_all(None, discard=False))
    assert only_pod(simulator).state == "stopped"


def test_cancel_leaves_the_pod_to_a_supervisor_that_is_still_there(simulator, old_run):
    with locks.held(ownership.lock_path(old_run)):
        process = start(old_run, command="cancel")
        eventually(lambda: sql("SELECT cancel_signal FROM runs") == [(15,)])
        conclusion = '{"outcome": "cancelled", "exit_code": 143, "message": ""}'
        ended = f"json_set(document, '$.state', 'ended', '$.conclusion', json('{conclusion}'))"
        sql(f"UPDATE runs SET state = 'ended', document = {ended}")
    process.communicate()
    assert only_pod(simulator).state == "running"
    assert process.returncode == 0


def test_discard_deletes_its_pod_and_ends_it(simulator, old_run):
    assert podguard("cancel", old_run, "--discard").returncode == 0
    assert only_pod(simulator).state == "deleted"
    assert podguard_json("ps", old_run)["runs"][0]["outcome"] == "cancelled"


def test_discard_leaves_no_secret(old_run):
    def holders():
        files = (path for path in state().rglob("*") if path.is_file())
        return [path.name for path in files if SECRET.encode() in path.read_bytes()]

    assert f"{old_run}.json" in holders()
    podguard("cancel", old_run, "--discard")
    assert holders() == []


def test_its_pod_is_stopped_although_the_store_is_damaged(simulator, old_run):
    for path in state().glob("runs.db*"):
        path.write_bytes(b"?" * 4096)
    assert podguard("cancel", old_run).returncode == 85
    assert only_pod(simulator).state == "stopped"


def test_a_new_run_goes_its_way_beside_it_unseen_by_its_release(old_run):
    write({"new.py": "print('new')"})
    assert podguard("run", "new.py").stdout == "new\n"
    assert sql("SELECT id, state FROM runs") == [(old_run, "active")]
    assert sql("PRAGMA user_version") == [(4,)]


def test_a_sweep_does_not_take_a_batch_up(old_batch):
    assert [each["action"] for each in podguard_json("sweep")["actions"]] == ["spared"]


def test_discard_ends_a_batch_with_its_jobs(simulator, old_batch):
    assert podguard("cancel", old_batch, "--discard").returncode == 0
    assert only_pod(simulator).state == "deleted"
    assert (Store().unfinished(), Store().unfinished_batches()) == ([], [])
