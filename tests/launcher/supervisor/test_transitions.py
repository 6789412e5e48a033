"""The rule for each event, without a pod."""

import copy
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podguard.model.attempt import Exited, Interrupted, Killed, Reason, ResultState, Running, Stage
from podguard.model.lease import LeaseState
from podguard.model.store import Cancellation
from podguard.providers import errors
from podguard.supervisor import events
from podguard.supervisor.transitions import transition
from podguard_entrypoint.gate.report import Finding
from podguard_entrypoint.protocol.messages import Ending, Failure, Status
from tests.support.records import attempt_of, lease_of, run_of

PENDING = {"job": Running(1), "results": ResultState.PENDING}
FAULT = Finding("gpu", "fail", "It is broken.", blame="host")
ENDINGS = [value for name, value in vars(Ending).items() if name.isupper()]
WITH_A_POD = [
    events.NotNeeded(),
    events.Overpriced(),
    events.QueuedTooLong(1),
    events.AgentAnswered(),
    events.HostFailed("Broken."),
    events.HostIsPoor("Slow."),
    events.Rejected((FAULT,), "host"),
    events.AgentFailed(Failure("an error", "EIO")),
    events.SupervisorFailed("A defect."),
    *(events.LimitReached(reason) for reason in (Reason.BUDGET, Reason.CANCELLED)),
    events.PodFoundStopped(),
    events.PodSilent(seen_running=True),
    events.JobNotStarted(),
    events.JobForgotten(),
    events.ResultsLeft(),
    events.StartFailed(is_up=True),
    events.ClosedToExec(),
    events.Attached(),
    *(events.WorkEnded(Status(ending=each, exit_code=9)) for each in ENDINGS if each != "finished"),
]


def after(event, state=LeaseState.READY, cancellation=None, run=None, **facts):
    attempt = attempt_of(lease_of(pod_id="pod", state=state), **facts)
    return transition(attempt, event, (run or run_of(budget=1)).plan, cancellation)


@pytest.mark.parametrize(
    "event", [each for each in WITH_A_POD if not isinstance(each, events.JobNotStarted)], ids=repr
)
def test_no_event_deletes_a_pod_that_may_hold_results(event):
    assert after(event, **PENDING).lease_state is not LeaseState.DELETING


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(WITH_A_POD), max_size=6), st.sampled_from([0, 1]))
def test_nothing_that_is_seen_later_undoes_a_jobs_end(later, code):
    plan, finish = (
        run_of(restartable=True, budget=1).plan,
        Status(ending="finished", exit_code=code),
    )
    attempt = after(events.WorkEnded(finish), **PENDING).attempt
    for event in later:
        attempt = transition(attempt, event, plan).attempt
    assert (attempt.job, attempt.reason) == (Exited(1, code), Reason.FINISHED)
    assert attempt.results is ResultState.PENDING


def test_a_kill_is_not_undone_either():
    attempt = attempt_of(job=Killed(1, None), results=ResultState.PENDING)
    for event in (events.PodSilent(True), events.JobNotStarted(), WITH_A_POD[-1]):
        assert transition(attempt, event, run_of().plan).attempt.job == Killed(1, None)


def test_the_attempt_and_its_lease_that_are_given_stay_as_they_were():
    attempt = attempt_of(lease_of(pod_id="pod", state=LeaseState.READY), **PENDING)
    before = copy.deepcopy(attempt)
    for event in WITH_A_POD:
        transition(attempt, event, run_of(budget=1).plan)
    assert attempt == before


def test_the_types_of_event_are_all_in_the_union():
    defined = {each for each in vars(events).values() if isinstance(each, type)}
    defined = {each for each in defined if each.__module__ == events.__name__}
    assert defined - set(typing.get_args(events.Event)) == {events.Diagnosis}


@pytest.mark.parametrize(
    ("error", "reason", "blame"),
    [
        (errors.NoCapacityError, Reason.NO_CAPACITY, None),
        (errors.DeclinedError, Reason.DECLINED, None),
        (errors.BadImageError, Reason.REJECTED, "image"),
        (errors.BadRequestError, Reason.REJECTED, "config"),
        (errors.OutageError, Reason.UNANSWERED, None),
        (errors.RefusedError, Reason.REFUSED, None),
    ],
)
def test_a_refused_create_leaves_no_pod(error, reason, blame):
    moved = transition(attempt_of(lease_of()), events.CreateRefused(error("no")), run_of().plan)
    assert (moved.attempt.reason, moved.attempt.blame) == (reason, blame)
    assert moved.lease_state is LeaseState.GONE


@pytest.mark.parametrize(
    ("errno", "reason", "blame"),
    [
        ("ENOSPC", Reason.REJECTED, "config"),
        ("EIO", Reason.REJECTED, "host"),
        ("ENOTDIR", Reason.SETUP_FAILED, "config"),
        (None, Reason.DEFECT, None),
    ],
)
def test_an_error_in_the_agent_is_the_hosts_only_if_its_disk_failed(errno, reason, blame):
    attempt = after(events.AgentFailed(Failure("an error", errno))).attempt
    assert (attempt.reason, attempt.blame) == (reason, blame)


def test_a_stopped_pod_with_results_is_kept_to_be_started_again():
    moved = after(events.PodFoundStopped(seen_running=True), **PENDING)
    assert moved.lease_state is LeaseState.STOPPED
    assert (moved.attempt.job, moved.attempt.reason) == (Interrupted(1), None)


def test_results_go_with_their_pod_once_the_user_has_given_them_up():
    moved = after(events.ResultsDiscarded(), cancellation=Cancellation(15, 1, True), **PENDING)
    assert moved.lease_state is LeaseState.DELETING
    assert moved.attempt.results is ResultState.DISCARDED


@pytest.mark.parametrize(
    ("options", "code", "state", "stage"),
    [
        ({}, 0, LeaseState.DELETING, Stage.COLLECTING),
        ({"keep": 60}, 0, LeaseState.READY, Stage.OFFERING),
        ({"keep_on_failure": 60}, 0, LeaseState.DELETING, Stage.COLLECTING),
        ({"keep_on_failure": 60}, 1, LeaseState.READY, Stage.OPEN_TO_EXEC),
    ],
)
def test_what_follows_once_the_results_are_home(options, code, state, stage):
    ended = {"job": Exited(1, code), "reason": Reason.FINISHED, "stage": Stage.COLLECTING}
    moved = after(events.ResultsCollected(ResultState.HOME), run=run_of(**options), **ended)
    assert (moved.lease_state, moved.attempt.stage) == (state, stage)


def test_a_receipt_ends_the_attempt_without_its_pod():
    receipt = events.WorkEnded(Status(ending="finished", exit_code=0), is_from_a_receipt=True)
    moved = after(receipt, LeaseState.STOPPED, run=run_of(keep=60), **PENDING)
    assert (moved.attempt.reason, moved.attempt.results) == (Reason.FINISHED, ResultState.BUCKET)
    assert moved.lease_state is LeaseState.DELETING
