"""Jobs that are stored ahead of their caller's commit, and then confirmed or withdrawn."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sooner.errors import StoreUnavailable
from sooner.store.jobs import dependencies
from sooner.store.transactions.outbox import CONFIRM_SECONDS, Outbox
from tests.store.driver import HOUR, ids, job


def stored(store, *new):
    store.enqueue(new, outbox=(outbox := Outbox()))
    return outbox


def test_nothing_runs_or_folds_until_it_is_confirmed(jobs, store):
    jobs.add("first", coalesce="key")
    new = job("twin", coalesce="key"), job("a"), job("b", after=["a"]), job("later", delay=HOUR)
    outbox = stored(store, *new)
    store.maintenance.admit()
    assert (store.maintenance.expire(), ids(jobs.drain())) == (0, ["first"])
    outbox.confirm()
    assert ids(jobs.drain()) == ["twin", "a", "b"]
    assert jobs["later"].state == "scheduled"


def test_a_withdrawal_leaves_nothing_and_passes_its_lock_on(jobs, store):
    outbox = stored(store, job("a", lock="door"), job("b", after=["a"]))
    jobs.add("next", lock="door")
    assert jobs.drain() == []
    outbox.withdraw()
    assert jobs.states() == {"next": "ready"}
    assert jobs.query("SELECT * FROM sooner.dependency") == []


@pytest.mark.parametrize(("second", "states"), [("confirm", {"a": "ready"}), ("withdraw", {})])
def test_a_job_that_two_transactions_store_goes_only_if_both_roll_back(jobs, store, second, states):
    one, other = (stored(store, job("a", named=True), job("a", named=True)) for _ in range(2))
    one.withdraw()
    getattr(other, second)()
    assert jobs.states() == states


def test_a_plain_enqueue_of_the_same_id_confirms_a_job(jobs, store):
    outbox = stored(store, job("a", named=True))
    jobs.add("a", named=True)
    outbox.withdraw()
    store.maintenance.admit()
    assert jobs.states() == {"a": "ready"}


def test_a_confirmation_that_fails_is_logged_and_its_job_fails(jobs, store, monkeypatch, caplog):
    def away(*_):
        raise StoreUnavailable("away")

    outbox = stored(store, job("lonely", lock="door"))
    jobs.add("next", lock="door")
    with monkeypatch.context() as patch:
        patch.setattr(dependencies, "admit_all", away)
        outbox.confirm()
    assert "lonely" in caplog.text
    jobs.wait(CONFIRM_SECONDS)
    assert store.maintenance.expire() == 1
    assert jobs.states() == {"lonely": "failed", "next": "ready"}


def test_a_withdrawn_job_that_another_still_needs_gives_up_its_id(jobs, store):
    outbox = stored(store, job("a", named=True))
    jobs.add("tidy", after=["a"], strict=False)
    outbox.withdraw()
    stored(store, job("a", named=True)).confirm()
    assert sorted(ids(jobs.drain())) == ["a", "tidy"]


def test_an_id_is_free_as_soon_as_its_job_is_withdrawn(jobs, store, monkeypatch):
    propagate = dependencies.propagate

    def enqueue_first(*arguments):
        monkeypatch.setattr(dependencies, "propagate", propagate)
        jobs.add("a", named=True, lock="door")
        return propagate(*arguments)

    outbox = stored(store, job("a", named=True, lock="door"))
    jobs.add("next", lock="door")
    monkeypatch.setattr(dependencies, "propagate", enqueue_first)
    outbox.withdraw()
    assert jobs.states() == {"next": "ready", "a": "blocked"}


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_confirmation_outlasts_a_deadlock(jobs, store):
    outbox = stored(store, job("a", named=True, lock="door"), job("b"))
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor() as pool, store.db.transaction() as other:
        other.query("SET LOCAL deadlock_timeout = '1min'")
        other.query("UPDATE sooner.job SET pending = pending WHERE id = 'a'")
        pool.submit(outbox.confirm)
        while not other.value(waiting):
            time.sleep(0.01)
        with other.transaction("door"):  # as an enqueue of that id and of another job would
            pass
    assert jobs.states() == {"a": "ready", "b": "ready"}
