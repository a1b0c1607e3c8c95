"""What a distant database adds between two jobs is counted here, not timed."""

import threading
import time
from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest

from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import NewJob, WorkerSpec
from sooner.dispatch import claimer, completer
from sooner.dispatch.dispatcher import Dispatcher
from sooner.errors import StoreError
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from sooner.store.engines.postgres.connection import Connection
from tests.servers import wait_for


@pytest.fixture
def trips(monkeypatch):
    """This thread's calls that wait for the server."""
    seen, own = [], threading.current_thread()

    def count(method):
        def counted(self, *arguments):
            if threading.current_thread() is own:
                seen.append(arguments[0])
            return method(self, *arguments)

        monkeypatch.setattr(Connection, method.__name__, counted)

    for method in (Connection.execute, Connection.script):
        count(method)
    return seen


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
@pytest.mark.parametrize(
    ("tenants", "limited", "most"), [("", 0, 1), ("abc", 0, 2), ("", 1, 5), ("abc", 1, 6)]
)
def test_round_trips_between_two_jobs(store, trips, monkeypatch, tenants, limited, most):
    monkeypatch.setattr(claimer, "ALONE_SECONDS", 3600)
    kinds = [Kind("default", 0, "a", tenant=tenant) for tenant in tenants or [""]]
    store.enqueue([NewJob(f"{k.tenant}-{n}", k, "{}") for n in range(20) for k in kinds])
    limits = {"a": (LimitRule("wide", concurrency=8, rate=1e6, burst=1e6),)} if limited else {}
    spec, counts = WorkerSpec("worker", slots=1, limits=limits), []
    with closing(Dispatcher(store, spec, Settings(), lease=3600)) as dispatcher:
        dispatcher.refresh()
        for _ in range(9):
            trips.clear()
            [batch] = dispatcher.claim(Capacity(1))
            counts.append(len(trips))
            dispatcher.settle()
            dispatcher.claim(Capacity(0))  # as the job runs
            claim, now = batch.claims[0], time.time()
            dispatcher.report([Outcome(claim.seq, claim.token, "succeeded", now - 1, now)])
        dispatcher.settle()
    assert max(counts[4:]) == most, counts  # the first ones are slower than was predicted


@pytest.fixture
def slow_disk(store, monkeypatch):
    """A worker with four jobs to run, whose outcomes are stored only as the disk is released."""
    disk, woken, settle = threading.Semaphore(0), threading.Event(), store.claims.settle

    def slowly(outcomes):
        assert disk.acquire(timeout=30)
        return settle(outcomes)

    monkeypatch.setattr(store.claims, "settle", slowly)
    monkeypatch.setattr("sooner.dispatch.dispatcher._changes_plan", lambda *_: False)
    store.enqueue([NewJob(id_, Kind("default", 0, "a"), "{}") for id_ in "abcd"])
    spec = WorkerSpec("worker", slots=1)
    with closing(Dispatcher(store, spec, Settings(), lease=3600, wake=woken.set)) as dispatcher:
        dispatcher.refresh()
        yield dispatcher, disk, woken


def run_one(dispatcher):
    [claim] = dispatcher.claim(Capacity(1))[0].claims
    dispatcher.report([Outcome(claim.seq, claim.token, "succeeded", 1.0, 2.0)])
    return dispatcher.settle()


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_jobs_start_while_outcomes_wait_for_the_disk(store, slow_disk, monkeypatch):
    monkeypatch.setattr(completer, "MAX_LAG", 3600)
    dispatcher, disk, woken = slow_disk
    assert [run_one(dispatcher).accepted for _ in "abc"] == [{}, {}, {}]
    dispatcher.refresh()  # which must not take the three for lost claims, and release them
    assert [store.jobs.get(id_).state for id_ in "abc"] == ["running"] * 3
    for count in (1, 2):  # those that ended during the first write share the second
        assert dispatcher.unsettled
        disk.release()
        assert woken.wait(30)
        woken.clear()
        assert sum(map(len, dispatcher.settle().accepted.values())) == count
    assert not dispatcher.unsettled
    assert [store.jobs.get(id_).state for id_ in "abc"] == ["succeeded"] * 3


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_worker_waits_for_a_write_that_lags(store, slow_disk, monkeypatch):
    monkeypatch.setattr(completer, "MAX_LAG", 0)
    dispatcher, disk, _ = slow_disk
    run_one(dispatcher)
    threading.Timer(0.2, disk.release, [2]).start()
    assert run_one(dispatcher).accepted
    assert store.jobs.get("a").state == "succeeded"
    wait_for(lambda: dispatcher.settle() and not dispatcher.unsettled)


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_job_that_a_write_releases_is_claimed_without_a_notification(store, slow_disk):
    dispatcher, disk, woken = slow_disk
    parent, *_ = (claim for batch in dispatcher.claim(Capacity(4)) for claim in batch.claims)
    store.enqueue([NewJob("child", Kind("default", 0, "a"), "{}", after=(parent.id,))])
    dispatcher.report([Outcome(parent.seq, parent.token, "succeeded", 1.0, 2.0)])
    assert not dispatcher.claim(Capacity(1))
    dispatcher.settle()
    disk.release()
    assert woken.wait(30)
    assert [batch.claims[0].id for batch in dispatcher.claim(Capacity(1))] == ["child"]


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
@pytest.mark.parametrize("channel", ["heard", ""])  # the server refuses an empty name
def test_statement_follows_a_notification_before_that_is_answered(store, channel):
    divide = "SELECT 6 / CAST(:n AS INTEGER)"
    with store.db.session() as session:
        hint = (b"SELECT pg_notify($1, $2)", (channel, "hint"))
        notify = partial(session.connection.post, [hint])
        session.query(divide, n=1)  # which prepares it
        notify()
        with patch.object(
            session.connection, "_answers", wraps=session.connection._answers
        ) as waits:
            assert (session.value(divide, n=2), waits.call_count) == (3, 1)
        notify()
        with pytest.raises(StoreError, match="division by zero"):
            session.query(divide, n=0)
        notify()
        assert session.value("SELECT 'not prepared'") == "not prepared"
        notify()
        assert session.queries([(divide, {"n": 3})]) == [[(2,)]]
        notify()
        with session.transaction():
            assert session.value(divide, n=6) == 1


def test_statements_sent_together_answer_in_order_and_survive_an_error(store):
    def number(n):
        return "SELECT CAST(:n AS INTEGER)", {"n": n}

    twice = "INSERT INTO sooner.tenant (name, weight) VALUES ('a', 2), ('a', 2)", {}
    with store.db.session() as session:
        assert session.queries([number(1), number(2)]) == [[(1,)], [(2,)]]
        with pytest.raises(StoreError):
            session.queries([number(1), twice, number(2)])
        with pytest.raises(StoreError), session.transaction():
            session.queries([number(1), twice, number(2)])
        assert session.queries([number(3)]) == [[(3,)]]
