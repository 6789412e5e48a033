"""A second pod races one that is late. The first to pass the gate does the work."""

import math
import threading

import pytest

from podguard.model.store import Store
from podguard.pods.pod import Accounts
from podguard.providers.sim.scenario import Fault, GpuSpec, HostSpec, ImageSpec, Volume
from podguard.service import launch
from podguard.supervisor import emergency
from podguard.supervisor.context import RunContext
from podguard.supervisor.group import Group
from podguard.supervisor.loop import own, supervise
from podguard.supervisor.phases import rental
from podguard.system.clock import Clock, Timeouts
from tests.support import eventually, write
from tests.support.boots import QuickClock
from tests.support.plans import quote_for
from tests.support.rentals import (
    A40,
    RTX_4090,
    TIMEOUTS,
    attempts,
    podguard,
    results,
    run_job,
    said,
    supervise_here,
)

pytestmark = pytest.mark.slow

JOB = "print('once'); open('result', 'a').write('x')"
GOOD, STUCK = HostSpec(), HostSpec(fault="never-starts")
SLOW, BAD = HostSpec(pull_seconds=3), HostSpec(fault="wrong-results")


def two_offers(first, second, price=0.45):
    return GpuSpec(A40, 0.4, hosts=(first,)), GpuSpec(RTX_4090, price, hosts=(second,))


def race(*options, source=JOB):
    return supervise_here(source, "--hedge", "0", *options).outcome


def with_boots(cloud, boots, *options, provider="vast", size_gb=1.3, gpus=None):
    """Run with podguard's own waits, and return when each pod was rented."""
    gpus, images = gpus or two_offers(GOOD, GOOD), (ImageSpec(size_gb=size_gb),)
    simulator = cloud(provider=provider, boot_seconds=math.inf, gpus=gpus, images=images)
    write({"job.py": JOB})
    launch.commit(quote_for(["job.py", *options], Store()), Store(), "id")
    supervise("id", clock := QuickClock(simulator, boots), Timeouts())
    assert Store().find("id").conclusion.outcome == "succeeded"
    return [each - min(clock.created.values()) for each in clock.created.values()]


@pytest.mark.parametrize("provider", ["runpod", "vast"])
@pytest.mark.parametrize(
    ("hosts", "reasons"),
    [((STUCK, GOOD), ["not-needed", "finished"]), ((GOOD, STUCK), ["finished", "not-needed"])],
)
def test_the_other_pod_is_deleted_before_the_job_and_not_blamed(cloud, provider, hosts, reasons):
    simulator = cloud(provider=provider, gpus=two_offers(*hosts), boot_seconds=0.5)
    assert race() == "succeeded"
    assert (attempts("reason"), attempts("blame")) == (reasons, [None, None])
    assert min(pod.deleted for pod in simulator.world.pods.values()) < Store().find("id").started
    assert Store().faulty_machines(simulator.url, 0) == set()
    assert (results(), podguard("logs", "id").stdout) == ({"result": b"x"}, "once\n")


@pytest.mark.parametrize(
    ("hosts", "reasons"),
    [
        ((BAD, SLOW), {1: "rejected", 2: "finished"}),
        ((SLOW, BAD), {1: "finished", 2: "rejected"}),
        ((GOOD, GOOD), None),
    ],
)
def test_only_the_winner_gets_the_users_variables_and_files(cloud, hosts, reasons):
    simulator = cloud(gpus=two_offers(*hosts), boot_seconds=0.5)
    told, answer = set(), simulator.answer

    def overhear(request, url):
        is_the_users = b"s3cret" in request.body or b"job.py" in request.body
        told.update(pod for pod in simulator.world.pods if is_the_users and pod in request.path)
        return answer(request, url)

    simulator.answer = overhear
    assert race("--env", "TOKEN=s3cret", "--max-attempts", "2") == "succeeded"
    run = Store().find("id")
    assert (len(run.rented), told) == (2, {run.last_attempt.lease.pod_id})
    assert reasons in (None, {each.number: each.reason for each in run.attempts})
    assert results() == {"result": b"x"}


@pytest.mark.parametrize("kind", ["no-capacity", "create-500", "create-late", "create-fails"])
def test_a_second_pod_that_cannot_be_had_changes_nothing(cloud, kind):
    cloud(gpus=two_offers(SLOW, STUCK), faults=(Fault(kind, skip=1, times=99, delay=1),))
    write({"job.py": JOB})
    launch.commit(quote_for(["job.py", "--hedge", "0"], Store()), Store(), "id")
    supervise("id", Clock(), TIMEOUTS.scaled(0.2))
    run = Store().find("id")
    assert (run.conclusion.message, len(run.attempts)) == ("The job succeeded.", 2)
    assert results() == {"result": b"x"}


def test_a_balance_too_low_for_the_second_pod_leaves_the_jobs_own_failure_as_the_result(cloud):
    cloud(gpus=two_offers(SLOW, GOOD, price=0.9), balance=0.5)
    assert race(source=f"{JOB}; raise SystemExit(3)") == "failed"
    assert [each.reason for each in Store().find("id").attempts] == ["finished", "refused"]
    assert results() == {"result": b"x"}


def test_a_loser_whose_delete_fails_does_not_hold_the_job_up(cloud):
    cloud(gpus=two_offers(STUCK, GOOD), faults=(Fault("delete-ignored", times=5),))
    write({"job.py": "import time; time.sleep(4)"})
    launch.commit(quote_for(["job.py", "--hedge", "0"], Store()), Store(), "id")
    supervise("id", Clock(), TIMEOUTS.scaled(0.2))
    assert said().index("is not confirmed gone") < said().index("The job starts.")
    assert Store().find("id").conclusion.outcome == "succeeded"


def test_a_loser_that_cannot_be_deleted_at_all_holds_the_finished_run(cloud):
    world = cloud(gpus=two_offers(STUCK, GOOD)).world
    delete = world.delete
    world.delete = lambda pod, by: pod.starts and delete(pod, by)
    write({"job.py": JOB})
    launch.commit(quote_for(["job.py", "--hedge", "0"], Store()), Store(), "id")
    run = own("id", Accounts(Clock(), TIMEOUTS.scaled(0.2)), Group()).run
    assert (run.conclusion.exit_code, results()["result"]) == (88, b"x")
    assert [each.state for each in world.pods.values()] == ["starting", "deleted"]
    world.delete = delete
    assert podguard("attach", "id").returncode == 0


def test_a_fault_of_the_image_ends_the_race(cloud):
    cloud(gpus=two_offers(STUCK, GOOD), images=(ImageSpec(python=False),))
    assert race() == "incompatible"
    assert attempts("reason") == ["not-needed", "rejected"]


def test_the_winner_is_the_pod_that_is_kept(cloud):
    simulator = cloud(gpus=two_offers(GOOD, STUCK), boot_seconds=0.5)
    first = run_job(JOB, "--hedge", "0", "--keep", "1m")
    assert "not-needed" in first.stderr.rpartition("RESULT")[2]
    assert podguard("exec", first.report["id"], "--", "cat", "result").stdout == "x"
    assert (run_job(JOB, "--hedge", "0").stdout, len(simulator.world.pods)) == ("once\n", 2)


@pytest.mark.parametrize(
    ("provider", "size_gb", "late_after"),
    [("vast", 1.3, 56), ("vast", 6, 112), ("runpod", 0.05, 75), ("runpod", 12, 159)],
)
def test_a_pod_is_late_by_its_provider_and_its_image(cloud, provider, size_gb, late_after):
    _, second = with_boots(cloud, [900, 20], provider=provider, size_gb=size_gb)
    assert late_after - 1 <= second < late_after + 10


def test_a_pull_that_stands_still_is_raced_before_the_delay_and_by_a_dearer_pod(cloud):
    _, second = with_boots(cloud, [900, 20], size_gb=20, gpus=two_offers(GOOD, GOOD, price=0.7))
    assert (180 <= second < 200, "stands still" in said()) == (True, True)


@pytest.mark.parametrize(
    ("boot", "options"),
    [
        (40, ()),
        (400, ("--hedge", "off")),
        (400, ("--hedge", "0", "--max-attempts", "1")),
        (400, ("--hedge", "0", "--budget", "0.3")),
    ],
)
def test_no_second_pod_is_rented(cloud, boot, options):
    assert with_boots(cloud, [boot], *options) == [0]


def test_a_pod_that_is_merely_late_is_not_raced_by_a_much_dearer_one(cloud):
    assert with_boots(cloud, [150], gpus=two_offers(GOOD, GOOD, price=0.6)) == [0]


def test_the_same_model_is_rented_in_another_data_centre(cloud):
    hosts = (STUCK, HostSpec(datacenter="US-TX-3"))
    simulator = cloud(gpus=(GpuSpec(A40, 0.4, hosts=hosts), GpuSpec(RTX_4090, 0.9)))
    assert race() == "succeeded"
    second = list(simulator.world.pods.values())[1].request
    assert (second["gpu"]["id"], second["dataCenterIds"]) == (A40, ["US-TX-3"])


def test_no_second_host_gets_to_see_a_network_volume(cloud):
    simulator = cloud(gpus=two_offers(SLOW, GOOD), volumes=(Volume("data"),))
    done = run_job(JOB, "--hedge", "0", "--volume", "data")
    assert ("--hedge does nothing" in done.stderr, len(simulator.world.pods)) == (True, 1)


def test_a_race_for_a_pod_that_is_then_outbid_uses_up_no_attempt(cloud):
    faults = (Fault("outbid", when="once", times=2),)
    gpus = (GpuSpec(A40, 0.4, hosts=(GOOD, GOOD, GOOD)),)
    cloud(provider="vast", gpus=gpus, faults=faults, boot_seconds=0.5)
    source = "import time; print('once', flush=True); time.sleep(2)"
    assert race("--spot", "--max-attempts", "2", source=source) == "succeeded"
    assert sorted(attempts("reason")) == ["finished", *["not-needed"] * 3, "outbid", "outbid"]


def test_without_a_store_the_bills_of_both_are_ended(cloud):
    simulator = cloud(gpus=two_offers(STUCK, GOOD))
    write({"job.py": JOB})
    quote = quote_for(["job.py"], Store())
    context = RunContext(launch.commit(quote, Store(), "id"), Store(), Accounts(Clock(), TIMEOUTS))
    for candidate in quote.usable:
        rental.create(context, candidate, context.constraints()[0])
    emergency.cancel(Store().find("id"), Accounts(Clock(), TIMEOUTS), discard=True)
    assert (len(simulator.world.pods), simulator.world.living) == (2, [])


def test_vasts_gap_between_calls_hides_neither_pod(cloud):
    cloud(provider="vast", gpus=two_offers(STUCK, GOOD), boot_seconds=2, call_gap_scale=0.1)
    assert race("--boot-timeout", "40s") == "succeeded"
    assert attempts("reason") == ["not-needed", "finished"]


def test_a_log_that_does_not_come_holds_up_neither_the_second_pod_nor_the_job(cloud):
    simulator = cloud(gpus=two_offers(STUCK, GOOD))
    answer, job_has_run, waits = simulator.answer, threading.Event(), []

    def without_logs(request, url):
        if request.path.endswith("/logs"):
            waits.append(job_has_run.wait(60))
        return answer(request, url)

    simulator.answer = without_logs
    conclusion = supervise_here(JOB, "--hedge", "3s", retry=1)
    job_has_run.set()
    given_up = [line for line in Store().find("id").log_path.open() if "timed out" in line.lower()]
    assert (conclusion.outcome, given_up) == ("succeeded", [])
    assert eventually(lambda: waits)


@pytest.mark.parametrize("options", [("0", "--max-attempts", "1"), ("2h",)])
def test_a_hedge_that_cannot_happen_gets_a_warning(cloud, options):
    cloud()
    write({"job.py": JOB})
    assert "--hedge does nothing" in str(
        quote_for(["job.py", "--hedge", *options], Store()).warnings
    )


def test_the_progress_of_a_race_says_which_pod_it_is_of(cloud, monkeypatch):
    shown = []
    monkeypatch.setattr(Store, "set_activity", lambda _, run, text: shown.append(text))
    with_boots(cloud, [900, 60])
    first = Store().find("id").attempts[0].lease.pod_id
    assert any(text.startswith(f"Starting the container: pod {first}: ") for text in shown), shown
