"""One plan across RunPod and Vast.ai, each a simulator of its own."""

from dataclasses import replace
from unittest import mock

import pytest

from podguard.model.store import Store
from podguard.pods.pod import Accounts
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, Volume
from podguard.service.sweep import sweep
from podguard.supervisor import late_pods
from podguard.supervisor.context import RunContext
from podguard.system.clock import Clock, Timeouts
from tests.support import eventually, write
from tests.support.plans import dry_run
from tests.support.rentals import (
    A40,
    RTX_4090,
    TIMEOUTS,
    attempts,
    last_checkpoint,
    only_pod,
    podguard,
    podguard_json,
    results,
    said,
    start_job,
    supervise_here,
)

slow = pytest.mark.slow
COMMAND = ("--", "true")
ALWAYS = 10**6


def a40(price, **more):
    return {"gpus": (GpuSpec(A40, price, hosts=(HostSpec(),), **more),)}


def cheaper_first(two_clouds, first, **changes):
    """Return the simulator of the cheaper provider, which has these changes, and of the other."""
    cheap, dear = a40(0.3) | changes, a40(0.6)
    return two_clouds(cheap, dear) if first == "runpod" else two_clouds(dear, cheap)[::-1]


def providers_in(plan):
    return [offer["provider"] for offer in plan.offers]


@pytest.mark.parametrize(
    ("traffic_price", "order"), [(0, ["vast", "runpod"]), (0.08, ["runpod", "vast"])]
)
def test_offers_are_ranked_by_the_whole_price(two_clouds, traffic_price, order):
    two_clouds(a40(0.4), a40(0.38, traffic_price=traffic_price))
    plan = dry_run(*COMMAND)
    assert (providers_in(plan), plan.provider) == (order, order[0])
    assert "RunPod or Vast.ai" in plan.text


def test_gpus_and_the_settings_file_take_the_list(two_clouds, monkeypatch):
    two_clouds({"gpus": (GpuSpec(RTX_4090, 0.9),)}, a40(0.4))
    monkeypatch.delenv("PODGUARD_PROVIDER")
    write({"podguard.toml": 'provider = ["RunPod", "vast"]'})
    assert [offer["provider"] for offer in podguard_json("gpus")["offers"]] == ["vast", "runpod"]
    assert "PROVIDER" in podguard("gpus", "--provider", "vast, runpod").stdout


@pytest.mark.parametrize(
    ("options", "left", "note"),
    [
        (["--spot"], "vast", "without runpod: RunPod no longer sells spot pods"),
        (["--volume", "vol"], "runpod", "without vast: Vast.ai has no network volumes"),
    ],
)
def test_a_provider_that_cannot_meet_the_terms_drops_out(two_clouds, options, left, note):
    two_clouds(a40(0.4) | {"volumes": (Volume("vol"),)}, a40(0.4))
    plan = dry_run(*options, *COMMAND)
    assert (providers_in(plan), note in plan.text) == ([left], True)


def test_so_does_one_without_a_key_and_with_none_left_each_says_why(two_clouds, monkeypatch):
    two_clouds(a40(0.4), a40(0.3))
    monkeypatch.delenv("VAST_API_KEY")
    assert "without vast: no Vast.ai key" in dry_run(*COMMAND).text
    done = podguard("run", "--spot", *COMMAND)
    assert done.returncode != 0
    assert "no Vast.ai key" in done.stderr
    assert "no longer sells spot" in done.stderr


@slow
@pytest.mark.parametrize(("first", "second"), [("runpod", "vast"), ("vast", "runpod")])
@pytest.mark.parametrize(
    "changes",
    [
        {"balance": 0.01},
        {"faults": (Fault("no-capacity", ALWAYS),)},
        {"faults": (Fault("declined", ALWAYS),)},
        {"faults": (Fault("create-fails", ALWAYS),)},
        {"faults": (Fault("expired-key", ALWAYS, skip=3),)},
        {"faults": (Fault("outage", ALWAYS),)},
    ],
    ids=["an empty balance", "no stock", "a refusal", "failing creates", "a bad key", "an outage"],
)
def test_the_run_moves_to_the_other_provider(two_clouds, first, second, changes):
    cheaper_first(two_clouds, first, **changes)
    assert supervise_here("", listing_lag=0.5, late_pod=0.5).outcome == "succeeded", said()
    assert attempts("provider") == [second]


@slow
def test_when_both_refuse_the_run_ends_with_both_reasons(two_clouds):
    two_clouds(a40(0.3) | {"balance": 0.01}, a40(0.4) | {"balance": 0.01})
    conclusion = supervise_here("")
    assert (conclusion.outcome, conclusion.exit_code) == ("refused", 87)
    assert "RunPod refused" in conclusion.message
    assert "Vast.ai refused" in conclusion.message


@slow
def test_a_provider_that_was_down_is_proved_before_it_is_used(two_clouds):
    faults = (Fault("outage", 5), Fault("two-factor", ALWAYS, skip=5))
    _, vast = two_clouds(a40(0.6), a40(0.3) | {"faults": faults})
    assert supervise_here("").outcome == "succeeded"
    assert (attempts("provider"), vast.world.pods) == (["runpod"], {})
    assert "two-factor" in said()


RESUMES = """\
import os, time
if os.path.exists("state/step"):
    open("result", "w").write("from " + open("state/step").read())
else:
    os.mkdir("state"), open("state/step", "w").write("7"), print("ready"), time.sleep(600)
"""


@slow
@pytest.mark.parametrize("first", ["runpod", "vast"])
def test_a_checkpoint_follows_the_job_when_a_balance_runs_out(two_clouds, first):
    cheap, _ = cheaper_first(two_clouds, first)
    process, run_id = start_job(RESUMES, "--checkpoint-dir", "state")
    eventually(lambda: last_checkpoint(Store().find(run_id)))
    eventually(lambda: podguard_json("ps")["runs"][0]["attempts"][0]["usage"])
    with cheap.world.lock:
        cheap.world.scenario = replace(cheap.world.scenario, balance=0)
        cheap.world.strike("pod-lost", only_pod(cheap))
    _, errors = process.communicate()
    assert (process.returncode, results()["result"]) == (0, b"from 7"), errors
    report = podguard_json("ps", "--all")["runs"][0]
    second = ({"runpod", "vast"} - {first}).pop()
    assert [each["provider"] for each in (*report["attempts"], report)] == [first, second, second]


@slow
@pytest.mark.parametrize("first", ["runpod", "vast"])
def test_a_late_pod_at_the_provider_that_was_left_is_deleted(two_clouds, first):
    cheap, _ = cheaper_first(two_clouds, first, faults=(Fault("create-late", delay=3),))
    assert supervise_here("", listing_lag=0.5, late_pod=5).outcome == "succeeded"
    assert first not in attempts("provider")
    assert only_pod(cheap).state == "deleted"


@slow
def test_a_provider_that_goes_down_in_a_create_is_left_named_and_swept(two_clouds):
    faults = (Fault("create-500"), Fault("outage", ALWAYS, skip=3))
    runpod, _ = cheaper_first(two_clouds, "runpod", faults=faults, boot_seconds=600)
    waits = {"listing_lag": 0.2, "delete": 0.5, "offline": 1}
    assert (supervise_here("", **waits).outcome, attempts("provider")) == ("succeeded", ["vast"])
    assert "may exist and be billing, but RunPod cannot be asked" in Store().find("id").warnings[0]

    def actions():
        return [each.action for each in sweep(Store(), Accounts(Clock(), TIMEOUTS))]

    assert actions() == ["unchecked"]
    runpod.world.faults.clear()
    assert (actions(), only_pod(runpod).state) == (["deleted"], "deleted")


def test_a_provider_that_answers_slowly_is_seldom_searched_for_late_pods(monkeypatch):
    seconds, searches = [0.0], []

    def search_in_vain(*_):
        searches.append(seconds[0])
        seconds[0] += 20
        return ()

    monkeypatch.setattr(late_pods.orphans, "delete_late_pods", search_in_vain)
    clock = mock.Mock(awake=lambda: seconds[0])
    run = mock.Mock(leases=[mock.Mock(late_pod_until=1)])
    context = RunContext(run, Store(), Accounts(clock, Timeouts()))
    while seconds[0] < 500:
        late_pods.delete_any(context)
        seconds[0] += 1
    assert searches == [0, 200, 400]
