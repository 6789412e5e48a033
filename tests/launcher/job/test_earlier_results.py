"""--from, and content that a volume or a kept pod has already."""

import os
import shutil
from pathlib import Path

import pytest

from podguard.job import selection
from podguard.model.store import Store
from podguard.providers.sim.scenario import Volume
from podguard.service import launch
from podguard.supervisor.loop import supervise
from podguard.system.clock import Clock
from podguard_entrypoint.errors import UsageError
from tests.support import write
from tests.support.plans import quote_for
from tests.support.rentals import SLEEPS, TIMEOUTS, count_traffic, podguard, run_job, start_job

pytestmark = pytest.mark.slow

SIZE = 4_000_000
TRAINS = f"""\
import os, random
os.makedirs("out"), open("out/model.pt", "wb").write(random.Random(1).randbytes({SIZE}))
open("tool", "w").write("#!/bin/sh"), os.chmod("tool", 0o755), os.symlink("out/model.pt", "best")
open("config", "w").write("tuned")
"""
EVALUATES = f"""\
import os, random
assert open("best", "rb").read() == random.Random(1).randbytes({SIZE})
assert os.access("tool", os.X_OK) and not os.path.exists(".podguard")
open("score", "w").write(open("config").read())
"""
READS = "import hashlib; print(hashlib.md5(open('data/a', 'rb').read()).hexdigest())"


def succeeded(source, *options):
    done = run_job(source, *options)
    assert done.returncode == 0, done.stderr
    return done


def files_of(done):
    folder = Path(done.report["results"])
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("keep", [[], ["--keep", "10m"]])
@pytest.mark.parametrize("volume", [[], ["--volume", "data"]])
def test_the_job_finds_the_results_from_home_and_they_travel_only_to_a_new_pod(cloud, keep, volume):
    simulator = cloud(volumes=(Volume("data"),))
    write({"config": "first"})
    succeeded(TRAINS, "--name", "train", *keep, *volume)
    sent = count_traffic(simulator)
    done = succeeded(EVALUATES, "--from", "train", *volume)
    assert files_of(done) == {"score": "tuned"}
    assert "replace the project's config" in done.stderr
    assert (sum(sent) < SIZE / 10) == bool(keep)


@pytest.mark.parametrize("keep", [[], ["--keep", "10m"]])
def test_the_job_finds_the_results_from_a_bucket(cloud, bucket, keep):
    cloud()
    write({"config": "first"})
    succeeded(TRAINS, "--name", "train", "--output", bucket.url, *keep)
    bucket.gateway.calls.clear()
    assert files_of(succeeded(EVALUATES, "--from", "train")) == {"score": "tuned"}
    assert len(bucket.gateway.paths("GET", "model.pt")) == (0 if keep else 1)


@pytest.mark.parametrize("to_a_bucket", [False, True])
def test_a_file_that_was_edited_since_that_run_stays(cloud, bucket, to_a_bucket):
    cloud()
    write({"config": "first"})
    succeeded(TRAINS, "--name", "train", *(["--output", bucket.url] if to_a_bucket else []))
    write({"config": "edited"})
    assert files_of(succeeded(EVALUATES, "--from", "train")) == {"score": "edited"}


def test_a_kept_pod_gives_the_results_as_they_are_at_home_now(cloud):
    cloud()
    folder = succeeded("open('a', 'w').write('pod'), open('b', 'w')", "--keep", "10m").report[
        "results"
    ]
    write({"a": "new"}, folder), os.unlink(f"{folder}/b")
    job = "import os; print(open('a').read(), sorted(os.listdir()))"
    assert succeeded(job, "--from", Path(folder).name).stdout == "new ['a', 'job.py']\n"


def test_what_was_written_in_the_kept_pod_afterwards_is_among_the_results(cloud):
    simulator = cloud()
    succeeded("open('a', 'w').write('job'), open('b', 'w')", "--keep", "10m", "--name", "it")
    podguard("exec", "--", "sh", "-c", "echo late > a; rm b; touch c")
    job = "import os; print(open('a').read(), sorted(os.listdir()))"
    assert succeeded(job, "--from", "it").stdout == "late\n ['a', 'c', 'job.py']\n"
    assert len(simulator.world.pods) == 1


def test_a_name_means_a_run_of_this_project(cloud):
    cloud()
    write({"../other/x": "", "../third/job.py": ""})
    succeeded("open('a', 'w').write('mine')", "--name", "train")
    os.chdir("../other")
    other = succeeded("open('a', 'w').write('theirs')", "--name", "train").report["id"]
    os.chdir("../project")
    assert succeeded("print(open('a').read())", "--from", "train").stdout == "mine\n"
    os.chdir("../third")
    assert f"give its id, {other}" in podguard("run", "job.py", "--from", "train").stderr
    assert succeeded("print(open('a').read())", "--from", other).stdout == "theirs\n"


def test_the_plan_says_if_that_run_has_failed(cloud):
    cloud()
    run_job("open('a', 'w'); 1 / 0", "--name", "it")
    assert (
        "did not succeed (failed)" in podguard("run", "job.py", "--from", "it", "--dry-run").stdout
    )


def test_a_result_that_changes_before_its_upload_ends_the_run_with_one_line(cloud):
    cloud()
    folder = succeeded("open('a', 'w').write('x')", "--name", "it").report["results"]
    launch.commit(quote_for(["job.py", "--from", "it"], Store()), Store(), "id")
    write({"a": "other"}, folder)
    supervise("id", Clock(), TIMEOUTS)
    assert Store().find("id").conclusion.message.endswith("since the run began; run it again.")


def test_each_job_of_a_batch_finds_the_results_unspoilt(cloud):
    cloud()
    succeeded("open('a', 'w').write('made')", "--name", "first", "--keep", "10m")
    job = "print(open('a').read()); open('a', 'a').write('spoilt')"
    done = succeeded(job, "--from", "first", "--each", "n=1,2", "--", "{n}")
    assert [line.split()[-1] for line in done.stdout.splitlines()] == ["made", "made"]


def test_a_run_without_results_gets_one_line_and_nothing_is_rented(cloud):
    simulator = cloud()
    process, _ = start_job(SLEEPS, "--name", "running")
    succeeded("", "--name", "empty")
    shutil.rmtree(succeeded("open('a', 'w')", "--name", "deleted").report["results"])
    problems = {
        "running": "not ended",
        "empty": "no results",
        "deleted": "no results",
        "x": "no run",
    }
    for name, problem in problems.items():
        done = podguard("run", "job.py", "--from", name)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert problem in done.stderr
    assert len(simulator.world.pods) == 3
    podguard("cancel"), process.communicate()


@pytest.fixture
def volume(cloud):
    """A simulator with the volume `data`, to which a first run has brought the project."""
    simulator = cloud(volumes=(Volume("data"),))
    write({"data/a": os.urandom(SIZE)})
    simulator.first = succeeded(f"{READS}; open('data/a', 'r+b').write(b'x')", "--volume", "data")
    shutil.rmtree("outputs")
    return simulator


def test_data_travels_to_a_volume_once_although_a_job_changes_its_copy(volume):
    sent = count_traffic(volume)
    shutil.copytree(".", "../clone"), os.chdir("../clone")
    done = succeeded(READS, "--volume", "data")
    assert done.stdout == volume.first.stdout
    assert "4.0 MB of that is on the volume already" in done.stderr
    assert sum(sent) < SIZE / 4


@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: path.write_bytes(bytes(SIZE))])
def test_content_that_the_volume_has_lost_or_damaged_travels_again(volume, mishap):
    for path in volume.world.root.glob("volume-data/.podguard/content/*"):
        mishap(path)
    assert succeeded(READS, "--volume", "data").stdout == volume.first.stdout


def test_changed_data_of_the_same_size_travels(volume):
    write({"data/a": bytes(SIZE)})
    assert succeeded(READS, "--volume", "data").stdout != volume.first.stdout


def test_the_limit_on_uploads_counts_only_what_must_travel(volume, monkeypatch):
    monkeypatch.setattr(selection, "MAX_BYTES", SIZE // 2)
    assert quote_for(["job.py", "--volume", "data"], Store()).usable
    with pytest.raises(UsageError, match="passes the limit"):
        quote_for(["job.py"], Store())
    write({"more": os.urandom(SIZE)})
    with pytest.raises(UsageError, match="most of all by more"):
        quote_for(["job.py", "--volume", "data"], Store())


def test_ended_runs_keep_their_folders_on_the_volume_without_a_copy_each(volume):
    for _ in range(3):
        succeeded(READS, "--volume", "data")
    copies = list(volume.world.root.glob("volume-data/.podguard/*/job/data/a"))
    contents = [path.read_bytes() == Path("data/a").read_bytes() for path in copies]
    assert sorted(contents) == [False, True, True, True]
    assert len({path.stat().st_ino for path in copies}) == 3  # changed, stored, and the last run's
