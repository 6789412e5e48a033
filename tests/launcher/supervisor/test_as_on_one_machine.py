"""A drawn job gives the files that it gives when run directly, whatever becomes of its pod."""

import json
import os

import pytest

from podguard.model.store import Store
from podguard.providers.sim.scenario import Volume
from tests.support import eventually
from tests.support.drawn_jobs import Direct, at_home, draw
from tests.support.rentals import last_checkpoint, podguard, start, strike

pytestmark = pytest.mark.slow
FIRST, DRAWS = int(os.environ.get("TEST_FIRST_SEED", "0")), int(os.environ.get("TEST_DRAWS", "3"))
CHECKPOINT = ("--checkpoint-dir", "ck")


def seeds(way):
    first = FIRST + 1000 * way
    return pytest.mark.parametrize("seed", range(first, first + DRAWS))


def ran(*arguments):
    done = podguard("run", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout, Store().all()[-1].id


def moved(simulator, plan, is_copied, *options):
    process = start("job.py", *CHECKPOINT, "--env", "HALFWAY=wait", *options, "--", plan)
    eventually(lambda: Store().all() and is_copied(Store().all()[-1]))
    strike(simulator, "pod-lost")
    printed, errors = process.communicate()
    assert (process.returncode, len(simulator.world.pods)) == (0, 2), errors
    return printed, Store().all()[-1].id


def manifests_in(bucket, run_id):
    names = [n for n in bucket.names(f"{run_id}/.podguard/checkpoints") if "/" not in n]
    return [json.loads(bucket.read(f"{run_id}/.podguard/checkpoints/{name}")) for name in names]


def in_the_bucket(bucket, run_id):
    (manifest,) = manifests_in(bucket, run_id)
    times = {row["name"]: row.get("time_ns") for row in manifest["files"]}
    return {name: (content, times.get(name)) for name, content in bucket.objects(run_id).items()}


@seeds(0)
def test_on_a_new_pod(cloud, seed):
    cloud()
    direct = Direct(plan := draw(seed))
    printed, run_id = ran("job.py", "--", plan)
    direct.judge(printed, at_home(run_id))


@seeds(1)
def test_on_a_kept_pod(cloud, seed):
    simulator = cloud()
    other, plan = draw(seed + 500), draw(seed)
    direct = Direct(plan)
    ran("job.py", "--keep", "5m", "--", other)
    ran("job.py", "--keep", "5m", "--", plan)
    printed, run_id = ran("job.py", "--", plan)
    direct.judge(printed, at_home(run_id))
    assert len(simulator.world.pods) == 1


@seeds(2)
def test_in_a_batch(cloud, seed):
    simulator = cloud()
    other, plan = draw(seed + 500), draw(seed)
    direct = Direct(plan)
    _, run_id = ran("job.py", "--each", f"plan={other},{plan},{plan}", "--", "{plan}")
    direct.judge(podguard("logs", run_id).stdout, at_home(run_id))
    assert len(simulator.world.pods) == 1


@seeds(3)
@pytest.mark.parametrize("volume", [(), ("--volume", "v")])
def test_moved(cloud, seed, volume):
    simulator = cloud(volumes=(Volume("v"),))
    direct = Direct(plan := draw(seed, links_off_the_volume=not volume))
    printed, run_id = moved(simulator, plan, last_checkpoint, *volume)
    direct.judge(printed, at_home(run_id))


@seeds(4)
def test_resumed(cloud, seed):
    cloud()
    direct = Direct(plan := draw(seed))
    assert (
        podguard("run", "job.py", *CHECKPOINT, "--env", "HALFWAY=fail", "--", plan).returncode == 3
    )
    printed, run_id = ran("--resume", Store().all()[-1].id, "--env", "HALFWAY=")
    direct.judge(printed, at_home(run_id))


@seeds(5)
@pytest.mark.heavy
def test_moved_with_a_bucket(cloud, bucket, seed):
    def is_copied(run):
        try:
            return any(manifest["is_whole"] for manifest in manifests_in(bucket, run.id))
        except FileNotFoundError:
            return False

    simulator = cloud()
    direct = Direct(plan := draw(seed))
    printed, run_id = moved(simulator, plan, is_copied, "--output", bucket.url)
    direct.judge(printed, in_the_bucket(bucket, run_id))


@seeds(6)
@pytest.mark.heavy
def test_resumed_with_a_bucket(cloud, bucket, seed):
    cloud()
    direct = Direct(plan := draw(seed))
    options = (*CHECKPOINT, "--output", bucket.url, "--env", "HALFWAY=fail")
    assert podguard("run", "job.py", *options, "--", plan).returncode == 3
    printed, run_id = ran("--resume", Store().all()[-1].id, "--env", "HALFWAY=")
    direct.judge(printed, in_the_bucket(bucket, run_id))
