"""Jobs that run after others."""

import pytest

from sooner.core.attempts import MAX_LOST
from sooner.errors import JobNotFound
from tests.store.driver import HOUR, ids, job, these


def test_a_child_is_ready_in_the_transaction_that_ends_its_last_parent(jobs, store):
    store.enqueue([job("a"), job("b"), job("child", task="join", after="bab")])
    a, b = jobs.claim()
    jobs.end(a)
    jobs.end(b, "failed", retry_in=0)
    assert jobs["child"].state == "blocked"
    [b] = jobs.claim()
    _, news = store.claims.settle([jobs.outcome(b)])
    assert jobs["child"].state == "ready"
    assert list(news.ready.values()) == [jobs["child"].ready_at]
    assert jobs["child"].ready_at >= jobs["b"].finished_at
    assert [bytes(parent.result) for parent in store.jobs.parents("child")] == [
        b'["b"]',
        b'["a"]',
        b'["b"]',
    ]


def test_a_job_that_nothing_holds_back_is_as_old_as_its_enqueue(jobs, store):
    jobs.end(jobs.start("parent"))
    store.enqueue([job("child", after=["parent"]), job("keyed", coalesce="key")])
    for id in ("child", "keyed"):
        assert jobs[id].ready_at == jobs[id].enqueued_at


def test_a_released_child_still_waits_until_it_is_due(jobs, store):
    store.enqueue([job("parent"), job("child", after=["parent"], delay=HOUR)])
    assert ids(jobs.drain()) == ["parent"]
    jobs.wait(HOUR)
    store.maintenance.promote()
    assert ids(jobs.drain()) == ["child"]


@pytest.mark.parametrize("after", [["nobody"], ["child"], ["later"]])
def test_a_parent_that_does_not_exist_yet_refuses_the_whole_graph(jobs, store, after):
    with pytest.raises(JobNotFound, match=after[0]):
        store.enqueue([job("first"), job("child", after=after), job("later", after=["child"])])
    assert jobs.states() == {}


def fail(jobs):
    jobs.end(jobs.claim(), "failed")


def withdraw(jobs):
    jobs.cancel("parent")


def stop(jobs):
    claims = jobs.claim()
    jobs.cancel("parent")
    jobs.end(claims)


def expire(jobs):
    jobs.wait(2 * HOUR)
    jobs.store.maintenance.expire()


def lose(jobs):
    jobs.store.workers.renew(jobs.worker, -1)
    for _ in range(MAX_LOST):
        jobs.claim()
        jobs.rescue()


def withdraw_other(jobs):
    jobs.cancel("other")


@pytest.mark.parametrize(
    ("options", "end", "fate"),
    [
        ({}, fail, "failed"),
        ({}, lose, "failed"),
        ({}, withdraw, "was cancelled"),
        ({}, stop, "was cancelled"),
        ({"expires": HOUR}, expire, "expired"),
        ({"after": ["other"]}, withdraw_other, "was cancelled"),
        ({"coalesce": "key"}, fail, "failed"),
    ],
)
def test_every_way_a_job_ends_badly_settles_its_dependents_early_and_late(
    jobs, store, options, end, fate
):
    def add_family(name):
        store.enqueue(
            [
                job(f"{name} child", after=["parent"]),
                job(f"{name} grandchild", after=[f"{name} child"]),
                job(f"{name} cleanup", after=["parent", f"{name} grandchild"], strict=False),
            ]
        )

    jobs.add("other", delay=9 * HOUR, coalesce="key")
    jobs.add("parent", **options)
    add_family("early")
    end(jobs)
    add_family("late")
    for name in ("early", "late"):
        child, grandchild = jobs[f"{name} child"], jobs[f"{name} grandchild"]
        assert child.state == grandchild.state == "cancelled"
        assert str(child.error) == f"DependencyFailed: it depends on job parent, which {fate}"
        assert f"job {name} child, which was cancelled" in grandchild.error.message
    assert ids(jobs.drain()) == ["early cleanup", "late cleanup"]


def test_a_failed_graph_can_be_retried_whole(jobs, store):
    store.enqueue([job("a"), job("b"), job("c", after="ab"), job("d", after="c")])
    a, b = jobs.claim()
    jobs.end(a, "failed")
    jobs.retry("c")
    assert jobs["c"].state == "cancelled"  # its parent is still failed
    assert jobs.retry("a", "c", "d") == 3
    assert ids(jobs.drain()) == ["a"]
    jobs.end(b)
    assert ids(jobs.drain()) == ["c", "d"]


def test_a_parent_that_ends_twice_is_counted_once(jobs, store):
    store.enqueue([job("a"), job("b"), job("child", after="ab", strict=False)])
    a, _ = jobs.claim()
    jobs.end(a, "failed")
    jobs.retry("a")
    assert ids(jobs.drain()) == ["a"]
    assert jobs["child"].state == "blocked"


def test_a_retried_child_does_not_run_without_its_parent(jobs, store):
    store.enqueue([job("parent"), job("child", after=["parent"])])
    jobs.end(jobs.claim(), "failed")
    assert store.control.delete(these("parent")) == 1
    jobs.retry("child")
    assert jobs["child"].error.message == "it depends on a job that is gone"
