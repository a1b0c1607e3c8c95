"""The jobs of one `lock=` key run one at a time, in the order in which they were enqueued."""

from functools import partial

import psycopg
import pytest

from tests.store.driver import HOUR, argument, at_once, ids, job


def test_one_keys_jobs_run_in_order_across_tasks_and_hold_up_no_others(jobs, store):
    store.enqueue([job(f"j{n}", task=f"task{n % 2}", priority=n, lock="key") for n in range(4)])
    jobs.add("other", lock="another")
    claims = jobs.claim()
    assert sorted(ids(claims)) == ["j0", "other"]
    jobs.end(claims)
    for n, ending in enumerate(["failed", "cancelled", "succeeded"], 1):
        claims = jobs.claim()
        assert ids(claims) == [f"j{n}"]
        jobs.end(claims, ending)


def test_a_retry_keeps_its_place(jobs, store):
    first = jobs.start("first", lock="key")
    jobs.add("second", lock="key")
    jobs.end(first, "failed", HOUR)
    assert jobs.states() == {"first": "scheduled", "second": "blocked"}
    jobs.wait(2 * HOUR)
    store.maintenance.promote()
    assert ids(jobs.drain()) == ["first", "second"]


def test_a_job_retried_by_hand_waits_for_the_holder_and_then_goes_first(jobs, store):
    store.enqueue([job(id, lock="key") for id in "abc"])
    jobs.end(jobs.claim(), "failed")
    holder = jobs.claim()
    assert jobs.retry("a") == 1 and not jobs.claim()
    jobs.end(holder)
    assert ids(jobs.drain()) == ["a", "c"]


def test_cancelling_a_job_in_the_middle_lets_nobody_past_the_holder(jobs, store):
    store.enqueue([job(id, lock="key") for id in "abc"])
    jobs.cancel("b")
    assert jobs.states() == {"a": "ready", "b": "cancelled", "c": "blocked"}
    jobs.cancel("a")
    assert ids(jobs.drain()) == ["c"]


def test_jobs_that_wait_for_a_lock_still_fold(jobs, store):
    holder = jobs.start("holder", lock="key")
    store.enqueue([job(id, lock="key", coalesce="same") for id in "abc"])
    assert not jobs.claim()
    jobs.end(holder)
    assert [argument(claim) for claim in jobs.drain()] == ["c"]


def test_producers_and_workers_at_once_never_overlap_two_jobs_of_a_key(jobs, store):
    def produce(name):
        for n in range(15):
            jobs.add(f"{name}{n}", lock="key")

    def work():
        for _ in range(40):
            if claims := jobs.claim():
                assert jobs.counts()["running"] == 1
                jobs.end(claims)

    at_once(partial(produce, "a"), partial(produce, "b"), work, work)
    jobs.drain()
    assert jobs.counts() == {"succeeded": 30}


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_job_that_commits_late_does_not_take_the_lock_from_its_holder(jobs, store):
    with psycopg.connect(**store.db.address.parameters) as caller:
        store.enqueue([job("late", lock="key")], connection=caller)
        holder = jobs.start("holder", lock="key")
    store.maintenance.admit()
    assert not jobs.claim()
    jobs.end(holder)
    assert ids(jobs.drain()) == ["late"]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("between", [{}, {"coalesce": "other"}, {"coalesce": "doc", "task": "rm"}])
def test_a_job_never_folds_past_another_of_its_lock(jobs, store, together, between):
    calls = [
        job(id, lock="doc", **({"coalesce": "doc"} if id.startswith("v") else between))
        for id in ("v1", "v2", "delete", "v3", "v4", "delete again", "v5")
    ]
    for some in [calls] if together else [[call] for call in calls]:
        store.enqueue(some)
    assert [argument(claim) for claim in jobs.drain()] == [
        "v2",
        "delete",
        "v4",
        "delete again",
        "v5",
    ]


@pytest.mark.parametrize("retry_in", [0, HOUR])
def test_a_job_that_comes_back_takes_no_arguments_from_further_down_its_lock(jobs, store, retry_in):
    first = jobs.start("v1", lock="doc", coalesce="doc")
    store.enqueue([job("delete", lock="doc"), job("v2", lock="doc", coalesce="doc")])
    jobs.end(first, "failed", retry_in)
    jobs.wait(2 * HOUR)
    store.maintenance.promote()
    assert [argument(claim) for claim in jobs.drain()] == ["v1", "delete", "v2"]


def test_a_job_does_not_fold_past_a_twin_that_waits_for_its_parent(jobs, store):
    parent = jobs.start("parent")
    for id, after in (("v1", []), ("v2", ["parent"]), ("v3", [])):
        jobs.add(id, lock="doc", coalesce="doc", after=after)
    ran = jobs.drain()
    jobs.end(parent)
    assert [argument(claim) for claim in ran + jobs.drain()] == ["v1", "v3"]


def test_a_job_does_not_fold_past_one_that_was_retried_by_hand(jobs):
    delete = jobs.start("delete", lock="doc")
    jobs.add("v1", lock="doc", coalesce="doc")
    jobs.end(delete, "failed")
    jobs.retry("delete")
    jobs.add("v2", lock="doc", coalesce="doc")
    assert [argument(claim) for claim in jobs.drain()] == ["v1", "delete", "v2"]
