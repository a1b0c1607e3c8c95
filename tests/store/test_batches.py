"""However many jobs wait on one, each transaction changes only a batch of them."""

import json
from contextlib import contextmanager

import pytest

from sooner.core.attempts import Failure, Outcome
from sooner.errors import StoreUnavailable
from sooner.store.jobs import dependencies, enqueue
from sooner.store.maintenance import upkeep as maintenance
from tests.store.driver import HOUR, ids, job, these

BATCH = 20


@pytest.fixture(autouse=True)
def changed(monkeypatch):
    """How many jobs each transaction that passed on an end has locked."""
    sizes, locked = [], dependencies.locked

    @contextmanager
    def counted(*arguments, durable=True):
        with locked(*arguments, durable=durable) as jobs:
            sizes.extend([] if durable else [len(jobs)])
            yield jobs

    monkeypatch.setattr(dependencies, "locked", counted)
    monkeypatch.setattr(dependencies, "BATCH", BATCH)
    monkeypatch.setattr(maintenance, "BATCH", BATCH)
    return sizes


def catch_up(store):
    while store.maintenance.admit():
        pass


@pytest.mark.parametrize(("ending", "state"), [("succeeded", "ready"), ("failed", "cancelled")])
def test_a_wide_fan_out_goes_on_in_batches_that_any_worker_can_finish(
    jobs, store, changed, ending, state
):
    parent = jobs.start("parent")
    store.enqueue([job(f"child{n}", after=["parent"]) for n in range(10 * BATCH)])
    _, notification = store.claims.settle([jobs.outcome(parent, ending)])
    assert jobs.counts() == {ending: 1, state: 2 * BATCH, "blocked": 8 * BATCH}
    assert notification.resync
    catch_up(store)
    assert jobs.counts() == {ending: 1, state: 10 * BATCH}
    assert max(changed) == BATCH + 1


def test_a_long_chain_is_cancelled_many_generations_at_a_time(jobs, store, changed):
    names = [f"j{n}" for n in range(10 * BATCH)]
    store.enqueue([job(name, after=names[at - 1 : at]) for at, name in enumerate(names)])
    jobs.cancel("j0")
    assert jobs.counts() == {"cancelled": len(names)}
    assert len(changed) <= 20 and max(changed) <= 2 * BATCH + 3


def test_a_parent_retried_before_all_have_heard_of_its_failure_is_waited_for_by_none_twice(
    jobs, store
):
    parent = jobs.start("parent")
    store.enqueue([job(f"child{n}", after=["parent"]) for n in range(5 * BATCH)])
    jobs.end(parent, "failed")
    assert store.control.retry(these("parent")) == 1
    assert jobs.counts() == {"ready": 1, "cancelled": 5 * BATCH}
    assert jobs.retry(*jobs.states()) == 5 * BATCH
    jobs.end(jobs.claim())
    catch_up(store)
    assert jobs.counts() == {"succeeded": 1, "ready": 5 * BATCH}


@pytest.mark.parametrize("ending", ["succeeded", "failed"])
def test_duplicates_share_a_large_outcome_without_a_copy_of_it(jobs, store, changed, ending):
    store.enqueue([job(f"j{n}", coalesce="key") for n in range(5 * BATCH)])
    [claim], now, text = jobs.claim(), jobs.now(), "x" * 20_000
    result, error = json.dumps(text), Failure("ValueError", text, text)
    stored = (result, None) if ending == "succeeded" else (None, error.to_json())
    store.claims.settle([Outcome(claim.seq, claim.token, ending, now, now, *stored)])
    catch_up(store)
    assert jobs.counts() == {ending: 5 * BATCH} and max(changed) == BATCH + 1
    assert (jobs.result("j99"), jobs["j99"].error) == ((text, None) if stored[0] else (None, error))
    large = "SELECT id FROM sooner.job WHERE length(coalesce(result, error)) > 2000"
    assert jobs.query(large) == [("j0",)]


def test_the_job_that_holds_a_shared_result_outlives_its_duplicates(jobs, store):
    store.enqueue([job("first", coalesce="key"), job("second", coalesce="key")])
    jobs.drain()
    assert store.control.delete(these("first")) == 0
    assert jobs.result("second") == ["second"]
    assert store.control.delete(these("first", "second")) == 2


def test_a_graph_can_be_resumed_however_much_has_been_pruned_since_it_failed(jobs, store):
    store.enqueue([job(id) for id in "abc"] + [job("join", after="abc"), job("z", after=["join"])])
    a, *others = jobs.claim()
    jobs.end(a, "failed")
    jobs.end(others)
    jobs.wait(2 * HOUR)
    store.enqueue([job(f"other{n}") for n in range(9)])
    jobs.cancel("other0", "other1", "other2")
    jobs.drain()
    jobs.prune(seconds=HOUR, jobs=1)
    assert jobs.retry("a") == 1 and ids(jobs.drain()) == ["a"]
    jobs.prune(seconds=HOUR, jobs=1)
    assert jobs.retry("join", "z") == 2
    assert [parent.id for parent in store.jobs.parents("join")] == ["a", "b", "c"]
    assert ids(jobs.drain()) == ["join", "z"]
    jobs.wait(2 * HOUR)
    jobs.prune(seconds=HOUR)
    assert jobs.counts() == {}


def test_failed_and_expired_jobs_are_pruned_only_under_bounds_of_their_own(jobs, store):
    for n in range(3):
        jobs.end(jobs.start(f"failed{n}"), "failed")
        jobs.add(f"expired{n}", expires=1)
        jobs.wait(2 * HOUR)
        store.maintenance.expire()
    jobs.prune(seconds=1, jobs=1)
    assert jobs.counts() == {"failed": 3, "expired": 3}
    jobs.prune(failed_jobs=2)
    assert jobs.counts() == {"failed": 2, "expired": 2}
    jobs.prune(failed_seconds=HOUR)
    assert jobs.states() == {"expired2": "expired"}


@pytest.mark.parametrize("outage", [False, True])
def test_a_long_list_of_children_is_admitted_in_batches_that_any_worker_can_finish(
    jobs, monkeypatch, outage
):
    parent, sizes, admit = jobs.start("parent"), [], dependencies.admit

    def interrupted(session, seqs, edges, keys):
        sizes.append(len(seqs))
        if len(sizes) == 2:
            assert jobs.end(parent) == 1  # on another connection, so nothing has it locked
            if outage:
                raise StoreUnavailable("away")
        return admit(session, seqs, edges, keys)

    monkeypatch.setattr(enqueue, "BATCH", BATCH)
    monkeypatch.setattr(dependencies, "admit", interrupted)
    children = [job(f"child{n}", after=["parent"], lock="key") for n in range(3 * BATCH)]
    jobs.store.enqueue(children)
    while jobs.store.maintenance.admit():
        pass
    assert max(sizes) == BATCH
    assert ids(jobs.drain()) == [child.id for child in children]


def test_a_long_list_of_duplicates_still_makes_one_run(jobs, monkeypatch):
    monkeypatch.setattr(enqueue, "BATCH", BATCH)
    jobs.store.enqueue([job(f"call{n}", coalesce="key") for n in range(3 * BATCH)])
    assert [json.loads(claim.payload) for claim in jobs.drain()] == [[f"call{3 * BATCH - 1}"]]
