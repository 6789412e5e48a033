"""A batch's decisions, without pods: shares of the budget, spare pods, and when to go on."""

import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podguard.cli.display.console import table
from podguard.model.attempt import Exited, Reason, Running
from podguard.model.batch import Batch, Variations
from podguard.model.lease import Charge, LeaseState
from podguard.model.outcome import Conclusion, Outcome
from podguard.model.run import RunState
from podguard.pods import pool
from podguard.service.job_views import JobViews
from podguard.supervisor import pending_jobs
from podguard.supervisor.budget import SharedBudget
from podguard.supervisor.group import Group
from podguard.supervisor.pending_jobs import BatchJobs, pace
from tests.support.records import attempt_of, lease_of, run_of

_PRICE = 1


def spend(run, dollars):
    run.leases[0].bill[0].until += dollars * 3600 / _PRICE


def batch_of(parallel=3, budget=None, **values):
    batch = Batch(
        "b",
        run_of(budget=budget).plan,
        Variations(values or {"n": (*"abcdefgh",)}, parallel, ()),
        0,
    )
    return batch, BatchJobs(batch.variations, pending_jobs.without_a_run(batch, []))


def begun(queue, cost=0):
    job, run = queue.pending.pop(0), run_of()
    run.id, run.plan = f"b-{job.number}", replace(run.plan, job=job)
    bill = [Charge(run.id, 1, 1 + cost * 3600 / _PRICE)]
    lease = lease_of(run.id, pod_id=run.id, state=LeaseState.READY, price=_PRICE, bill=bill)
    run.attempts, queue.has_started_a_job = [attempt_of(lease, job=Running(1))], True
    return run


def ended(queue, code=0, cost=0, run=None):
    run = run or begun(queue, cost)
    run.leases[0].state = LeaseState.GONE
    run.attempts = [replace(run.attempts[0], job=Exited(1, code), reason=Reason.FINISHED)]
    run.state, run.ended = RunState.ENDED, 2
    run.conclusion = Conclusion(Outcome.FAILED if code else Outcome.SUCCEEDED, code, "")
    queue.note_end(run)
    return run


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0, 1), st.booleans()), max_size=200))
def test_the_shares_never_add_up_to_more_than_the_budget(moves):
    """Jobs spend, end and are replaced in any order, and some pods never hear of a lower share."""
    budget, (_, queue) = SharedBudget(10, 4), batch_of(n=(*map(str, range(300)),))
    runs, settled = {}, 0
    for place, part, is_heard in moves:
        if (run := runs.get(place)) is None:
            run = begun(queue)
            runs |= {place: run} if budget.admits(run, 0) else {}
        elif part > 0.9:
            budget.settle(runs.pop(place))
            settled += run.cost(0)
        else:
            spend(run, part * (run.share - run.cost(0)))
            share = budget.deal(run, 0)
            run.share = share if is_heard else run.share
            assert share >= run.cost(0) - 1e-9
        assert settled + sum(each.share for each in runs.values()) <= 10


def test_one_job_can_spend_what_an_idle_one_does_not():
    budget, (_, queue) = SharedBudget(100, 2), batch_of()
    busy, idle = begun(queue), begun(queue)
    for _ in range(30):
        busy.share, idle.share = budget.deal(busy, 0), budget.deal(idle, 0)
        spend(busy, busy.share - busy.cost(0))
    assert 99 < busy.cost(0) <= 99.5


@pytest.mark.parametrize(("dollars", "to_start"), [(50, 3), (35, 2), (25, 1), (12, 1), (10, 0)])
def test_near_the_budgets_end_only_jobs_that_can_finish_are_started(dollars, to_start):
    batch, queue = batch_of(budget=dollars)
    group = Group(SharedBudget(dollars, 3))
    group.settle(ended(queue, cost=10))
    found = pace(batch, queue, [], group, 0, 600)
    assert (found.to_start, found.stop and found.stop.exit_code) == (
        to_start,
        None if to_start else 86,
    )


@pytest.mark.parametrize(("waited", "to_start"), [(599, 0), (601, 2)])
def test_the_first_pod_goes_ahead_but_not_for_ever(waited, to_start):
    batch, queue = batch_of()
    booting = run_of()
    booting.attempts = [attempt_of()]
    assert pace(batch, queue, [booting], Group(), waited, 600).to_start == to_start


def test_a_kept_pod_goes_ahead_from_when_it_was_taken():
    batch, queue = batch_of()
    taking, bill = run_of(), [Charge("keeper", 0, 700), Charge("id", 700)]
    taking.attempts = [attempt_of(lease_of(pod_id="pod", bill=bill), taken_from="keeper")]
    assert pace(batch, queue, [taking], Group(), 705, 600).to_start == 0


@pytest.mark.parametrize(("price", "left"), [(0.4, 19), (3, 18), (100, 15)])
def test_what_is_set_aside_for_ending_the_pods_goes_by_their_price(price, left):
    budget, run = SharedBudget(20, 20), begun(batch_of()[1])
    run.leases[0].price = price
    budget.note(run)
    assert budget.left(0, 20) == pytest.approx(left)


@pytest.mark.parametrize(
    ("codes", "stops_with"),
    [
        ((1, 1), None),
        ((1, 2, 3), 3),
        ((1, 1, 0), None),
        ((0, 1, 1, 1, 1), None),
        ((1, 1, 0, 1), None),
    ],
)
def test_three_failures_before_any_success_stop_a_batch(codes, stops_with):
    _, queue = batch_of()
    for code in codes:
        ended(queue, code)
    doubt = queue.doubt(has_a_pod=False)
    assert (doubt and doubt.exit_code) == stops_with


def test_a_job_that_still_runs_can_clear_the_doubt():
    batch, queue = batch_of()
    running = begun(queue)
    ended(queue, 1), ended(queue, 1), ended(queue, 1)
    assert pace(batch, queue, [running], Group(), 0, 600) == (1, 0, None, True)
    ended(queue, run=running)
    assert pace(batch, queue, [], Group(), 0, 600).to_start == 3


def test_a_spare_pod_is_for_a_job_without_one_and_not_for_one_that_is_renting_or_ending():
    group, (_, queue) = Group(), batch_of()
    renting, new, ending = (begun(queue) for _ in range(3))
    renting.leases[0].state, new.attempts, group.spare = LeaseState.CREATING, [], ["keeper"]
    pool.put(ending.leases[0], 2)
    assert [group.spare_for(run) for run in (renting, new, ending)] == [[], ["keeper"], []]


def test_a_job_tries_each_spare_pod_once_and_also_one_that_comes_free_meanwhile():
    group, run = Group(), run_of()
    group.spare = ["first", "taken meanwhile"]
    keepers = group.to_try_for(run)
    assert next(keepers) == "first"
    group.spare = ["late", "first"]
    assert list(keepers) == ["late"]


def test_lines_of_two_jobs_do_not_mix_and_none_is_held_without_bounds():
    class Recording(list):
        def output(self, stream, data):
            self.append(data)

    shown, (_, queue) = Recording(), batch_of()
    one, two = map(JobViews(shown), (begun(queue), begun(queue)))
    for view, data in ((one, b"a"), (two, b"b\r"), (one, b"c\n"), (two, b"\n1\r"), (two, b"2\r3")):
        view.output(1, data)
    two.close()
    assert shown == [b"[1] ac\n", b"[2] b\n", b"[2] 3\n"]
    one.output(1, b"x" * 100_000)
    assert len(shown[-1]) == 100_005


def test_wide_letters_keep_a_table_aligned():
    rows = [("\u6a21\u578b", "x"), ("abcde", "y")]
    assert table(["A", "B"], rows, sys.stdout).split("\n")[1:] == ["\u6a21\u578b   x", "abcde  y"]
