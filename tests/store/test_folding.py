"""Jobs of one coalescing key."""

import random

import pytest

from sooner.core.records import Due, Selection
from sooner.store.flows import messages
from sooner.store.jobs import folding
from sooner.store.queries import job_detail
from tests.store.driver import BOOM, HOUR, argument, ids, job


def twins(names, **options):
    return [job(name, coalesce="key", **options) for name in names]


def test_waiting_twins_fold_into_one_run_with_the_newest_arguments(jobs, store):
    assert store.enqueue(twins("ab")) == {"a": "ready", "b": "blocked"}
    store.enqueue(twins("c"))
    assert [jobs[name].folded_into for name in "abc"] == [None, "a", "a"]
    with store.db.session() as session:
        assert job_detail.find(session, "a").folds == 2
    assert [argument(claim) for claim in jobs.drain()] == ["c"]
    assert [jobs.result(name) for name in "abc"] == [["c"]] * 3


def test_triggers_during_a_run_give_exactly_one_more_after_it(jobs, store):
    running = jobs.start("first", coalesce="key")
    store.enqueue(twins(f"j{n}" for n in range(999)))
    jobs.add("last", coalesce="key")
    assert jobs.claim() == []
    jobs.end(running)
    assert jobs.counts() == {"succeeded": 1, "ready": 1, "blocked": 999}
    assert jobs["j0"].ready_at >= jobs["first"].finished_at
    assert [argument(claim) for claim in jobs.drain()] == ["last"]
    assert jobs.counts() == {"succeeded": 1001}


@pytest.mark.parametrize("ending", ["succeeded", "failed", "cancelled"])
def test_a_folded_job_ends_only_when_its_survivor_does_and_as_it_does(jobs, store, ending):
    store.enqueue(twins("ab"))
    assert store.jobs.announce_ends(["b"]) == {"b"}
    jobs.end(jobs.claim(), "failed", retry_in=0)
    [claim] = jobs.claim()
    assert jobs["b"].state == "blocked"
    _, news = store.claims.settle([jobs.outcome(claim, ending)])
    assert jobs.states() == {"a": ending, "b": ending}
    assert jobs["b"].error == (BOOM if ending == "failed" else None)
    assert news.ended == {"b"}
    jobs.start("the key is free again", coalesce="key")


@pytest.mark.parametrize("ending", ["failed", "deferred", "interrupted", "unstarted"])
def test_a_job_that_comes_back_merges_with_its_waiting_twins(jobs, store, ending):
    running = jobs.start("a", coalesce="key")
    store.enqueue(twins("bc"))
    jobs.end(running, ending, retry_in=HOUR if ending in ("failed", "deferred") else 0)
    assert [argument(claim) for claim in jobs.drain()] == ["c"]
    assert jobs.counts() == {"succeeded": 3}


def test_a_key_is_freed_by_a_rescue_a_cancel_and_an_expiry(jobs, store):
    jobs.start("lost", coalesce="key")
    jobs.cancel("lost")
    jobs.add("expired", coalesce="key", expires=HOUR)
    jobs.wait(2 * HOUR)
    assert (jobs.rescue(), store.maintenance.expire()) == (1, 1)
    jobs.add("withdrawn", coalesce="key")
    jobs.cancel("withdrawn")
    assert argument(jobs.start("last", coalesce="key")) == "last"


def test_nothing_folds_across_queues_tasks_or_keys(jobs, store):
    store.enqueue([*twins("a"), *twins("b", queue="other"), *twins("c", task="other")])
    store.enqueue([job("d", coalesce=""), job("e", coalesce="Key"), job("f")])
    assert jobs.counts() == {"ready": 6}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("lock", [None, "lock"])
def test_a_call_for_later_runs_at_its_own_time_with_its_own_arguments(jobs, store, order, lock):
    for twin in [*twins(["now"], lock=lock), *twins(["later"], lock=lock, delay=HOUR)][::order]:
        store.enqueue([twin])
    waits_its_turn = lock and order == -1
    assert [argument(claim) for claim in jobs.drain()] == ([] if waits_its_turn else ["now"])
    assert jobs["later"].state == "scheduled"
    jobs.wait(2 * HOUR)
    assert store.maintenance.promote().ready
    assert [argument(claim) for claim in jobs.drain()] == ["now" if waits_its_turn else "later"]


def test_calls_for_later_fold_once_they_are_due_and_wait_for_a_run_of_their_key(jobs, store):
    running = jobs.start("first", coalesce="key")
    store.enqueue([*twins("ab", delay=HOUR), *twins("c", delay=9 * HOUR)])
    jobs.wait(2 * HOUR)
    store.maintenance.promote()
    assert jobs.claim() == []
    jobs.end(running)
    assert [argument(claim) for claim in jobs.drain()] == ["b"]
    assert jobs.counts() == {"succeeded": 3, "scheduled": 1}


def test_a_call_that_is_brought_forward_still_waits_for_a_run_of_its_key(jobs, store):
    running = jobs.start("first", coalesce="key")
    store.enqueue(twins("a", delay=HOUR))
    assert store.control.reschedule("a", Due(0)) == 1
    store.maintenance.promote()
    assert jobs.claim() == []
    jobs.end(running)
    assert ids(jobs.drain()) == ["a"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_fold_takes_the_highest_priority(jobs, store, order):
    both = [*twins(["lazy"], priority=-5), *twins(["urgent"], priority=9)]
    for twin in both[::order]:
        store.enqueue([twin])
    assert len(jobs.claim(priority=9)) == 1


@pytest.mark.parametrize("label", ["", "keep"])
def test_a_survivor_keeps_its_label_in_the_line_of_another(jobs, store, label):
    store.enqueue([*twins("a", label=label), *twins("b", label="drop")])
    assert ids(store.jobs.find(Selection(label=label), limit=9)) == ["a"]
    assert store.control.cancel(Selection(label="drop")) == 1
    assert (jobs["a"].label, ids(jobs.drain())) == (label, ["a"])


def test_a_fold_keeps_the_survivors_place_in_line(jobs, store):
    for new in (*twins("a"), job("b"), *twins("c")):
        store.enqueue([new])
    assert ids(jobs.drain()) == ["a", "b"]


@pytest.mark.parametrize(("expires", "left"), [(None, "ready"), (9, "ready"), (1, "expired")])
def test_a_fold_expires_only_when_all_of_its_jobs_would(jobs, store, expires, left):
    store.enqueue([*twins("a", expires=HOUR), *twins("b", expires=expires and expires * HOUR)])
    jobs.wait(2 * HOUR)
    store.maintenance.expire()
    assert jobs.states() == {"a": left, "b": "blocked" if left == "ready" else left}


def test_a_job_that_has_started_does_not_expire_by_being_folded(jobs, store):
    store.enqueue([job("parent"), *twins("a", after=["parent"], expires=HOUR)])
    store.enqueue(twins("b", expires=HOUR))
    claims = {claim.id: claim for claim in jobs.claim()}
    jobs.end(claims["b"], "failed", retry_in=0)
    jobs.end(claims["parent"])
    jobs.wait(2 * HOUR)
    assert store.maintenance.expire() == 0
    assert [argument(claim) for claim in jobs.drain()] == ["b"]


def test_a_job_is_not_folded_before_its_dependencies_are_met(jobs, store):
    store.enqueue([*twins("a"), *twins("b", after="a")])
    assert jobs["b"].folded_into is None
    assert [argument(claim) for claim in jobs.drain()] == ["a", "b"]


def test_a_child_of_a_folded_job_runs_after_the_survivor(jobs, store):
    store.enqueue([*twins("ab"), job("child", after="b")])
    assert ids(jobs.drain()) == ["a", "child"]


def test_cancelling_a_folded_job_withdraws_it_and_its_arguments_alone(jobs, store):
    store.enqueue(twins("abc"))
    assert jobs.cancel("c") == 1
    assert [argument(claim) for claim in jobs.drain()] == ["b"]
    assert jobs.states() == {"a": "succeeded", "b": "succeeded", "c": "cancelled"}


def test_retried_twins_fold_again_and_wait_for_a_run_of_their_key(jobs, store):
    store.enqueue(twins("ab"))
    jobs.cancel("a", "b")
    running = jobs.start("c", coalesce="key")
    assert jobs.retry("a", "b") == 2
    assert jobs.claim() == []
    jobs.end(running)
    assert [argument(claim) for claim in jobs.drain()] == ["b"]
    assert jobs.counts() == {"succeeded": 3}


def test_a_job_keeps_its_expiry_when_its_survivor_is_cancelled(jobs, store):
    store.enqueue([*twins("a"), *twins("b", expires=HOUR)])
    jobs.wait(2 * HOUR)
    assert store.maintenance.expire() == 0
    jobs.cancel("a")
    assert jobs.claim() == []
    store.maintenance.expire()
    assert jobs.states() == {"a": "cancelled", "b": "expired"}


def test_a_message_outlives_the_cancel_of_the_job_that_its_recipient_was_folded_into(jobs, store):
    parent = jobs.start("parent")
    store.enqueue([*twins("a"), *twins("b", after=["parent"]), *twins("c")])
    store.journals.send("b", "go", "1")
    jobs.end(parent)
    store.journals.send("b", "go", "2")
    store.journals.send("c", "go", "3")
    jobs.cancel("a")
    store.journals.send("c", "go", "4")
    [claim] = jobs.claim()
    with store.db.session() as session:
        received = messages.oldest(session, claim.seq, {"go": 5})
    assert [message.value for message in received] == [*"1234"]


@pytest.mark.parametrize("debounced", [False, True])
def test_a_cancelled_primarys_duplicates_fold_as_if_it_had_never_come(jobs, store, debounced):
    def put_off():
        at = jobs.now() + rng.uniform(1, 9) * HOUR
        return {"at": at, "delay": HOUR, "slack": rng.uniform(1, 3) * HOUR}

    rng = random.Random(1)
    for key in range(6):
        calls = [
            {
                "priority": rng.randrange(20),
                "expires": None if key == 0 and n == 20 else rng.uniform(1, 9) * HOUR,
                **(put_off() if debounced and (key or n % 9) else {}),
            }
            for n in range(40)
        ]
        first = job(f"first{key}", coalesce=f"x{key}", priority=99)
        for side, before in (("x", [first]), ("y", [])):
            named = ((f"{side}{key}", n, options) for n, options in enumerate(calls))
            store.enqueue(before + [job(f"{k}.{n}", coalesce=k, **o) for k, n, o in named])
    assert jobs.cancel(*(f"first{key}" for key in range(6))) == 6
    primary = "SELECT priority, ready_at, latest_at, expires_at FROM sooner.job WHERE id = :id"
    for key in range(6):
        [x], [y] = (jobs.query(primary, id=f"{side}{key}.0") for side in "xy")
        assert x[0] == y[0] and x[1:] == pytest.approx(y[1:], abs=60)
        assert {jobs[f"x{key}.{n}"].folded_into for n in range(1, 40)} == {f"x{key}.0"}


def test_cancelling_a_primary_refolds_only_a_few_of_its_duplicates(jobs, store, monkeypatch):
    store.enqueue(twins(f"j{n}" for n in range(100)))
    sizes, fold = [], folding._fold

    def counted(primary, duplicates, **options):
        sizes.append(len(duplicates))
        fold(primary, duplicates, **options)

    monkeypatch.setattr(folding, "_fold", counted)
    jobs.cancel("j0", "j1", "j99")
    assert max(sizes) < 10
    assert [(claim.id, argument(claim)) for claim in jobs.drain()] == [("j2", "j98")]
    assert jobs.counts() == {"cancelled": 3, "succeeded": 97}


def test_a_run_reads_the_parents_of_the_arguments_that_it_started_with(jobs, store):
    store.enqueue([job("p"), job("q"), *twins("a", after="p"), *twins("b", after="q")])
    jobs.end(jobs.claim())
    [claim] = jobs.claim()
    assert (argument(claim), jobs.cancel("b")) == ("b", 1)
    assert ids(store.jobs.parents("a")) == ["q"]
