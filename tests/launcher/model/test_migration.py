"""What the earlier releases stored, opened by today's code. They wrote the samples themselves."""

import json
import os
import re
import shutil
import signal
import sqlite3
import stat
import sys
from contextlib import closing
from pathlib import Path

import pytest

from podguard.model.attempt import Exited, Interrupted, Killed, NotStarted, Running, Unknown
from podguard.model.migration import VERSION
from podguard.model.store import Store
from podguard.service.schedules.schedule import Schedules
from podguard_entrypoint.files.manifests import Manifest
from tests.support import run
from tests.support.rentals import podguard, podguard_json

STORED = Path(__file__).parents[1] / "stored"
SECRET = "a-token-of-the-job"
each_version = pytest.mark.parametrize("version", [1, 4])
OPEN_AND_SAVE = """
import os, signal, sqlite3, sys
from podguard.model.store import Store

statements, connect = iter(range(int(sys.argv[1]))), sqlite3.connect

def dying(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(
        lambda _: next(statements, None) is None and os.kill(os.getpid(), signal.SIGKILL)
    )
    return connection

sqlite3.connect = dying
store = Store()
for each in store.all():
    store.save(each)
"""


def state():
    return Path(os.environ["PODGUARD_HOME"])


def sql(query, *values):
    with closing(sqlite3.connect(state() / "runs.db")) as database, database:
        return database.execute(query, values).fetchall()


def restore(version):
    shutil.rmtree(state(), ignore_errors=True)
    shutil.copytree(STORED / str(version), state())
    for dump in state().glob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
            database.executescript(f"PRAGMA secure_delete = ON; {dump.read_text()}")


def store_as_in_version_1(**last_attempt):
    restore(1)
    document = json.loads(sql("SELECT document FROM runs")[0][0])
    document["attempts"][-1] |= last_attempt
    sql("UPDATE runs SET document = ?", json.dumps(document))


def set_state(table, value, variables="{}"):
    """Change the oldest row of an old table, as its release would."""
    document = "json_set(document, '$.state', ?1, '$.spec.task.env', json(?2))"
    sql(f"UPDATE {table} SET state = ?1, document = {document} WHERE rowid = 1", value, variables)


def everything():
    store = Store()
    return store.all(), store.batches(), [store.notices(each.id) for each in store.all()]


def old_tables():
    names = sql("SELECT name FROM sqlite_master WHERE name IN ('runs', 'leases', 'batches')")
    return {name: sql(f"SELECT * FROM {name}") for (name,) in names}


def cut_to(value, model):
    """Leave out the keys that a report has gained since."""
    if isinstance(model, dict):
        return {key: cut_to(value[key], each) for key, each in model.items()}
    if isinstance(model, list):
        return [cut_to(*pair) for pair in zip(value, model, strict=True)]
    return value


def test_runs_and_batches_are_listed_as_their_release_listed_them():
    restore(4)
    listed = (STORED / "4/ps.json").read_text()
    before = json.loads(re.sub('"/project/outputs/[^"]+"', "null", listed))  # no such folders here
    assert cut_to(podguard_json("ps", "--all"), before) == before


@pytest.mark.parametrize(
    ("version", "name", "printed"), [(1, "bd32de67", "hello\n"), (4, "first", "step 7\n")]
)
def test_what_a_job_printed_is_shown(version, name, printed):
    restore(version)
    assert podguard("logs", name).stdout == printed


def test_a_run_from_before_options_were_stored_still_names_its_checkpoint():
    restore(1)
    sql("UPDATE runs SET document = json_set(document, '$.spec.results.checkpoint_dir', 'ck')")
    assert Store().all()[0].request.checkpoint_dir == "ck"


def test_a_runs_request_is_made_of_its_options():
    restore(4)
    request = Store().find("first").request
    assert (request.script, request.gpu, request.checkpoint_dir) == ("job.py", "4090", "state")
    assert request.env == ("SEED=<secret SEED>",)


def test_a_pod_that_two_jobs_used_has_one_lease_with_both_on_its_bill():
    restore(4)
    first, second = (run.leases[0] for run in Store().jobs_of("9eb33b61"))
    assert first == second
    assert [(charge.run[-1], charge.is_idle) for charge in first.bill] == [
        ("1", False),
        ("1", True),
        ("2", False),
        ("2", True),
    ]


def test_a_pod_that_is_still_kept_is_in_the_pool_at_its_last_runs_cost():
    restore(4)
    kept = "'$.state', 'kept', '$.meter.running_since', 1798725629.2, '$.meter.earlier_seconds', 0"
    ends = "'$.meter.ends_by', json_extract(document, '$.kept_until')"
    sql(f"UPDATE leases SET document = json_set(document, {kept}, {ends}) WHERE name LIKE '%+%'")
    (keeper,) = Store().with_a_kept_pod()
    assert (keeper.id, keeper.release, keeper.kept.lease.holder) == ("9eb33b61-2", "af05d1d", None)
    assert keeper.kept.billed_seconds(2e9) == pytest.approx(0.622, abs=0.001)


def test_a_kept_pod_whose_end_was_noticed_late_costs_what_it_did():
    restore(4)
    before = "'$.meter.ends_by', json_extract(document, '$.meter.stopped_at')"
    sql(f"UPDATE leases SET document = json_set(document, {before}, '$.meter.stopped_at', 2e9)")
    assert Store().find("9eb33b61-2").attempts[0].billed_seconds(0) == pytest.approx(
        0.714, abs=0.001
    )


def test_the_gpu_that_was_asked_for_is_kept():
    restore(4)
    assert Store().find("first").plan.gpu_filter.names == ("4090",)


@each_version
def test_a_schedule_is_kept(version):
    restore(version)
    assert [(each.name, each.cron) for each in Schedules().all()] == [("nightly", "@daily")]


def test_a_manifest_of_format_1_is_a_whole_checkpoint():
    manifest = Manifest.parse((STORED / "4/manifest.json").read_bytes())
    link, file = manifest.checkpoint
    assert manifest.is_whole
    assert (link.name, link.link) == ("latest", "sub/step")
    assert (file.name, file.size, file.mode) == ("sub/step", 1, stat.S_IFREG | 0o644)
    assert file.path == ".podguard/checkpoints/1-1/sub/step"


@each_version
def test_a_store_without_unfinished_work_is_migrated_once(version):
    restore(version)
    Store()
    assert sql("PRAGMA user_version") == [(VERSION,)]
    assert old_tables() == {}


@pytest.mark.parametrize(("version", "table"), [(1, "runs"), (4, "runs"), (4, "batches")])
def test_unfinished_work_leaves_the_store_as_its_release_needs_it(version, table):
    restore(version)
    set_state(table, "active")
    before, store = old_tables(), Store()
    store.prove_writable()
    for each in store.all():
        store.save(each)
    assert sql("PRAGMA user_version") == [(version,)]
    assert old_tables() == before


@pytest.mark.parametrize(("version", "release"), [(1, "b1f3a66"), (4, "af05d1d")])
def test_a_run_is_that_of_its_release_until_that_has_ended_it(version, release):
    restore(version)
    set_state("runs", "active")
    assert [each.release for each in Store().unfinished()] == [release]
    set_state("runs", "ended")
    assert Store().unfinished() == []


@each_version
def test_a_run_that_its_release_has_ended_leaves_no_secret_in_the_store(version):
    def has_the_secret():
        return any(SECRET.encode() in path.read_bytes() for path in state().glob("runs.db*"))

    restore(version)
    set_state("runs", "active", json.dumps({"TOKEN": SECRET}))
    reader = Store()  # which keeps the write-ahead log from going
    assert has_the_secret()
    set_state("runs", "ended")
    Store()
    assert reader.unfinished() == []
    assert not has_the_secret()


@pytest.mark.slow
@each_version
def test_a_migration_that_is_killed_before_any_statement_loses_nothing(version):
    restore(version)
    expected = everything()
    for allowed in range(200):
        restore(version)
        done = run(sys.executable, "-c", OPEN_AND_SAVE, allowed)
        assert everything() == expected
        if done.returncode != -signal.SIGKILL:
            break
    assert done.returncode == 0, done.stderr
    assert allowed > 15


WITHOUT_ROOM = """
import resource
from podguard.supervisor import emergency
resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
print(*(run.leases[-1].offer.arch for run in emergency.unfinished()))
"""


@pytest.mark.parametrize("is_in_use", [True, False])
def test_a_run_is_found_although_there_is_no_room_to_migrate_its_store(is_in_use):
    restore(1)
    with closing(sqlite3.connect(state() / "runs.db")) as supervisor:
        supervisor.executescript("PRAGMA journal_mode = WAL; UPDATE runs SET state = 'active'")
        if not is_in_use:
            supervisor.close()
        assert run(sys.executable, "-c", WITHOUT_ROOM).stdout == "sm_86\n"


def test_a_store_of_a_later_release_is_not_called_damaged():
    restore(4)
    sql(f"PRAGMA user_version = {VERSION + 1}")
    assert "written by a newer podguard" in podguard("ps").stderr


UNFINISHED = {"job_started": 5, "job_exit_code": None, "reason": None, "collected": False}


@pytest.mark.parametrize(
    ("flags", "phase", "job", "results"),
    [
        ({"phase": "creating", "job_started": None}, "creating", NotStarted(), "none"),
        ({"phase": "booting", "job_started": None}, "booting", NotStarted(), "none"),
        ({"phase": "working"}, "working", Running(5), "pending"),
        ({"phase": "working", "job_exit_code": 0}, "working", Exited(5, 0), "pending"),
        ({"phase": "stopping"}, "stopping", Unknown(5), "pending"),
        ({"phase": "stopped", "seen_unfinished": True}, "stopped", Interrupted(5), "pending"),
        ({"phase": "reviving"}, "starting", Unknown(5), "pending"),
        (
            {"phase": "collecting", "reason": "timeout", "job_exit_code": 143},
            "collecting",
            Killed(5, 143),
            "pending",
        ),
        (
            {"phase": "keeping", "job_exit_code": 1, "collected": True, "keep_until": 9},
            "keeping",
            Exited(5, 1),
            "reopened",
        ),
        (
            {"phase": "deleting", "job_exit_code": 0, "collected": True},
            "deleting",
            Exited(5, 0),
            "home",
        ),
        ({"phase": "done", "reason": "lost"}, "gone", Unknown(5), "lost"),
    ],
)
def test_the_flags_of_version_1_become_states(flags, phase, job, results):
    store_as_in_version_1(**UNFINISHED | flags)
    attempt = Store().all()[0].attempts[-1]
    assert (attempt.phase, attempt.job, attempt.results) == (phase, job, results)
