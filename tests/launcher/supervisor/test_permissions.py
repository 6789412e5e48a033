"""May this pod be deleted, and may this job run again? Both as tables over every state."""

import itertools
import typing

import pytest

from podguard.model.attempt import (
    Exited,
    Interrupted,
    JobState,
    Killed,
    NotStarted,
    Reason,
    ResultState,
    Running,
    Stage,
    Unknown,
)
from podguard.model.lease import MOVES, LeaseState
from podguard.model.store import Cancellation
from podguard.supervisor.permissions import Reach, may_delete, may_keep, may_run_again
from podguard_entrypoint.gate.report import Blame
from tests.support.records import attempt_of, lease_of, run_of

JOBS = (
    NotStarted(),
    Running(1),
    Unknown(1),
    Interrupted(1),
    Exited(1, 0),
    Exited(1, 137),
    Killed(1, 9),
)
# Whether a job may start over, and whether its files lie on a network volume.
PLANS = [
    run_of(restartable=restartable, volume=volume).plan
    for restartable, volume in ((False, None), (False, "v"), (True, None), (True, "v"))
]
CANCEL, DISCARD = Cancellation(15, 1, discard=False), Cancellation(15, 1, discard=True)

# fmt: off
# A column for each of JOBS, and in it a sign for each of PLANS.
#                    not      running  unknown  inter-   exit 0   exit 137 killed
#                    started                    rupted
_UNDECIDED        = "yyyy     ...y     ...y     ..yy     ....     ....     ...."
_CUT_SHORT        = "yyyy     ..yy     ..yy     ..yy     ...y     ..yy     ..yy"
_NO_JOB_YET       = "yyyy     ....     ....     ....     ....     ....     ...."
_ALWAYS           = "yyyy     yyyy     yyyy     yyyy     yyyy     yyyy     yyyy"
_UNLESS_SUCCEEDED = "yyyy     yyyy     yyyy     yyyy     ....     yyyy     yyyy"
_NEVER            = "....     ....     ....     ....     ....     ....     ...."
_ON_A_VOLUME      = ".y.y     .y.y     .y.y     .y.y     .y.y     .y.y     .y.y"
# fmt: on
RUNS_AGAIN = {
    None: _UNDECIDED,
    Reason.NO_CAPACITY: _CUT_SHORT,
    Reason.DECLINED: _CUT_SHORT,
    Reason.UNANSWERED: _CUT_SHORT,
    Reason.CUT_OFF: _CUT_SHORT,
    Reason.OVERPRICED: _CUT_SHORT,
    Reason.POOR_HOST: _CUT_SHORT,
    Reason.LOST: _CUT_SHORT,
    Reason.OUTBID: _CUT_SHORT,
    Reason.INTERRUPTED: _CUT_SHORT,
    Reason.REJECTED: _UNLESS_SUCCEEDED,
    Reason.CANCELLED: _NO_JOB_YET,
    Reason.REFUSED: _NEVER,
    Reason.SETUP_FAILED: _NEVER,
    Reason.FINISHED: _NEVER,
    Reason.TIMEOUT: _NEVER,
    Reason.IDLE: _NEVER,
    Reason.BUDGET: _NEVER,
    Reason.QUEUED_TOO_LONG: _NEVER,
    Reason.NOT_NEEDED: _CUT_SHORT,
    Reason.DEFECT: _NEVER,
}
# Where results are on the pod alone, and nobody has given them up.
DELETABLE = {Reach.POSSIBLE: _NEVER, Reach.GONE: _ALWAYS, Reach.UNSTOPPABLE: _ON_A_VOLUME}
AT_STAKE = (ResultState.PENDING, ResultState.REOPENED)


def table(question, **facts):
    answers = ([question(attempt_of(job=job, **facts), plan) for plan in PLANS] for job in JOBS)
    return ["".join(".y"[answer] for answer in group) for group in answers]


def deleting(cancellation, reach):
    return lambda attempt, plan: may_delete(attempt, plan, cancellation, reach)


def test_the_tables_have_every_kind_of_job():
    assert {type(job) for job in JOBS} == set(typing.get_args(JobState))


@pytest.mark.parametrize("reason", [None, *Reason])
def test_whether_a_job_may_run_again(reason):
    assert table(may_run_again, reason=reason) == RUNS_AGAIN[reason].split()


@pytest.mark.parametrize("blame", typing.get_args(Blame))
def test_a_job_moves_only_if_another_machine_could_help(blame):
    expected = _UNLESS_SUCCEEDED if blame in ("gpu", "driver", "host") else _NEVER
    assert table(may_run_again, reason=Reason.REJECTED, blame=blame) == expected.split()


@pytest.mark.parametrize("reach", Reach)
@pytest.mark.parametrize("results", ResultState)
def test_whether_a_pod_may_be_deleted(results, reach):
    for reason, cancellation in itertools.product([None, *Reason], [None, CANCEL, DISCARD]):
        if results not in AT_STAKE or cancellation == DISCARD:
            expected = _ALWAYS
        elif reach is not Reach.UNSTARTABLE:
            expected = DELETABLE[reach]
        else:
            expected = _NEVER if cancellation or reason is Reason.REJECTED else RUNS_AGAIN[reason]
        answers = table(deleting(cancellation, reach), results=results, reason=reason)
        assert answers == expected.split(), (reason, cancellation)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(LeaseState, 2)))
def test_a_lease_makes_the_legal_moves_and_no_others(old, new):
    lease = lease_of(state=old)
    if new in MOVES[old]:
        lease.move(new)
        assert lease.state is new
    else:
        with pytest.raises(ValueError, match=f"from {old} to {new}"):
            lease.move(new)
        assert lease.state is old


def test_a_pod_that_may_exist_can_always_be_deleted_and_is_gone_only_after_that():
    others = {LeaseState.CREATING, LeaseState.DELETING}
    existing = set(LeaseState) - others - {LeaseState.GONE}
    assert {state for state in LeaseState if LeaseState.DELETING in MOVES[state]} == existing
    assert {state for state in LeaseState if LeaseState.GONE in MOVES[state]} == others


def test_a_lease_costs_only_the_time_that_its_pod_ran():
    lease = lease_of(pod_id="pod", price=3600)
    lease.start_billing(10)
    lease.stop_billing(50)
    lease.note_stop(30)
    lease.start_billing(100)
    assert attempt_of(lease).cost(105) == 25


def test_a_pod_is_kept_only_if_it_is_sound_holds_nothing_and_the_user_is_not_done():
    plan = run_of(keep=60).plan

    def is_kept(reason=Reason.FINISHED, cancellation=None, **more):
        return may_keep(attempt_of(lease_of(), reason=reason, **more), plan, cancellation)

    sound = {Reason.FINISHED, Reason.SETUP_FAILED, Reason.TIMEOUT, Reason.IDLE, Reason.CANCELLED}
    assert set(filter(is_kept, Reason)) == sound
    blames = [b for b in typing.get_args(Blame) if is_kept(Reason.REJECTED, blame=b)]
    assert blames == ["image", "config"]
    ctrl_c = Cancellation(2, 1, discard=False)
    assert [is_kept(cancellation=each) for each in (ctrl_c, CANCEL, DISCARD)] == [
        True,
        False,
        False,
    ]
    assert not any([is_kept(results=ResultState.PENDING), is_kept(stage=Stage.TAKING)])
