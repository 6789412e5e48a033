"""A quick set of chaos schedules, and proof that the judge notices each missing safeguard."""

import pytest

from podguard.providers.sim.apis.exchange import Reply
from podguard.providers.sim.apis.vast import SimulatedVast
from podguard.providers.sim.scenario import Fault
from podguard.system.safeguards import BY_NAME

from . import own_machines
from .harness import play
from .safeguards import SAFEGUARDS
from .schedules import Schedule, draw

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(0, 48, 4))
def test_a_schedule_breaks_no_promise(seed, s3):
    assert play(draw(seed), s3)[0] == []


@pytest.mark.parametrize("seed", range(1, 21, 5))
def test_a_schedule_on_ssh_hosts_breaks_no_promise(seed):
    assert own_machines.play(own_machines.draw(seed))[0] == []


def test_the_judge_of_ssh_hosts_notices_lost_results():
    schedule = own_machines.HostSchedule(afterwards="crash")
    complaints = own_machines.play(schedule, "collect before delete")[0]
    assert "results were lost or wrong" in " ".join(complaints)


def test_an_outbid_job_moves_on_although_its_log_cannot_be_read(monkeypatch, s3):
    monkeypatch.setattr(SimulatedVast, "_log", lambda *_: Reply(403, b"AccessDenied"))
    complaints, figures = play(Schedule("vast", spot=True, midway=("outbid",)), s3)
    assert (complaints, figures["pods"]) == ([], 2)


@pytest.mark.parametrize("midway", [(), ("pod-lost",), ("launcher-dies",)])
def test_the_work_in_a_dev_pod_comes_home(midway, s3):
    complaints, figures = play(Schedule(dev=True, midway=midway, stays_away=True), s3)
    assert (complaints, figures["dev pods worked in"]) == ([], True)


def test_a_store_that_fails_at_the_end_of_each_long_step_is_not_tried_for_ever(s3):
    unanswered = (Fault("create-fails"),)
    schedule = Schedule(faults=unanswered, disk_full_at=4, takes_reserve=True)
    complaints, figures = play(schedule, s3)
    assert (complaints, figures["full disks"]) == ([], True)


def test_a_batch_whose_bucket_goes_down_for_good_keeps_what_has_finished(s3):
    schedule = Schedule(jobs=3, to_a_bucket=True, has_an_input=True, bucket_down="error")
    complaints, figures = play(schedule, s3)
    assert complaints == []
    assert figures["their jobs that finished"] in (1, 2)
    assert figures["results home instead"]


@pytest.mark.parametrize(
    "schedule", list({repr(each[1]): each[1] for each in SAFEGUARDS.values()}.values())
)
def test_the_schedules_of_the_safeguards_are_clean_with_all_of_them(schedule, s3):
    assert play(schedule, s3)[0] == []


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_each_safeguard_is_needed(safeguard, s3):
    *_, schedule, complaint = SAFEGUARDS[safeguard]
    assert complaint in " ".join(
        play(schedule, s3, safeguard, 20 if "never" in complaint else 100)[0]
    )


def test_every_safeguard_in_the_source_is_switched_off_here():
    assert BY_NAME.keys() == SAFEGUARDS.keys()
