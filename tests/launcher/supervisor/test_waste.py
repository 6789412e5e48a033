"""Public accounts of paid GPU time lost: those that no other test replays."""

import json
import re

import pytest

from podguard.providers.sim.scenario import Fault, GpuSpec, ImageSpec
from tests.support import ROOT, eventually
from tests.support.rentals import (
    A40,
    RTX_4090,
    attempts,
    kill_the_launcher,
    only_pod,
    podguard,
    results,
    said,
    start_job,
    supervise_here,
    wait_for,
)

slow = pytest.mark.slow
each_provider = pytest.mark.parametrize("provider", ["runpod", "vast"])


def test_every_account_is_replayed_or_says_why_not():
    accounts = json.loads((ROOT / "tests/cases/waste.json").read_text())
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    replays = {each["test"] for each in accounts if each["result"] != "missed"}
    assert replays <= set(re.findall(r"^def (test_\w+)", sources, re.M))
    assert all(each["why"] for each in accounts if each["result"] == "missed")


@slow
@each_provider
def test_a_job_that_crashes_is_paid_for_only_until_then(cloud, provider):
    simulator = cloud(provider=provider)
    assert supervise_here("open('data/shard-7.bin')").outcome == "failed"
    assert (only_pod(simulator).state, only_pod(simulator).ended_by) == ("deleted", "account")


@slow
@each_provider
def test_a_failed_job_is_not_restarted_with_its_container(cloud, provider):
    simulator = cloud(provider=provider)
    source = f"open('starts', 'a').write('x'); print('ready')\n{wait_for('../go')}exit(3)"
    process, run_id = start_job(source, "--restartable", "--linger", "5s")
    kill_the_launcher(process, run_id)
    pod = only_pod(simulator)
    (state,) = pod.workspace.glob("**/state.json")
    open("../go", "w").close()
    eventually(lambda: '"exit_code": 3' in state.read_text())
    with simulator.world.lock:
        pod.restart(wipe=False)
    eventually(lambda: pod.state == "stopped")
    assert (podguard("attach", run_id).returncode, results()) == (3, {"starts": b"x"})


@slow
@each_provider
def test_a_pod_that_a_failed_create_has_made_is_used_and_deleted(cloud, provider):
    simulator = cloud(provider=provider, faults=(Fault("create-500"),))
    assert supervise_here("").outcome == "succeeded"
    assert only_pod(simulator).state == "deleted"


@slow
def test_an_instance_that_lost_its_gpu_before_it_started_is_deleted(cloud):
    simulator = cloud(provider="vast", faults=(Fault("bid-left-behind"),))
    assert supervise_here("", "--spot").outcome == "succeeded"
    assert [pod.state for pod in simulator.world.pods.values()] == ["deleted", "deleted"]


@slow
def test_max_price_and_wait_hold_out_for_the_cheap_card(cloud):
    cloud(gpus=(GpuSpec(A40, 0.25), GpuSpec(RTX_4090, 0.74)), faults=(Fault("no-capacity"),))
    assert supervise_here("", "--max-price", "0.3", "--wait", "1m").outcome == "succeeded"
    assert attempts("gpu") == [A40]


@slow
def test_a_job_whose_download_stalls_is_ended_as_idle(cloud, downloads):
    cloud()
    url = downloads(stalls_after=100_000).url
    source = f"import urllib.request; urllib.request.urlopen({url!r}).read()"
    assert supervise_here(source, "--idle-timeout", "3s").outcome == "idle"
    assert "in _safe_read" in podguard("logs", "id").stderr


@slow
def test_a_job_that_leaves_the_gpu_mostly_idle_is_pointed_out(cloud):
    cloud(images=(ImageSpec(torch="2.4.1+cu124"),))
    source = """\
import time, torch
for step in range(300):
    step % 70 or torch.ones(1).cuda() + 1
    print(step), time.sleep(0.1)"""
    conclusion = supervise_here(source, "--idle-timeout", "3s", idle_gpu=12)
    assert (conclusion.outcome, "The GPU has been busy only" in said()) == ("succeeded", True)
