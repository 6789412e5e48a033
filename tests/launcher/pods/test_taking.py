"""The pool in the store: who gets a kept pod, and who pays for it. No pod is needed."""

from dataclasses import replace

import pytest

from podguard.model.attempt import Attempt
from podguard.model.lease import LeaseState
from podguard.model.store import Store
from podguard.pods import pool
from tests.support.records import attempt_of, lease_of, run_of


@pytest.fixture
def store():
    """Has the run `id`, which rented a pod at second 10 and has kept it since second 30."""
    run, lease = (
        run_of(),
        lease_of(pod_id="pod", price=3600, state=LeaseState.READY, kept_until=100),
    )
    run.attempts = [attempt_of(lease)]
    lease.start_billing(10)
    Store().save(run)
    pool.put(lease, 30)
    Store().save(run)
    return Store()


def kept_lease(store):
    return store.find("id").leases[0]


def take(store, run_id, lease, now=50):
    taker = replace(run_of(), id=run_id, attempts=[Attempt(run_id, 1, lease, taken_from="id")])
    return pool.take(store, lease, taker, now)


def test_a_kept_lease_has_no_holder(store):
    assert kept_lease(store).holder is None
    assert [run.id for run in store.with_a_kept_pod()] == ["id"]


def test_of_two_runs_that_reach_for_a_pod_one_gets_it_and_the_other_is_not_stored(store):
    first, second = kept_lease(store), kept_lease(store)
    assert take(store, "first", first)
    assert not take(store, "second", second)
    assert kept_lease(store).holder == "first"
    assert store.get("second") is None


def test_a_pod_that_was_entered_meanwhile_is_not_taken_unseen(store):
    stale = kept_lease(store)
    assert pool.note_entry(store, kept_lease(store))
    assert not take(store, "next", stale)


def test_a_late_save_of_the_last_run_does_not_take_the_pod_back(store):
    keeper = store.find("id")
    take(store, "next", kept_lease(store))
    store.save(keeper)
    assert kept_lease(store).holder == "next"
    assert store.find("id").kept is None


def test_each_run_pays_for_its_own_time_and_the_last_for_the_wait(store):
    take(store, "next", kept_lease(store), now=50)
    assert store.find("id").cost(80) == 40
    assert store.find("id").attempts[0].idle_seconds(80) == 20
    assert store.find("next").cost(80) == 30


def test_the_wait_costs_nothing_after_the_pods_deadline(store):
    assert store.find("id").cost(10_000) == 90
