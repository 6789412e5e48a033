"""--output s3://...: results and checkpoints that go from the pod to a real S3 server."""

import json
import os
import sys
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import jsonschema
import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import GpuSpec, Volume
from podguard.supervisor import ownership
from podguard.supervisor.loop import supervise
from podguard.system.clock import Clock
from podguard_entrypoint.files import s3
from podguard_entrypoint.files.access import Access
from podguard_entrypoint.files.bucket import BucketTree
from podguard_entrypoint.files.local import entry_at
from podguard_entrypoint.files.manifests import Listing
from podguard_entrypoint.files.result_store import ResultStore
from tests.support import ROOT, buckets, eventually, run, write
from tests.support.plans import dry_run, quote_for, refusal
from tests.support.rentals import (
    A40,
    TIMEOUTS,
    attempts,
    kill_the_launcher,
    last_checkpoint,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    said,
    start,
    start_job,
    strike,
    supervise_here,
    wait_for,
)

pytestmark = pytest.mark.heavy
SAVES = """\
import os, sys, time
def save(step):
    os.makedirs("state", exist_ok=True)
    for name in ("weights", "optimizer"):
        with open(f"state/{name}", "w") as file:
            file.write(step)
if os.path.exists("state/weights"):
    found = open("state/weights").read() + open("state/optimizer").read()
    open("resumed", "w").write(found), print(found), sys.exit()
"""


def saved(bucket, run_id):
    """Return the files of a run's last whole checkpoint, as another program would read them."""
    names = bucket.names(f"{run_id}/.podguard/checkpoints")
    numbered = [n for n in names if "/" not in n]
    try:
        manifests = [
            json.loads(bucket.read(f"{run_id}/.podguard/checkpoints/{n}")) for n in numbered
        ]
        whole = (each for each in manifests if each["is_whole"])
        files = max(whole, key=lambda each: each["number"], default={"files": []})["files"]
        saves = (file for file in files if file["place"].startswith("checkpoint:"))
        return {f["place"][11:]: bucket.read(f"{run_id}/{f['key']}").decode() for f in saves}
    except FileNotFoundError:
        return {}


def owners_keys(bucket, folder):
    """Return keys as the store spells them, which obstore would escape once more."""
    prefix = f"{bucket.prefix}/{folder}"
    rows = buckets.owners_client(bucket.port).list_objects_v2(Bucket=bucket.bucket, Prefix=prefix)
    return sorted(row["Key"].removeprefix(prefix) for row in rows["Contents"])


def await_save(bucket, run_id, step):
    eventually(lambda: saved(bucket, run_id) == {"weights": step, "optimizer": step})


def leave_once_it_runs(source, *options):
    """Begin the run `id`, whose pod has little patience with a bucket, and leave it unwatched."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("podguard.supervisor.phases.work._Worker._keep_copies", lambda *_: sys.exit())
        supervise_here(source, *options, bucket=4)


def in_the_background(function):
    threading.Thread(target=function, daemon=True).start()


@pytest.mark.parametrize("provider", ["runpod", "vast"])
def test_results_output_and_report_go_to_the_bucket_and_not_home(cloud, bucket, provider):
    cloud(provider=provider)
    source = """\
import os, sys
os.makedirs("a b/é"), open("a b/é/c+d", "w").write("1"), open("empty", "w"), open(b"\\xff", "w")
open("large", "wb").write(bytes(range(256)) * 150_000)
os.symlink("a b/é/c+d", "best"), os.symlink("a b", "latest")
print("out"), print("err", file=sys.stderr)"""
    done = run_job(source, "--output", f"{bucket.url}/")
    run_id = done.report["id"]
    assert (done.returncode, done.stdout, Path("outputs").exists()) == (0, "out\n", False), (
        done.stderr
    )
    names = bucket.names(run_id)
    assert len([name for name in names if not name.startswith(".podguard")]) == 6
    assert [bucket.read(f"{run_id}/{n}") for n in ("a b/é/c+d", "best", "empty")] == [
        b"1",
        b"1",
        b"",
    ]
    assert bucket.read(f"{run_id}/large") == bytes(range(256)) * 150_000
    assert bucket.read(f"{run_id}/.podguard/attempt-1/output.log") == b"out\nerr\n"
    report = json.loads(bucket.read(f"{run_id}/.podguard/report.json"))
    assert report == done.report | {"provenance": report["provenance"]}
    assert report["provenance"]["image"] == os.environ["PODGUARD_IMAGE"]
    assert done.report["results"] == f"{bucket.url}/{run_id}" in podguard("ps", "--all").stdout
    assert bucket.read(f"{run_id}/latest/é/c+d") == b"1"
    assert all(name.startswith(run_id) for name in bucket.names())


@pytest.mark.parametrize("exit_code", [0, 3])
def test_a_job_finishes_with_the_launcher_dead_and_its_pod_deletes_itself(cloud, bucket, exit_code):
    simulator = cloud()
    source = f"print('ready')\n{wait_for('../go')}"
    source += f"open('r', 'w').write('1'); print('done'); exit({exit_code})"
    process, run_id = start_job(source, "--output", bucket.url, "--linger", "2s", "--restartable")
    kill_the_launcher(process, run_id)
    write({"../go": ""})
    eventually(lambda: not simulator.world.living)
    assert (only_pod(simulator).ended_by, bucket.results(run_id)) == ("pod", {"r": b"1"})
    report = json.loads(bucket.read(f"{run_id}/.podguard/report.json"))
    jsonschema.validate(report, json.loads((ROOT / "docs/schemas/run.json").read_text()))
    assert (report["exit_code"], report["results"]) == (exit_code, f"{bucket.url}/{run_id}")
    time.sleep(3)
    done = podguard("attach", run_id, env=dict.fromkeys(buckets.settings_for(""), ""))
    assert (done.returncode, len(simulator.world.pods)) == (exit_code, 1), done.stderr
    assert podguard("logs", run_id).stdout == "ready\ndone\n"
    (attempt,) = podguard_json("ps", "--all")["runs"][0]["attempts"]
    assert attempt["billed_seconds"] == pytest.approx(only_pod(simulator).gpu_seconds, abs=2.5)


def test_what_an_unwatched_pod_sends_to_the_bucket_counts_against_the_budget(cloud, bucket):
    gpus = (GpuSpec(A40, 0.4, traffic_price=0, upload_price=200),)
    simulator = cloud(provider="vast", gpus=gpus)
    source = f"print('ready')\n{wait_for('../go')}"
    source += "open('r', 'wb').write(os.urandom(10**7)); time.sleep(600)"
    process, run_id = start_job(source, "--output", bucket.url, "--budget=1", "--linger=2s")
    kill_the_launcher(process, run_id)
    write({"../go": ""})
    eventually(lambda: not simulator.world.living)
    of_the_pod = json.loads(bucket.read(f"{run_id}/.podguard/report.json"))
    assert (of_the_pod["outcome"], of_the_pod["cost_usd"] >= 2) == ("over-budget", True)
    supervise(run_id, Clock(), TIMEOUTS)
    assert Store().find(run_id).cost(time.time()) == pytest.approx(of_the_pod["cost_usd"], abs=0.1)


def test_a_spot_job_that_is_outbid_unwatched_resumes_from_the_bucket(cloud, bucket):
    simulator = cloud(provider="vast")
    source = SAVES + f"print('ready')\n{wait_for('../go')}save('7'); time.sleep(600)"
    process, run_id = start_job(
        source, "--spot", "--output", bucket.url, "--checkpoint-dir", "state"
    )
    kill_the_launcher(process, run_id)
    write({"../go": ""})
    await_save(bucket, run_id, "7")
    strike(simulator, "outbid")
    only_pod(simulator).start_at = float("inf")
    supervise(run_id, Clock(), TIMEOUTS)
    assert Store().find(run_id).conclusion.outcome == "succeeded"
    assert bucket.results(run_id)["resumed"] == b"77"
    uploads = [e.text for _, e in Store().notices(run_id) if e.event == "uploaded"]
    assert (len(uploads), "last copy" in " ".join(uploads), results()) == (2, False, {})
    assert [name[:2] for name in bucket.names(f"{run_id}/.podguard/checkpoints")] == ["2-"]


def test_an_outbid_pod_with_work_that_the_bucket_refused_is_not_given_up(cloud, bucket):
    simulator = cloud(provider="vast")
    bucket.gateway.fault = lambda *_: "refused" if simulator.world.living else None
    options = ("--spot", "--output", bucket.url, "--checkpoint-dir=state")
    leave_once_it_runs(SAVES + "save('7'); time.sleep(600)", *options)
    eventually(lambda: "podguard: the bucket fails" in only_pod(simulator).container_log)
    strike(simulator, "outbid")
    only_pod(simulator).start_at = float("inf")
    bucket.gateway.fault = lambda *_: None
    supervise("id", Clock(), TIMEOUTS)
    assert (Store().find("id").state, only_pod(simulator).state) == ("held", "stopped")
    podguard("cancel", "--discard", "id")


def test_a_half_sent_checkpoint_does_not_replace_a_whole_one(cloud, bucket):
    simulator = cloud()
    source = SAVES + f"save('1')\n{wait_for('../go')}save('2'); time.sleep(600)"

    def lose_the_pod_halfway():
        await_save(bucket, "id", "1")
        eventually(lambda: {"state/weights", "state/optimizer"} <= set(bucket.names("id")))
        faults, stored = iter([None]), len(bucket.names("id/.podguard/checkpoints/files"))
        bucket.gateway.fault = lambda method, path: (
            next(faults, "stall") if method == "PUT" and "/files/" in path else None
        )
        write({"../go": ""})
        eventually(lambda: len(bucket.names("id/.podguard/checkpoints/files")) > stored)
        strike(simulator, "pod-lost")
        bucket.gateway.fault = lambda *_: None

    in_the_background(lose_the_pod_halfway)
    assert supervise_here(source, "--output", bucket.url, "--checkpoint-dir=state").exit_code == 0
    assert bucket.results("id")["resumed"] == b"11"


def test_a_late_or_given_up_writer_cannot_spoil_a_newer_checkpoint(bucket):
    store = s3.S3Client(Access(buckets.KEY, buckets.SECRET, endpoint=bucket.gateway.url), 30)
    for attempt, number in [(1, 9), (1, 10), (2, 1), (1, 11)]:
        write({"w": f"{attempt}-{number}"})
        entry = entry_at("w", "ck/w")._replace(version=f"{attempt}-{number}", place="checkpoint:w")
        folder = ResultStore(BucketTree(store, f"{bucket.url}/id", f"journal-{attempt}"))
        folder.update(Listing([entry], number, is_whole=True), attempt)
    assert (saved(bucket, "id"), bucket.results("id")) == ({"w": "2-1"}, {"ck/w": b"2-1"})
    assert len(bucket.names("id")) == 3


def test_what_a_lost_pod_had_yet_to_delete_is_not_kept_as_its_work(bucket):
    client = s3.S3Client(Access(buckets.KEY, buckets.SECRET, endpoint=bucket.gateway.url), 30)
    write({"file": "x"})

    def copy(name, attempt, moment):
        entry = entry_at("file", name)._replace(version=f"1:{name}", place=f"job:{name}")
        folder = ResultStore(BucketTree(client, f"{bucket.url}/id", f"journal-{attempt}"))
        return folder.update(Listing([entry], moment, f"{attempt}:"), attempt, is_last=attempt == 2)

    copy("old", 1, 1)
    first = {name: bucket.read(name) for name in bucket.names() if ".podguard/" in name}
    copy("new", 1, 2)
    bucket.write(first)  # as if the pod was lost just before it deleted these
    assert (copy("new", 2, 3).set_aside, bucket.results("id")) == (False, {"new": b"x"})


@pytest.mark.parametrize("ending", ["time.sleep(600)", ""])
def test_resume_takes_the_checkpoint_from_the_bucket(cloud, bucket, ending):
    cloud()
    options = ("--output", bucket.url, "--checkpoint-dir=state", "--timeout=5s")
    first = run_job(SAVES + f"save('4'); {ending}", *options)
    assert first.returncode == (86 if ending else 0), first.stderr
    assert (f"--resume {first.report['id']}" in first.stderr) == bool(ending)
    second = podguard("run", "--resume", first.report["id"], "--timeout=5m", "--output=here")
    assert (second.returncode, second.stdout) == (0, "44\n"), second.stderr
    for name in bucket.names():
        bucket.delete(name)
    done = podguard("run", "--resume", first.report["id"])
    assert (done.returncode, "has no whole checkpoint in s3://" in done.stderr) == (2, True)


@pytest.mark.parametrize("fault", ["refused", "error", "stall", "garbled"])
def test_if_the_bucket_fails_the_results_come_home(cloud, bucket, fault):
    simulator = cloud()
    bucket.gateway.fault = lambda *_: fault if simulator.world.living else None
    conclusion = supervise_here("open('r', 'w').write('1')", "--output", bucket.url, bucket=2)
    run = Store().find("id")
    assert (conclusion.exit_code, results(), run.results) == (
        0,
        {"r": b"1"},
        str(run.results_folder),
    )
    assert ("cannot be put into s3://" in run.warnings[0], bucket.results("id")) == (True, {})


def test_a_part_that_is_damaged_on_the_way_is_sent_again(cloud, bucket):
    def is_a_results_part(path):
        return "partNumber" in path and ".podguard-trial" not in path

    cloud()
    faults = iter(["garbled", "cut", "unanswered", None, "garbled"])
    bucket.gateway.fault = lambda _, path: next(faults, None) if is_a_results_part(path) else None
    done = run_job("open('r', 'wb').write(bytes(range(256)) * 150_000)", "--output", bucket.url)
    assert bucket.results(done.report["id"]) == {"r": bytes(range(256)) * 150_000}


@pytest.mark.parametrize("mends", [True, False])
def test_while_the_bucket_fails_checkpoints_come_home_and_the_newest_is_used(cloud, bucket, mends):
    simulator = cloud()
    source = SAVES + f"save('1')\n{wait_for('../go')}save('2'); time.sleep(600)"

    def break_the_bucket_and_then_the_pod():
        await_save(bucket, "id", "1")
        bucket.gateway.fault = lambda *_: "refused"
        write({"../go": ""})
        eventually(
            lambda: (
                Store().get("id")
                and last_checkpoint(Store().get("id")).get("state/weights") == b"2"
            )
        )
        strike(simulator, "pod-lost")
        eventually(lambda: said().count("The job starts") == 2 or mends)
        bucket.gateway.fault = lambda *_: None

    in_the_background(break_the_bucket_and_then_the_pod)
    supervise_here(source, "--output", bucket.url, "--checkpoint-dir=state", bucket=4)
    assert (results() | bucket.results("id"))["resumed"] == b"22"
    assert "Until it works, copies come home" in said()


def test_a_resumed_runs_own_checkpoint_beats_the_one_that_it_began_with(cloud, bucket):
    simulator = cloud()
    first = run_job(SAVES + "save('1')", "--output", bucket.url, "--checkpoint-dir=state").report[
        "id"
    ]
    (name,) = bucket.names(f"{first}/.podguard/checkpoints")
    manifest = json.loads(bucket.read(name := f"{first}/.podguard/checkpoints/{name}"))
    bucket.write({name: json.dumps(manifest | {"number": [3, 0]})})  # as of a third attempt
    source = "import os, time\nif os.environ['PODGUARD_ATTEMPT'] == '1':\n"
    source += "    open('state/weights').read(), open('state/weights', 'w').write('2')\n"
    source += f"    time.sleep(600)\n{SAVES}"

    def lose_the_pod():
        eventually(
            lambda: (
                Store().get("id")
                and last_checkpoint(Store().get("id")).get("state/weights") == b"2"
            )
        )
        strike(simulator, "pod-lost")

    in_the_background(lose_the_pod)
    supervise_here(source, "--resume", first, "--checkpoint-dir=state")
    assert results()["resumed"] == b"21"


def test_a_checkpoint_on_a_shared_volume_is_not_replaced_by_the_buckets(cloud, bucket):
    cloud(volumes=(Volume("v"),))
    options = ("--volume=v", "--checkpoint-dir=/workspace/state")
    first = run_job("", "--output", bucket.url, *options).report["id"]
    assert quote_for(["job.py", "--resume", first, *options], Store()).plan.buckets is None


def test_a_stopped_pod_on_which_exec_ran_on_is_started_for_what_that_wrote(cloud, bucket):
    simulator = cloud()
    source = f"print('ready')\n{wait_for('../go')}"
    process, run_id = start_job(source, "--output", bucket.url, "--linger=5s")
    script = (
        f"print('in', flush=True)\n{wait_for('../late')}open('late', 'w').close(); time.sleep(600)"
    )
    command = start(run_id, "--", "python", "-c", script, command="exec")
    assert command.stdout.readline() == "in\n"
    command.kill(), command.communicate(), kill_the_launcher(process, run_id)
    write({"../go": ""})
    eventually(lambda: ".podguard/attempt-1/receipt.json" in bucket.names(run_id))
    write({"../late": ""})
    eventually(lambda: only_pod(simulator).state == "stopped")
    assert (podguard("attach", run_id).returncode, bucket.results(run_id)) == (0, {"late": b""})


def test_a_bucket_that_takes_all_but_the_receipt_is_not_tried_for_ever(cloud, bucket):
    cloud()
    source = f"import os\nopen('old', 'w').close()\n{wait_for('../go')}os.rename('old', 'new')"
    bucket.gateway.fault = lambda _, path: "refused" if path.endswith("receipt.json") else None
    in_the_background(
        lambda: eventually(lambda: "old" in bucket.names("id")) and write({"../go": ""})
    )
    assert supervise_here(source, "--output", bucket.url, bucket=6).exit_code == 0
    assert (results(), len(bucket.gateway.paths("DELETE", "/old"))) == ({"new": b""}, 1)


def test_names_that_a_store_would_change_stay_apart_and_come_back_as_they_were(cloud, bucket):
    cloud()
    source = """\
import os, sys
if os.path.exists("state/a"):
    sys.exit(print(ascii(sorted(os.listdir(b"state")))))
os.makedirs("state/a")
for name in (b"a/b", b"a\\\\b", b"caf\\xe9"):
    open(b"state/" + name, "wb").write(name)
sys.exit(1)"""
    done = run_job(source, "--output", bucket.url, "--checkpoint-dir", "state")
    keys = owners_keys(bucket, f"{done.report['id']}/state/")
    assert (keys, "is 'state/a%5Cb'" in done.stderr) == (["a%5Cb", "a/b", "caf%E9"], True)
    resumed = podguard("run", "--resume", done.report["id"])
    assert resumed.stdout == ascii([b"a", b"a\\b", b"caf\xe9"]) + "\n", resumed.stderr


@pytest.mark.parametrize("when", ["before the plan", "after the plan"])
def test_a_file_that_is_gone_from_a_checkpoint_is_named_and_blames_no_host(cloud, bucket, when):
    simulator = cloud()
    options = ("--output", bucket.url, "--checkpoint-dir", "state")
    earlier = run_job(SAVES + "save('1'), sys.exit(1)", *options).report["id"]
    (lost,) = (name for name in bucket.names() if "weights" in name)
    if when == "before the plan":
        bucket.delete(lost)
        done = podguard("run", "--resume", earlier)
        assert (done.returncode, len(simulator.world.pods)) == (2, 1)
        assert "state/weights is gone" in done.stderr
    else:
        bucket.gateway.fault = lambda *_: bucket.delete(lost) if simulator.world.living else None
        conclusion = supervise_here(SAVES, *options, "--resume", earlier, bucket=4)
        assert (conclusion.outcome, len(simulator.world.pods)) == ("setup-failed", 2)
        assert "state/weights is gone" in conclusion.message


def test_a_job_does_not_start_over_because_its_checkpoint_cannot_be_read(cloud, bucket):
    simulator = cloud()

    def break_both():
        await_save(bucket, "id", "1")
        bucket.gateway.fault = lambda *_: "refused"
        strike(simulator, "pod-lost")

    in_the_background(break_both)
    source, options = SAVES + "save('1'); time.sleep(600)", ("--checkpoint-dir=state",)
    conclusion = supervise_here(source, "--output", bucket.url, *options, bucket=3)
    assert conclusion.message.startswith("The checkpoint cannot be fetched: Not now")
    assert "`podguard run --resume id`" in conclusion.message
    bucket.gateway.fault = lambda *_: None
    assert podguard("run", "--resume", "id").stdout == "11\n"


def test_a_run_is_held_until_the_bucket_tells_of_its_job_if_need_be_with_new_keys(cloud, bucket):
    simulator = cloud()
    options = ("--output", bucket.url, "--linger", "2s", "--restartable")
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}", *options)
    kill_the_launcher(process, run_id)
    write({"../go": ""})
    eventually(lambda: not simulator.world.living)
    bucket.gateway.fault = lambda *_: "refused"
    supervise(run_id, Clock(), TIMEOUTS.scaled(0.2))
    assert Store().find(run_id).state == "held"
    bucket.gateway.fault = lambda *_: None
    run = Store().find(run_id)
    keys = run.plan.buckets.keys
    withdrawn = replace(keys, access=keys.access._replace(key="withdrawn"))
    run.plan = replace(run.plan, buckets=replace(run.plan.buckets, keys=withdrawn))
    Store().save(run)
    ownership.reopen(Store(), run_id)
    supervise(run_id, Clock(), TIMEOUTS)
    assert (Store().find(run_id).conclusion.outcome, len(simulator.world.pods)) == ("succeeded", 1)


def test_a_pod_whose_bucket_fails_unwatched_stops_itself_and_delivers_when_started(cloud, bucket):
    simulator = cloud()
    source = f"print('ready')\n{wait_for('../go')}open('r', 'w').write('1')"
    bucket.gateway.fault = lambda *_: "refused" if simulator.world.living else None
    leave_once_it_runs(source, "--output", bucket.url, "--linger=2s")
    write({"../go": ""})
    eventually(lambda: only_pod(simulator).state == "stopped")
    bucket.gateway.fault = lambda *_: None
    assert podguard("attach", "id").returncode == 0
    assert (bucket.results("id"), results()) == ({"r": b"1"}, {})


def test_results_arrive_while_the_job_runs_and_a_later_pod_spares_the_first_ones_log(cloud, bucket):
    simulator = cloud()
    source = f"""\
import os, time
attempt = os.environ["PODGUARD_ATTEMPT"]
open("loss.csv", "w").write(attempt)
if attempt == "1":
    open("old", "w").write("x" * 100)
    exec({wait_for("../go")!r})
    os.rename("old", "new"), time.sleep(600)"""

    def lose_the_pod_later():
        eventually(lambda: "old" in bucket.names("id"))
        write({"../go": ""})
        eventually(lambda: {"old", "new"} & set(bucket.names("id")) == {"new"})
        strike(simulator, "pod-lost")

    in_the_background(lose_the_pod_later)
    assert supervise_here(source, "--output", bucket.url, "--restartable").exit_code == 0
    expected = {"loss.csv": b"2", ".before-attempt-2/loss.csv": b"1", "new": b"x" * 100}
    assert (bucket.results("id"), attempts("reason")) == (expected, ["lost", "finished"])


def test_a_result_that_is_renamed_while_it_is_sent_leaves_no_object_behind(cloud, bucket):
    cloud()
    renamed = Path("../renamed").absolute()
    source = f"open('old', 'w').write('x')\n{wait_for('../go')}os.rename('old', 'new')\n"
    source += f"open({str(renamed)!r}, 'w')\n{wait_for('../end')}"

    def rename_meanwhile(method, path):
        if method == "PUT" and "/files/" in path:
            write({"../go": ""})
            eventually(renamed.exists)
        elif (method, path[-4:]) == ("PUT", "/new"):
            write({"../end": ""})

    bucket.gateway.fault = rename_meanwhile
    assert supervise_here(source, "--output", bucket.url).exit_code == 0
    assert bucket.results("id") == {"new": b"x"}


def test_what_exec_writes_in_a_pod_kept_after_a_failure_reaches_the_bucket_too(cloud, bucket):
    cloud()
    options = ("--output", bucket.url, "--keep-on-failure", "10m")
    process, run_id = start_job("print('ready'); exit(1)", *options)
    eventually(lambda: podguard_json("ps")["runs"][0]["state"] == "kept")
    assert podguard("exec", run_id, "--", "sh", "-c", "echo 1 > dump").returncode == 0
    podguard("cancel", run_id)
    process.communicate()
    assert (process.returncode, bucket.results(run_id), results()) == (1, {"dump": b"1\n"}, {})


def test_each_run_on_a_kept_pod_has_its_own_folder(cloud, bucket):
    simulator = cloud()
    first = run_job("open('a', 'w')", "--output", bucket.url, "--keep", "10m")
    second = run_job("open('b', 'w')", "--keep", "10m")
    third = run_job("open('c', 'w')", "--output", bucket.url)
    found = [bucket.results(done.report["id"]) for done in (first, second, third)]
    assert (found, results()) == ([{"a": b""}, {}, {"c": b""}], {"b": b""})
    assert only_pod(simulator).state == "deleted"


def test_the_keys_stay_out_of_the_job_the_provider_the_pods_disk_and_the_ended_run(cloud, bucket):
    simulator = cloud()
    bucket.write({"in": "1"})
    source = """\
import importlib.util, os
print(os.environ, importlib.util.find_spec("botocore"), flush=True)
"""
    process, run_id = start_job(
        f"print('ready')\n{wait_for('../go')}{source}",
        f"--input=in={bucket.url}/in",
        "--output",
        bucket.url,
    )
    on_disk = [
        p.read_bytes()
        for p in only_pod(simulator).root.rglob("*")
        if p.is_file() and not p.is_symlink()
    ]
    write({"../go": ""})
    printed = "".join(process.communicate())
    assert "}) None\n" in printed and "AWS_SECRET" not in printed
    eventually(lambda: not ownership.has_owner(run_id))
    stored = [p.read_bytes() for p in Path(os.environ["PODGUARD_HOME"]).rglob("*") if p.is_file()]
    sent = [repr(simulator.world.calls).encode(), *map(bucket.read, bucket.names())]
    assert not any(
        buckets.SECRET.encode() in data for data in (printed.encode(), *on_disk, *stored, *sent)
    )


def test_a_store_is_trusted_only_with_a_certificate_that_verifies(
    cloud, bucket, monkeypatch, tmp_path
):
    cloud()
    pem, make = tmp_path / "store.pem", "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=store"
    made = run(
        *make.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "/dev/stdout"
    ).stdout
    write({pem: made, tmp_path / "ca.pem": made[made.index("-----BEGIN CERT") :], "job.py": ""})
    with buckets.Gateway(bucket.port, pem) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        assert "CERTIFICATE_VERIFY_FAILED" in refusal("job.py", "--output", bucket.url)
        assert gateway.calls == []
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        done = run_job("open('r', 'w')", "--output", bucket.url)
    assert bucket.results(done.report["id"]) == {"r": b""}


def test_keys_that_expire_are_renewed_from_their_profile(cloud, bucket, monkeypatch, tmp_path):
    cloud()
    given = tmp_path / "keys.json"

    def issue(key, secret):
        until = (datetime.now(UTC) + timedelta(minutes=20)).isoformat()
        fields = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": until}
        write({given: json.dumps(fields)})

    issue(buckets.READER, buckets.READERS_SECRET)
    bucket.write({"a": ""})
    write({"config": f"[default]\ncredential_process = cat {given}\n"}, Path.home() / ".aws")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    write({"job.py": ""})
    assert "The AWS keys expire in" in dry_run("job.py", f"--input=a={bucket.url}/a").warnings[0]
    issue(buckets.KEY, buckets.SECRET)

    def withdraw_and_renew():
        eventually(Path("../started").exists)
        issue(buckets.READER, buckets.READERS_SECRET)
        eventually(lambda: "The bucket fails" in said())
        issue(buckets.KEY, buckets.SECRET)
        eventually(lambda: not Store().find("id").attempts[-1].bucket_was_failing)
        eventually(lambda: "r" in bucket.names("id"))
        write({"../go": ""})

    in_the_background(withdraw_and_renew)
    source = (
        f"open('r', 'w').close(), open({str(tmp_path / 'started')!r}, 'w')\n{wait_for('../go')}"
    )
    conclusion = supervise_here(
        source, "--output", bucket.url, "--timeout=3m", bucket=4, provider_poll=0.2
    )
    assert (conclusion.exit_code, Store().find("id").warnings) == (0, [])


def test_parts_that_a_lost_pod_left_are_dropped(cloud, bucket):
    simulator = cloud()
    bucket.gateway.fault = lambda _, path: "stall" if "partNumber=2" in path else None
    client = buckets.owners_client(bucket.port)

    def unfinished():
        return client.list_multipart_uploads(Bucket="work", Prefix=bucket.prefix).get("Uploads", [])

    in_the_background(
        lambda: (
            eventually(lambda: simulator.world.pods and unfinished())
            and strike(simulator, "pod-lost")
        )
    )
    conclusion = supervise_here("open('r', 'wb').write(bytes(40_000_000))", "--output", bucket.url)
    assert (conclusion.outcome, unfinished()) == ("lost", [])


def test_a_schedule_keeps_its_profile_and_never_the_keys(cloud, bucket, monkeypatch):
    cloud()
    write({"job.py": "open('r', 'w')"})
    add = ("schedule", "add", "--cron", "0 3 * * *")
    done = podguard(*add, "shell", "--", "job.py", "--output", bucket.url)
    assert "The AWS keys are only in this shell" in done.stderr
    keys = f"[w]\naws_access_key_id={buckets.KEY}\naws_secret_access_key={buckets.SECRET}\n"
    write({"credentials": keys}, Path.home() / ".aws")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    done = podguard(
        *add, "nightly", "--", "job.py", "--output", bucket.url, env={"AWS_PROFILE": "w"}
    )
    assert (done.returncode, "AWS" in done.stderr) == (0, False), done.stderr
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert bucket.results(podguard_json("schedule", "run", "nightly")["id"]) == {"r": b""}
    stored = Path(os.environ["PODGUARD_HOME"]).glob("schedules.db*")
    assert not any(buckets.SECRET.encode() in path.read_bytes() for path in stored)
